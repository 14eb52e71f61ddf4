"""Summaries over seeds."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from medianrl.core.arrays import Floats

RESAMPLES = 5000
_MOST_POINTS = 500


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
