"""Rules that treat each coordinate alone. They give no weights, since a row's share differs by coordinate."""

import numpy as np

from medianrl.aggregators.geometry import finite
from medianrl.aggregators.rule import Aggregate, Context, Rule
from medianrl.core.arrays import Floats, State
from medianrl.engine.compiling import inlined, kernel

# Numbers sorted at a time, so that they stay in the cache.
_BLOCK = 32_768


class CoordinateMedian(Rule):
    """Per coordinate, the middle value, or the mean of the middle two."""

    def __call__(self, rows: Floats, context: Context, state: State) -> Aggregate:
        return Aggregate(coordinate_median(rows), None, state)


class TrimmedMean(Rule):
    """Per coordinate, the mean of the n - 2f values left without the f least and the f greatest."""

    def __call__(self, rows: Floats, context: Context, state: State) -> Aggregate:
        return Aggregate(trimmed_mean(rows, context.tolerate), None, state)


class MeanAroundMedian(Rule):
    """Per coordinate, the mean of the n - f values nearest the median."""

    def __call__(self, rows: Floats, context: Context, state: State) -> Aggregate:
        return Aggregate(mean_around_median(rows, len(rows) - context.tolerate), None, state)


def coordinate_median(rows: Floats) -> Floats:
    return trimmed_mean(rows, (len(rows) - 1) // 2)


def trimmed_mean(rows: Floats, trim: int) -> Floats:
    return _sorted_means(rows, len(rows) - 2 * trim, around_median=False)


def mean_around_median(rows: Floats, keep: int) -> Floats:
    """Per coordinate, the mean of the `keep` values nearest the median. A tie goes to the lower."""
    return _sorted_means(rows, keep, around_median=True)


def _sorted_means(rows: Floats, keep: int, around_median: bool) -> Floats:
    means, width = np.empty(rows.shape[1]), max(_BLOCK // len(rows), 8)
    for start in range(0, len(means), width):
        columns = rows[:, start : start + width].T.copy()
        columns.sort()
        _window_means(columns, keep, around_median, means[start : start + width])
    return means


@kernel
def _window_means(columns: Floats, keep: int, around_median: bool, means: Floats) -> None:
    """The mean of `keep` neighbours in each sorted column: the middle ones, or those nearest the median."""
    count = columns.shape[1]
    for k in range(len(means)):
        ordered, start = columns[k], (count - keep) // 2
        if around_median:  # the window moves up for as long as that swaps in a nearer value
            median, start = ordered[(count - 1) // 2] / 2 + ordered[count // 2] / 2, 0
            for low in range(count - keep):
                start += median - ordered[low] > ordered[low + keep] - median
        means[k] = _mean(ordered[start : start + keep])


@inlined
def _mean(values: Floats) -> float:
    share, mean = 1 / len(values), 0.0
    for value in values:
        mean += share * value
    return finite(mean)
