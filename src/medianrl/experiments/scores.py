"""A cell's figures over its seeds."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from medianrl.experiments.results import DONE, FAILED, PENDING, SCORES, Cell, Outcome, Sweep
from medianrl.experiments.statistics import bootstrap_interval, interquartile_mean

_TASK = ("env", "env_args", "agent_env_args", "horizon")


@dataclass(frozen=True)
class Score:
    cell: Cell
    runs: list[Outcome]
    """Those that finished."""
    crashed: int
    pending: int
    outdated: bool
    """Whether its runs are all from before a change. Old and new are never averaged."""
    failed_below: float | None
    iqm: float | None = None
    low: float | None = None
    high: float | None = None
    worst_seed: float | None = None

    @property
    def finished(self) -> int:
        return len(self.runs)

    @property
    def failed(self) -> int:
        """Seeds that ended below the threshold, or crashed."""
        return self.crashed + sum(run.final_return < (self.failed_below or 0) for run in self.runs)

    @property
    def failed_share(self) -> float | None:
        return self.failed / (self.finished + self.crashed) if self.finished or self.crashed else None

    def row(self) -> dict[str, Any]:
        """Of summary.csv."""
        return {**self.cell.labels, **{name: getattr(self, name) for name in SCORES}, "cause": self.cell.cause}

    def headline(self) -> str:
        """The interquartile mean, or why there is none."""
        if self.iqm is None:
            return "n/a" if not self.cell.key else "crashed" if self.crashed else "pending"
        return number(self.iqm)

    def interval(self) -> str:
        return "" if self.low is None or self.high is None else f"[{number(self.low)}, {number(self.high)}]"

    def failures(self) -> str:
        if self.failed_share is None:
            return ""
        crashes = f", {self.crashed} crashed" if self.crashed else ""
        return f"{self.failed_share:.0%} ({self.failed} of {self.finished + self.crashed}{crashes})"


def number(value: float | None) -> str:
    return "" if value is None else f"{value:.0f}" if 99.5 <= abs(value) < 1e6 else f"{value:.3g}"


def task_of(cell: Cell) -> tuple[Any, ...]:
    """Returns are comparable between cells with the same task."""
    return tuple(cell.options.get(name) for name in _TASK)


def score_cells(sweep: Sweep, failed_below: float | None) -> list[Score]:
    shown = [replace(cell, key=cell.earlier) if sweep.is_outdated(cell) else cell for cell in sweep.cells]
    outcomes = [[sweep.outcome(cell, seed) for seed in sweep.seeds] for cell in shown]
    finished = [[run for run in runs if run.status == DONE] for runs in outcomes]
    by_task = defaultdict(list)
    for cell, runs in zip(sweep.cells, finished, strict=True):
        if runs:
            by_task[task_of(cell)].append(runs)
    thresholds = {task: _halfway(cells) if failed_below is None else failed_below for task, cells in by_task.items()}

    scores = []
    for cell, runs, done in zip(sweep.cells, outcomes, finished, strict=True):
        statuses, returns, figures = [run.status for run in runs], [run.final_return for run in done], {}
        if returns:
            figures = {"iqm": float(interquartile_mean(returns)), "worst_seed": min(returns)}
        if len(returns) > 1:
            figures["low"], figures["high"] = bootstrap_interval(returns)
        threshold = thresholds.get(task_of(cell)) if cell.key else None
        crashed, pending = statuses.count(FAILED), statuses.count(PENDING)
        scores.append(Score(cell, done, crashed, pending, sweep.is_outdated(cell), threshold, **figures))
    return scores


def _halfway(cells: list[list[Outcome]]) -> float:
    """From the first round's median return to the best cell's interquartile mean, to three digits."""
    best = max(interquartile_mean([run.final_return for run in runs]) for runs in cells)
    firsts = [run.curve["return"][0] for runs in cells for run in runs if run.curve]
    start = np.median([first for first in firsts if np.isfinite(first)] or [best])
    return float(f"{(start + best) / 2:.3g}")
