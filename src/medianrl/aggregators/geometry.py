"""Distances between rows and weighted means of them, accurate over the whole range of float64.

Distances are summed from differences. A Gram matrix would cancel under a common offset, and follow BLAS's threading.
"""

import math
import sys
from typing import Any

import numpy as np

from medianrl.core.arrays import Floats, Ints
from medianrl.engine.compiling import inlined, kernel, subroutine

# The matrix of distances and its order then take 400 MB.
MOST_PAIRED_ROWS = 5_000
# No distance overflows between rows that were multiplied by this.
SHRINK = 2.0**-32
# Squares outside this range have overflowed or lost digits to underflow. They are summed again at another scale.
_LEAST_SQUARE, _GREATEST_SQUARE, _RESCALE = 1e-280, 1e280, 2.0**600
# Four rows of this many columns stay in the first-level cache.
_COLUMNS = 1024
_MEAN_COLUMNS = 512
_LARGEST = sys.float_info.max


def distances(rows: Floats, point: Floats) -> Floats:
    """The distance from each row to `point`. It is infinite only if it really is past the largest float."""
    lengths = np.empty(len(rows))
    _to_point(np.ascontiguousarray(rows), point, lengths)
    return lengths


def pairwise_distances(rows: Floats) -> Floats:
    """The (n, n) matrix of distances. It is always finite: if one would overflow, all are multiplied by SHRINK."""
    lengths = finite_pairwise_distances(rows)
    return pairwise_distances(rows * SHRINK) if lengths is None else lengths


def finite_pairwise_distances(rows: Any) -> Floats | None:
    """The (n, n) matrix of distances between float32 or float64 rows, or None if one is not finite."""
    lengths = np.zeros((len(rows), len(rows)))
    return lengths if _between_rows(np.ascontiguousarray(rows), lengths) else None


def weighted_mean(weights: Floats, rows: Floats) -> Floats:
    """`weights @ rows`, for (n,) or (m, n) weights that are not negative and sum to at most 1 for each mean."""
    means = np.empty((*weights.shape[:-1], rows.shape[1]))
    _weighted_means(weights.reshape(-1, len(rows)), np.ascontiguousarray(rows), means.reshape(-1, rows.shape[1]))
    return means


def is_finite(array: Floats) -> bool:
    return _is_finite(array.ravel())


@kernel
def _is_finite(numbers: Floats) -> bool:
    finite = True
    for k in range(len(numbers)):
        finite &= abs(numbers[k]) < math.inf
    return finite


def plain_mean(rows: Floats) -> Floats:
    return weighted_mean(np.full(len(rows), 1 / len(rows)), rows)


def equal_weights(chosen: Ints, count: int) -> Floats:
    """The weights that average the rows `chosen` of `count`."""
    weights = np.zeros(count)
    weights[chosen] = 1 / len(chosen)
    return weights


@kernel
def _to_point(rows: Floats, point: Floats, lengths: Floats) -> None:
    for first in range(0, len(rows), 4):
        four = four_squares(rows, first, 0, point)
        for index in range(first, min(first + 4, len(rows))):
            lengths[index] = _root(four[index - first], rows[index], point)


@kernel
def _between_rows(rows: Floats, lengths: Floats) -> bool:
    """Fill `lengths`, which starts at zero, and say whether none overflowed."""
    count, size = rows.shape
    for start in range(0, size, _COLUMNS):
        for first in range(0, count, 4):
            _add_squares(rows, first, start, start + _COLUMNS, lengths)
    for first in range(count):
        for second in range(first):
            length = _root(lengths[first, second], rows[first], rows[second])
            if not length < math.inf:
                return False
            lengths[first, second] = lengths[second, first] = length
    return True


@subroutine
def _add_squares(rows: Floats, first: int, start: int, stop: int, squares: Floats) -> None:
    """Add the squared distances over columns `start:stop`, from the four rows at `first` to all before them."""
    last = min(first + 3, len(rows) - 1)
    for second in range(last):
        four = four_squares(rows, first, start, rows[second, start:stop])
        for index in range(max(first, second + 1), last + 1):
            squares[index, second] += four[index - first]


@subroutine
def four_squares(rows: Any, first: int, start: int, other: Any) -> tuple[float, float, float, float]:
    """The squared distances to `other` of four rows, from column `start` on. Each load of `other` serves four sums."""
    a, b, c, d = four_from(first, len(rows))
    row_a, row_b, row_c, row_d = rows[a, start:], rows[b, start:], rows[c, start:], rows[d, start:]
    to_a = to_b = to_c = to_d = 0.0
    for k in range(len(other)):
        to_a += _gap(row_a[k], other[k], 1.0, 1.0) ** 2
        to_b += _gap(row_b[k], other[k], 1.0, 1.0) ** 2
        to_c += _gap(row_c[k], other[k], 1.0, 1.0) ** 2
        to_d += _gap(row_d[k], other[k], 1.0, 1.0) ** 2
    return to_a, to_b, to_c, to_d


@inlined
def four_from(first: int, count: int) -> tuple[int, int, int, int]:
    """Four consecutive indices from `first`. Past the end, the last index is repeated."""
    return first, min(first + 1, count - 1), min(first + 2, count - 1), min(first + 3, count - 1)


@inlined
def _root(square: float, a: Floats, b: Floats) -> float:
    """|a - b|, given a first try at its square."""
    if square > _GREATEST_SQUARE:
        return math.sqrt(_square(a, b, 1 / _RESCALE, 1.0)) * _RESCALE
    if square < _LEAST_SQUARE:
        return math.sqrt(_square(a, b, 1.0, _RESCALE)) / _RESCALE
    return math.sqrt(square)


@subroutine
def _square(a: Floats, b: Floats, before: float, after: float) -> float:
    square = 0.0
    for k in range(len(a)):
        square += _gap(a[k], b[k], before, after) ** 2
    return square


@inlined
def _gap(a: float, b: float, before: float, after: float) -> float:
    """A scaled difference. As a function of its own, it is not reordered along with the caller's sums."""
    return (a * before - b * before) * after


@inlined
def finite(mean: float) -> float:
    """Clip to the finite floats, since rounding alone can carry a mean of the largest ones to infinity."""
    return min(max(mean, -_LARGEST), _LARGEST)


@kernel
def _weighted_means(weights: Floats, rows: Floats, means: Floats) -> None:
    for start in range(0, rows.shape[1], _MEAN_COLUMNS):
        for target in range(len(means)):
            mean = means[target, start : start + _MEAN_COLUMNS]
            combine(weights[target], rows, start, mean)
            for k in range(len(mean)):
                mean[k] = finite(mean[k])


@subroutine
def combine(weights: Floats, rows: Floats, start: int, total: Floats) -> None:
    """Write `weights @ rows`, from column `start` on, to `total`. Rows of nonzero weight are added four at a time."""
    total[:] = 0.0
    waiting = a = b = c = 0
    for d in range(len(weights)):
        if weights[d] == 0:
            continue
        if waiting < 3:
            waiting, a, b, c = waiting + 1, d, a, b
            continue
        waiting = 0
        row_a, row_b, row_c, row_d = rows[a, start:], rows[b, start:], rows[c, start:], rows[d, start:]
        of_a, of_b, of_c, of_d = weights[a], weights[b], weights[c], weights[d]
        for k in range(len(total)):
            total[k] += of_a * row_a[k] + of_b * row_b[k] + of_c * row_c[k] + of_d * row_d[k]
    for place in range(waiting):
        index = (a, b, c)[place]
        row, weight = rows[index, start:], weights[index]
        for k in range(len(total)):
            total[k] += weight * row[k]
