"""medianrl sweep"""

import shlex
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from medianrl.cli.arguments import Parser
from medianrl.core.errors import AgentFailure
from medianrl.experiments.design import read_design
from medianrl.experiments.options import Sweeping
from medianrl.experiments.results import FAILED, OUTDATED, PENDING, Sweep, cell_name, counted
from medianrl.options.schema import Options

if TYPE_CHECKING:
    from medianrl.experiments.sweep import SweepProgress

COMPILING = "starting workers; on a machine's first use they also compile"
_MOST_FAILURES = 10


def declare(parser: Parser) -> None:
    parser.add_argument("file", metavar="FILE.toml", help="options, seeds and a [grid]; flags override them")
    parser.add_options(Sweeping)
    for name in Options.model_fields:
        if name not in (*Sweeping.model_fields, "tensorboard"):
            parser.add_option(Options, name)


def execute(arguments: dict[str, Any]) -> tuple[dict[str, Any], str]:
    file = Path(arguments.pop("file"))
    design = read_design(file, arguments)
    out = design.asked.out or Path("runs") / file.stem

    from medianrl.cli.progress import progress, say
    from medianrl.experiments.sweep import run_sweep

    shows, causes, to_do = [], set[str](), 0

    def on_start(sweep: Sweep, runs: int) -> None:
        nonlocal to_do
        to_do = runs
        say(f"{sweep!r}; {counted(runs, 'run')} to do -> {out}")
        if runs:
            say(COMPILING)
            shows.append(display.enter_context(progress("run", runs)))

    def on_run(run: "SweepProgress") -> None:
        name, outcome = cell_name({**run.labels, "seed": run.seed}), run.outcome
        if outcome.status == FAILED and outcome.cause not in causes and len(causes) < _MOST_FAILURES:
            causes.add(outcome.cause)
            say(f"failed: {name}: {outcome.cause}")
        shows[0](run.done, "failed" if outcome.status == FAILED else f"return {outcome.final_return:.4g}")

    with ExitStack() as display:
        sweep = run_sweep(design, file.stem, out, on_run, on_start)
    counts = sweep.counts()
    if counts[PENDING] or counts[OUTDATED]:
        raise KeyboardInterrupt("the same command goes on from here")
    if counts[FAILED]:
        raise AgentFailure(f"{sweep!r}; {out / 'results.csv'} has each cause, and the same command tries them again")
    data = {"out": str(out), "cells": len(sweep.cells), "seeds": sweep.seeds, "ran": to_do, **counts}
    text = f"{sweep!r}\nresults.csv and curves.csv are in {out}; next: medianrl report {shlex.quote(str(out))}"
    return data | {"results": sweep.results()}, text
