"""Training and evaluating a grid of options and seeds."""

import logging
import os
from collections.abc import Callable
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

from medianrl.algorithms.catalogue import find_algorithm, foreign_to
from medianrl.core import __version__, machine
from medianrl.core.errors import NotApplicable
from medianrl.core.signals import exit_on_sigterm
from medianrl.core.worker import refuse_nesting
from medianrl.experiments.design import Design, as_label, options_set, prefixing_errors, read_design
from medianrl.experiments.folder import open_writer
from medianrl.experiments.keys import CellKeys
from medianrl.experiments.results import DONE, Axis, Cell, Label, Outcome, Sweep, cell_name, counted
from medianrl.experiments.trials import CheckedCell, Trial, check_cell, run_trials
from medianrl.options.plugins import build_named, check_callback
from medianrl.options.schema import Options
from medianrl.training.plan import refuse_idle
from medianrl.transport.portable import FileCache
from medianrl.transport.ray import check_address

_log = logging.getLogger("medianrl")


class SweepProgress(NamedTuple):
    """What a callback gets after each run. The counts leave out the runs that are reused."""

    done: int
    total: int
    labels: dict[str, Label]
    seed: int
    outcome: Outcome


Callback = Callable[[SweepProgress], object]


def sweep(file: str | os.PathLike[str] | None = None, /, *, callback: Callback | None = None, **options: Any) -> Sweep:
    """Run every cell of `grid` with every seed. Keywords override the TOML `file`; docs/reference/sweeps.md has them.

    Nothing is written unless `out` is given. Failed runs are logged and marked, and Ctrl-C returns what is done.
    """
    check_callback(callback)
    design = read_design(file, options)
    found = run_sweep(design, Path(file or design.asked.out or "sweep").stem, design.asked.out, callback)
    if failures := found.failures():
        _log.warning("%r; the first: %s", found, failures[0]["cause"])
    return found


def run_sweep(
    design: Design,
    name: str,
    out: Path | None,
    callback: Callback | None = None,
    on_start: Callable[[Sweep, int], object] = lambda sweep, runs: None,
) -> Sweep:
    """Check every cell, call `on_start` with the number of runs to do, and do them."""
    refuse_nesting()
    for metric in design.asked.metrics:
        build_named("metrics", metric, {})
    if design.asked.ray:
        check_address(design.asked.ray)
    asked, (cells, runnable) = design.asked, _check_cells(design)
    axes = [Axis(axis, [each.label for each in levels], options_set(levels)) for axis, levels in design.axes.items()]
    found = Sweep(
        name,
        __version__,
        asked.evaluation_episodes,
        asked.seed_list(),
        axes,
        cells,
        asked.greedy,
        level=asked.level,
        folder=out,
    )
    labels, workers = {cell.key: cell.labels for cell in reversed(cells)}, asked.workers or machine.cores()

    with exit_on_sigterm(), open_writer(out, found) if out else nullcontext() as writer:
        found = writer.sweep if writer else found
        # Seed by seed, so that a half-finished sweep already shows every cell.
        kept = {run for run in found.outcomes if not (writer and asked.keep_policies) or writer.has_policy(run)}
        runs = [(key, seed) for seed in found.seeds for key in runnable if (key, seed) not in kept]
        cores_each = 1 if asked.ray else max(workers // max(len(runs), 1), 1)
        trials = [Trial.of(runnable[key], seed, asked, cores_each) for key, seed in runs]
        on_start(found, len(runs))
        finished = run_trials(trials, asked.workers, asked.ray)
        try:
            with closing(finished):
                for done, (index, outcome) in enumerate(finished, 1):
                    key, seed = runs[index]
                    found.outcomes[key, seed] = outcome
                    if writer:
                        writer.append((key, seed), outcome)
                    if callback:
                        callback(SweepProgress(done, len(runs), labels[key], seed, outcome))
        except KeyboardInterrupt:
            _log.warning("interrupted; keeping %r", found)
    if faults := [outcome.cause for _, _, outcome in found.runs() if outcome.status == DONE and outcome.cause]:
        _log.warning("%s without a value for a metric; in the first, %s", counted(len(faults), "run"), faults[0])
    return found


def _check_cells(design: Design) -> tuple[list[Cell], dict[str, CheckedCell]]:
    """All cells, and the runnable ones by key. Cells with the same key share their runs."""
    cells, key_of, files = [], CellKeys(design.asked), FileCache()
    runnable: dict[str, CheckedCell] = {}
    in_use: set[str] = set()
    for levels in design.cells():
        labels = {axis: level.label for axis, level in levels.items()}
        with prefixing_errors(cell_name(labels)):
            options = design.options(levels)
            try:
                checked = check_cell(options, files)
            except NotApplicable as reason:
                cells.append(Cell(labels, _recorded(options), "", str(reason)))
                continue
        in_use |= design.base.keys() - checked.idle.keys()
        key, basis = key_of(checked)
        cells.append(Cell(labels, _recorded(checked.resolved), key, basis=basis))
        runnable.setdefault(key, checked._replace(contents={}))
    if runnable:  # an option above the grid may be meant for some of the cells
        refuse_idle(checked.idle, design.base.keys() - in_use)
    return cells, runnable


def _recorded(options: Options) -> dict[str, Label]:
    """The options that sweep.json lists for a cell."""
    idle = {"seed", "workers", "tensorboard", "greedy"}.union(foreign_to(find_algorithm(options.algorithm)))
    return {name: as_label(value) for name, value in options if value is not None and name not in idle}
