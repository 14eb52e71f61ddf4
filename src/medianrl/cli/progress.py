"""Progress on standard error: a bar on a terminal, plain lines elsewhere."""

import logging
import shlex
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, cast

from numba.core import event

from medianrl.cli.arguments import Result
from medianrl.options.schema import MOST_ROUNDS

if TYPE_CHECKING:
    from medianrl.training.loop import Callback, RoundResult
    from medianrl.training.run import Run

_LINES = 10
_LONGEST_SILENCE = 30.0


def train_with_progress(train: Callable[[Callback], Run]) -> Result:
    """Call `train` with a callback that shows each round, and summarise the run."""
    from medianrl.training.summary import summarise

    show, shown = None, 0

    def on_round(result: RoundResult) -> None:
        nonlocal show, shown
        options = result.options
        unit, total, done = "round", options.rounds, result.round
        if options.steps_per_agent and options.rounds >= min(options.steps_per_agent, MOST_ROUNDS):  # no real limit
            spent = int(result.metrics["steps"]) / options.agents / options.steps_per_agent
            unit, total, done = "percent", 100, min(int(100 * spent), 100)
        show = show or display.enter_context(_lines(unit, None) if options.forever else progress(unit, total))
        fleet = "  reports {reports}  withstands {withstands}" * ("withstands" in result.metrics)
        if done > shown:
            show(shown := done, ("return {return:.4g}" + fleet).format_map(result.metrics))

    with compile_notice(), showing_log(), ExitStack() as display:
        run = train(on_round)
    if run.stopped == "interrupted":
        raise KeyboardInterrupt(f"go on with: medianrl resume {shlex.quote(str(run.options.out))}")
    return summarise(run)


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # a terminal that has gone must not stop the run from being saved
            say(record.getMessage())


@contextmanager
def showing_log() -> Iterator[None]:
    """Print the library's log, from the level INFO up."""
    log, handler = logging.getLogger("medianrl"), _StderrHandler()
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(logging.NOTSET)


class _CompileNotice(event.Listener):  # type: ignore[misc]
    said = False

    def on_start(self, started: object) -> None:
        if not self.said:
            self.said = True
            say("compiling for this machine; that is done once for each kind of run")

    def on_end(self, ended: object) -> None:
        pass


def compile_notice() -> AbstractContextManager[None]:
    """Print a notice when Numba first has to compile something."""
    return cast(AbstractContextManager[None], event.install_listener("numba:compile", _CompileNotice()))


def progress(unit: str, total: int) -> AbstractContextManager[Callable[[int, str], None]]:
    """A progress display. Yields a function to call with the count done so far and a few words on the latest."""
    return (_bar if sys.stderr.isatty() else _lines)(unit, total)


@contextmanager
def _bar(unit: str, total: int) -> Iterator[Callable[[int, str], None]]:
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    remaining, note = TimeRemainingColumn(elapsed_when_finished=True), TextColumn("{task.description}", markup=False)
    with Progress(
        unit, MofNCompleteColumn(), BarColumn(), remaining, note, console=Console(stderr=True), redirect_stdout=False
    ) as bar:
        task = bar.add_task("", total=total)
        yield lambda done, words: bar.update(task, completed=done, description=words)


@contextmanager
def _lines(unit: str, total: int | None) -> Iterator[Callable[[int, str], None]]:
    last = time.monotonic() if total else -_LONGEST_SILENCE

    def show(done: int, words: str) -> None:
        nonlocal last
        is_due = total and done * _LINES // total > (done - 1) * _LINES // total
        if is_due or time.monotonic() > last + _LONGEST_SILENCE:
            last = time.monotonic()
            say(f"{unit} {done}{f'/{total}' if total else ''}  {words}")

    yield show
