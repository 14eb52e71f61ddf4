"""The commands that make many runs and compare them."""

import shlex
from contextlib import ExitStack
from itertools import count
from pathlib import Path

from medianrl.cli.arguments import Parser, Result
from medianrl.core.errors import AgentFailure
from medianrl.options.commands import Reporting, Reproduction, Sweeping
from medianrl.options.schema import Options

_STARTING = "starting workers; on a machine's first use they also compile"
_MOST_FAILURES = 10


def sweep(parser: Parser) -> Result:
    parser.add_argument("file", metavar="FILE.toml", help="options, seeds and a [grid]; flags override them")
    parser.add_options(Sweeping)
    parser.add_options(Options, without=[*Sweeping.model_fields, "tensorboard"])
    arguments = parser.read()

    from medianrl.experiments.design import read_design

    file = Path(arguments.pop("file"))
    design = read_design(file, arguments)
    out = design.asked.out or Path("runs") / file.stem

    from medianrl.cli.progress import progress, say
    from medianrl.experiments.results import FAILED, OUTDATED, PENDING, Sweep, cell_name, counted
    from medianrl.experiments.sweep import SweepProgress, run_sweep

    shows, causes, to_do = [], set[str](), 0

    def on_start(sweep: Sweep, runs: int) -> None:
        nonlocal to_do
        to_do = runs
        say(f"{sweep!r}; {counted(runs, 'run')} to do -> {out}")
        if runs:
            say(_STARTING)
            shows.append(display.enter_context(progress("run", runs)))

    def on_run(run: SweepProgress) -> None:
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


def report(parser: Parser) -> Result:
    parser.add_argument("folder", metavar="FOLDER", help="a sweep's folder, finished or not")
    parser.add_options(Reporting)
    arguments = parser.read()

    from medianrl.experiments.report import report
    from medianrl.experiments.tables import text_tables

    made = report(arguments.pop("folder"), **arguments)
    data = {"page": str(made.page), "files": list(map(str, made.files)), "summary": made.summary, "scored": made.scored}
    lines = [*text_tables(made.matrices), f"a run's return is {made.scored}"]
    return data, "\n".join([*lines, f"open {made.page}; the figures, table.tex and summary.csv are beside it"])


def reproduce(parser: Parser) -> Result:
    parser.add_options(Reproduction)
    arguments = parser.read()

    from medianrl.core.files import new_folder_name

    asked = Reproduction.check({"out": new_folder_name("reproduce"), **arguments})

    from medianrl.cli.progress import progress, say
    from medianrl.experiments.reproduce import open_results, plan_reproduction, run_reproduction

    cells, done = plan_reproduction(asked), count(1)
    folder = open_results(asked)
    say(_STARTING)
    with progress("run", len(cells) * asked.seeds) as show:
        reproduced = run_reproduction(asked, cells, folder, lambda options: show(next(done), options.env))
    data = {"out": str(asked.out), "results": reproduced.results(), "departures": reproduced.departures()}
    return data, f"{reproduced.tables()}\nfigure.png, tables.md and results.csv are in {asked.out}"
