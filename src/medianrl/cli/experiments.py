"""The commands that make many runs and compare them."""

import shlex
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from medianrl.cli.arguments import Parser, Result
from medianrl.core.errors import AgentFailure
from medianrl.options.commands import Reporting, Reproduction, Sweeping
from medianrl.options.schema import Options

if TYPE_CHECKING:
    from medianrl.experiments.design import Design
    from medianrl.experiments.results import Sweep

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
    sweep, to_do = _run_sweep(design, file.stem, out := design.asked.out or Path("runs") / file.stem)
    data = {"out": str(out), "cells": len(sweep.cells), "seeds": sweep.seeds, "ran": to_do, **sweep.counts()}
    text = f"{sweep!r}\nresults.csv and curves.csv are in {out}; next: medianrl report {shlex.quote(str(out))}"
    return data | {"results": sweep.results()}, text


def benchmark(parser: Parser) -> Result:
    parser.add_argument("rules", nargs="*", metavar="RULE", help="your own rule, as module:name(key=value)")
    parser.add_options(Sweeping, only=["workers", "ray"])
    parser.add_option(Sweeping, "out", "the benchmark's folder; its finished runs are reused (default: runs/benchmark)")
    arguments = parser.read()

    from medianrl.experiments.benchmark import benchmark_design
    from medianrl.experiments.report import report
    from medianrl.experiments.tables import text_ranking

    design = benchmark_design(arguments.pop("rules"), arguments)
    made = report(_run_sweep(design, "benchmark", design.asked.out or Path("runs/benchmark"))[0])
    data = {"page": str(made.page), "ranking": made.comparison.ranking, "summary": made.summary}
    return data, "\n".join([*text_ranking(made.matrices, made.comparison), "", f"open {made.page} for each attack"])


def _run_sweep(design: Design, name: str, out: Path) -> tuple[Sweep, int]:
    """With its progress shown. It also gives the number of runs that were not reused."""
    from medianrl.cli.progress import progress, say
    from medianrl.experiments.results import FAILED, OUTDATED, PENDING, cell_name, counted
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
        sweep = run_sweep(design, name, out, on_run, on_start)
    counts = sweep.counts()
    if counts[PENDING] or counts[OUTDATED]:
        raise KeyboardInterrupt("the same command goes on from here")
    if counts[FAILED]:
        raise AgentFailure(f"{sweep!r}; {out / 'results.csv'} has each cause, and the same command tries them again")
    return sweep, to_do


def report(parser: Parser) -> Result:
    parser.add_argument("folder", metavar="FOLDER", help="a sweep's folder, finished or not")
    parser.add_options(Reporting)
    arguments = parser.read()

    from medianrl.experiments.report import report
    from medianrl.experiments.tables import text_tables

    made = report(arguments.pop("folder"), **arguments)
    data: dict[str, Any] = {
        "page": str(made.page),
        "files": list(map(str, made.files)),
        "summary": made.summary,
        "scored": made.scored,
    }
    data |= {"ranking": made.comparison.ranking, "improvement": made.improvement}
    lines = [*text_tables(made.matrices), f"a run's score is {made.scored}"]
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
