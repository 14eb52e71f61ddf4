"""The geometric median: the point whose summed Euclidean distance to the rows is least.

Weiszfeld's iteration solves nearly all inputs as they stand, and proves its answer. Where it cannot, the rows
are moved to a safe scale and it tries again. What remains (rows nearly on a line, tight clusters) goes to Newton.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from medianrl.aggregators.geometry import distances, finite_pairwise_distances, weighted_mean
from medianrl.aggregators.newton import newton_median
from medianrl.aggregators.rule import Aggregate, Context, Rule
from medianrl.aggregators.weiszfeld import TOLERANCE, weiszfeld
from medianrl.core.arrays import Floats, State
from medianrl.core.errors import InputError
from medianrl.engine.compiling import kernel

# A row farther than this many typical distances pulls in the same direction from here, to within rounding.
_FAR = 1e40
# `_start_from_span` costs more than the iterations that it saves with more rows than this, or shorter ones.
_MOST_ROWS, _LEAST_LENGTH, _LENGTH_PER_ROW = 64, 4096, 256


class MedianSolution(NamedTuple):
    point: Floats
    converged: bool


def geometric_median(rows: ArrayLike) -> Floats:
    """The geometric median of an (n, d) array, as a (d,) float64 array.

    Rows with a NaN or an infinity are left out. Where a whole segment is optimal, the result is its midpoint.
    Raises ArithmeticError rather than return a point that has not converged; see `solve_median`.
    """
    point, converged = solve_median(rows)
    if not converged:
        raise ArithmeticError("the geometric median did not converge; solve_median returns the best point found")
    return point


def solve_median(rows: ArrayLike) -> MedianSolution:
    """Like `geometric_median`, but says whether it converged instead of raising."""
    return median_of(_as_matrix(rows))


def median_of(matrix: NDArray[Any]) -> MedianSolution:
    """`solve_median` for a C array of float32 or float64."""
    few_and_long = 2 < len(matrix) <= _MOST_ROWS and matrix.shape[1] >= max(
        _LEAST_LENGTH, _LENGTH_PER_ROW * len(matrix)
    )
    point, nearest = _start_from_span(matrix) if few_and_long else (np.empty(matrix.shape[1]), -1)
    if weiszfeld(matrix, point, nearest):
        return MedianSolution(point, True)

    matrix = matrix[np.isfinite(matrix).all(axis=1)].astype(np.float64, copy=False)
    if not len(matrix):
        raise InputError("rows: every row holds a NaN or an infinity")
    with np.errstate(under="ignore"):
        return _solve_at_unit_scale(matrix)


def _as_matrix(rows: ArrayLike) -> NDArray[Any]:
    try:
        matrix = np.asarray(rows)
        if matrix.dtype.kind not in "biufO":
            raise TypeError(f"found {matrix.dtype}")
        matrix = np.asarray(matrix, np.float32 if matrix.dtype == np.float32 else np.float64, order="C")
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"rows: must be real numbers, in rows of one length ({error})") from None
    if matrix.ndim != 2 or not matrix.size:
        raise InputError(f"rows: must have shape (n, d) with n and d at least 1, not {matrix.shape}")
    return matrix


def _solve_at_unit_scale(rows: Floats) -> MedianSolution:
    """Centre and scale the rows, and then try Weiszfeld again before Newton."""
    # A minority can move neither the coordinate median nor the middle distance beyond what the rest spans.
    middle = len(rows) // 2
    shrink = 0.25 if np.abs(rows).max() > 2.0**1021 else 1.0  # keeps differences finite
    rows *= shrink
    centre = np.partition(rows, middle, axis=0)[middle]
    offsets = rows - centre
    reach = np.abs(offsets).max(axis=1)
    scale = float(np.partition(reach, middle)[middle])
    if scale == 0:  # most rows are this one point
        return MedianSolution(centre / shrink, True)
    divisors = np.maximum(scale, reach / _FAR)
    offsets /= divisors[:, None]

    point = np.empty(rows.shape[1])
    converged = weiszfeld(offsets, point)
    if not converged:
        rounding = np.finfo(np.float64).eps * (np.abs(rows).max(axis=1) / divisors)
        point, converged = newton_median(offsets, rounding)
    return MedianSolution((centre + scale * point) / shrink, converged)


def _start_from_span(rows: Any) -> tuple[Floats, int]:
    """A start for the median of a few long rows, and the index of the row nearest to it (-1: no start).

    The start is the median of n points in n dimensions that have the same distances as the rows. Those lose digits
    beside a huge outlier, which costs time but never accuracy, since the iteration on the rows themselves follows.
    """
    gaps = finite_pairwise_distances(rows)
    if gaps is None or not 1e-100 < gaps.max() < 1e100:
        return np.empty(rows.shape[1]), -1
    lengths = gaps[np.median(gaps, axis=1).argmin()]
    units = np.where(lengths > 1e-100, lengths, 1.0)
    cosines = (lengths[:, None] ** 2 + lengths**2 - gaps**2) / (2 * units[:, None] * units)
    values, axes = np.linalg.eigh(cosines.clip(-1, 1))
    copy = np.ascontiguousarray(lengths[:, None] * axes * np.sqrt(values.clip(0)))

    point = np.empty(len(rows))
    weiszfeld(copy, point, tolerance=TOLERANCE / 1000)
    reaches = distances(copy, point)
    nearest = int(reaches.argmin())
    if not reaches[nearest] > 1e-6 * np.median(reaches):  # on a row, or on its copies, which rounding has parted
        return rows[nearest].astype(np.float64), nearest
    weights = reaches[nearest] / reaches
    return weighted_mean(weights / weights.sum(), rows), nearest


class GeometricMedian(Rule):
    """The point whose summed distance to the rows is least: their mean, weighted by 1 / distance."""

    def ignores_axes(self) -> bool:
        return True

    def __call__(self, rows: Floats, context: Context, state: State) -> Aggregate:
        point, converged = median_of(np.ascontiguousarray(rows))
        return Aggregate(point, shares_at(distances(rows, point)), state, converged)


def shares_at(lengths: Floats) -> Floats:
    """The rows' weights in their median, from their distances to it, which it overwrites."""
    _invert_to_shares(lengths)
    return lengths


@kernel
def _invert_to_shares(lengths: Floats) -> None:
    """Turn distances into weights in proportion to 1 / distance, in place. Rows at distance 0 share all of it."""
    nearest, total = np.inf, 0.0
    for length in lengths:
        nearest = min(nearest, length)
    for index in range(len(lengths)):
        lengths[index] = 1.0 if lengths[index] == nearest else nearest / lengths[index]
        total += lengths[index]
    for index in range(len(lengths)):
        lengths[index] /= total
