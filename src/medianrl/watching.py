"""What can end a run from outside: signals, callbacks, and environments that fail."""

import logging
import signal
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from medianrl.errors import AgentFailure, InputError

_MOST_CAUSES, _PATIENCE = 10, 3
_ENDINGS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")]
_CLEAN_UP_SECONDS = 10.0


@contextmanager
def keeping_handlers() -> Iterator[dict[signal.Signals, object]]:
    """Gives the handlers of the signals that end a run, and puts them back afterwards. Only the main thread has any."""
    in_main = threading.current_thread() is threading.main_thread()
    before = {number: handler for number in _ENDINGS if in_main and (handler := signal.getsignal(number)) is not None}
    try:
        yield dict(before)
    finally:
        for number, handler in before.items():
            if signal.getsignal(number) != handler:
                signal.signal(number, handler)


@contextmanager
def exit_on_sigterm() -> Iterator[None]:
    """Turn SIGTERM and SIGHUP into SystemExit, so that the run is saved and its environments are closed.

    After one of them or Ctrl-C, further ones are ignored for some seconds, so that they cut
    short only a clean-up that hangs. A program's own handler is left alone.
    """
    deaf_until = 0.0

    def end(number: int, frame: object) -> None:
        nonlocal deaf_until
        if time.monotonic() >= deaf_until:
            deaf_until = time.monotonic() + _CLEAN_UP_SECONDS
            raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)

    with keeping_handlers() as handlers:
        for number, handler in handlers.items():
            if handler in (signal.SIG_DFL, signal.default_int_handler):
                signal.signal(number, end)
        yield


def check_callback(callback: object) -> None:
    if callback is not None and not callable(callback):
        raise InputError(f"callback: must be a function, not {type(callback).__name__}")


def asks_to_stop(answer: object) -> bool:
    """Only True does, so that a callback may return whatever its last call gave."""
    import numpy as np  # `train --help` imports this module

    return isinstance(answer, bool | np.bool_) and bool(answer)


class FailureWatch:
    """Tells each new cause of failure once, and gives up when every agent keeps failing."""

    def __init__(self, agents: int, rounds: int) -> None:
        self._agents, self._patience, self._told, self._streak = agents, min(_PATIENCE, rounds), set[str](), 0

    def see(self, round: int, failures: Mapping[int, str]) -> None:
        for agent, cause in failures.items():
            if cause not in self._told and len(self._told) < _MOST_CAUSES:
                self._told.add(cause)
                logging.getLogger("medianrl").warning("agent %d failed in round %d: %s", agent, round, cause)
        self._streak = self._streak + 1 if len(failures) == self._agents else 0
        if self._streak == self._patience:
            raise AgentFailure(f"every agent failed in round {round}{', again' * (self._streak > 1)}: {cause}")
