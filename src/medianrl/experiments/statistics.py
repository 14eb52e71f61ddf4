"""Statistics over seeds: interquartile means, their intervals, and each cell's score."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from medianrl.core.arrays import Floats
from medianrl.experiments.results import DONE, FAILED, PENDING, SCORES, Cell, Outcome, Sweep

RESAMPLES = 5000
_MOST_POINTS = 500
_TASK = ("env", "env_args", "agent_env_args", "horizon")


def interquartile_mean(values: ArrayLike) -> Any:
    """The mean along the first axis, without the lowest and the highest quarter (rounded down)."""
    ordered = np.sort(values, axis=0)
    cut = len(ordered) // 4
    return ordered[cut : len(ordered) - cut].mean(axis=0)


def bootstrap_interval(values: ArrayLike) -> tuple[float, float]:
    """The 95% percentile interval of the interquartile mean. The same values, in any order, give the same interval."""
    ordered = np.sort(values)
    draws = np.random.default_rng(0).integers(len(ordered), size=(RESAMPLES, len(ordered)))
    low, high = np.percentile(interquartile_mean(ordered[draws].T), [2.5, 97.5])
    return float(low), float(high)


class Band(NamedTuple):
    x: Floats
    middle: Floats
    low: Floats
    high: Floats


def curve_band(curves: Sequence[tuple[Floats, Floats]]) -> Band | None:
    """The interquartile mean and range of (x, y) curves. Each keeps its last value: no seed drops out of the band."""
    curves = [(x[known], y[known]) for x, y in curves if (known := np.isfinite(y)).any()]
    if not curves:
        return None
    grid = np.unique(np.concatenate([x for x, _ in curves]))
    grid = grid[grid >= max(x[0] for x, _ in curves)]
    grid = grid[np.linspace(0, len(grid) - 1, min(len(grid), _MOST_POINTS)).round().astype(int)]
    heights = np.array([y[x.searchsorted(grid, "right") - 1] for x, y in curves])
    return Band(grid, interquartile_mean(heights), *np.percentile(heights, [25, 75], axis=0))


@dataclass(frozen=True)
class Score:
    """A cell's statistics over its seeds."""

    cell: Cell
    runs: list[Outcome]
    """The runs that finished."""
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
        """The cell's row of summary.csv."""
        return {**self.cell.labels, **{name: getattr(self, name) for name in SCORES}, "cause": self.cell.cause}

    def headline(self) -> str:
        """The interquartile mean, or why there is none."""
        if self.iqm is None:
            return "n/a" if not self.cell.key else "crashed" if self.crashed else "pending"
        return format_number(self.iqm)

    def interval(self) -> str:
        return (
            "" if self.low is None or self.high is None else f"[{format_number(self.low)}, {format_number(self.high)}]"
        )

    def failures(self) -> str:
        if self.failed_share is None:
            return ""
        crashes = f", {self.crashed} crashed" if self.crashed else ""
        return f"{self.failed_share:.0%} ({self.failed} of {self.finished + self.crashed}{crashes})"


def format_number(value: float | None) -> str:
    return "" if value is None else f"{value:.0f}" if 99.5 <= abs(value) < 1e6 else f"{value:.3g}"


def task_of(cell: Cell) -> tuple[Any, ...]:
    """The options that define the task. Only cells that share them have comparable returns."""
    return tuple(cell.options.get(name) for name in _TASK)


def score_cells(sweep: Sweep, failed_below: float | None) -> list[Score]:
    scored = [replace(cell, key=cell.earlier) if sweep.is_outdated(cell) else cell for cell in sweep.cells]
    outcomes = [[sweep.outcome(cell, seed) for seed in sweep.seeds] for cell in scored]
    finished = [[run for run in runs if run.status == DONE] for runs in outcomes]
    by_task = defaultdict(list)
    for cell, runs in zip(sweep.cells, finished, strict=True):
        if runs:
            by_task[task_of(cell)].append(runs)
    thresholds = {
        task: _default_threshold(cells) if failed_below is None else failed_below for task, cells in by_task.items()
    }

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


def _default_threshold(cells: list[list[Outcome]]) -> float:
    """The default `failed_below`: halfway from the first policies' median return to the best cell's score."""
    scores = [interquartile_mean([run.final_return for run in runs]) for runs in cells]
    return float(f"{(start_of([run for runs in cells for run in runs], min(scores)) + max(scores)) / 2:.3g}")


def start_of(runs: Sequence[Outcome], otherwise: float) -> float:
    """The median return of their first policies."""
    return float(np.median([run.first_score for run in runs if np.isfinite(run.first_score)] or [otherwise]))
