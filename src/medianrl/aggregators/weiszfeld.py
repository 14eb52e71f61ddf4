"""Weiszfeld's iteration for the geometric median, with a proof of accuracy as its stopping rule.

Weiszfeld replaces each distance by a quadratic above it. Here the distance to the nearest row, the anchor, is kept
as it is. The step still has a closed form, does not slow down near a row, and can land exactly on one.

If the objective's slope at z is s and its curvature around z is at least c, the minimiser is within s / c of z.
"""

import math
from typing import Any

import numpy as np

from medianrl.aggregators.geometry import four_from, four_squares
from medianrl.core.arrays import Floats
from medianrl.engine.compiling import inlined, kernel, subroutine

# Proven distance to the minimiser, as a share of the median distance to the rows.
TOLERANCE = 1e-9
_ITERATIONS, _PLAIN_ITERATIONS, _STEPS_PER_LEAP = 400, 60, 6
# The squares of distances outside this range have overflowed or lost digits to underflow.
_LEAST, _GREATEST = 1e-140, 1e140
# Rows this many tolerances away turn by at most 1 / _CLEAR radians as z moves within the tolerance.
_CLEAR = 1e4


def weiszfeld(rows: Any, point: Floats, nearest: int = -1, tolerance: float = TOLERANCE) -> bool:
    """Write the median of float32 or float64 `rows` to `point`, or return False if that cannot be proven.

    If `nearest` is given, the iteration starts at `point`, and `nearest` is the index of the row nearest to that.
    """
    return _iterate(rows, point, nearest, tolerance, np.empty((3, len(point))), np.empty((3, len(rows))))


@kernel
def _iterate(rows: Any, point: Floats, anchor: int, tolerance: float, vectors: Floats, per_row: Floats) -> bool:
    pull, trail = vectors[0], vectors[1:]
    distances, anchored, scratch = per_row[0], per_row[1], per_row[2]
    count, size = rows.shape
    if anchor < 0:
        point[:] = 0.0
        for first in range(0, count, 4):
            _measure_four(rows, first, point, distances)
        for length in distances:
            if not length < _GREATEST:
                return False
        anchor = _median_index(distances, scratch)
        for k in range(size):
            point[k] = rows[anchor, k]
    copies = _mark_copies(rows, anchor, anchored)

    curvature = math.inf
    for iteration in range(_ITERATIONS):
        # `pull` is the sum of the unit vectors towards the rows other than the anchor's copies.
        pull[:] = 0.0
        weight = 0.0
        for first in range(0, count, 4):
            _measure_four(rows, first, point, distances)
            for index in range(first, min(first + 4, count)):
                if not (anchored[index] or _LEAST < distances[index] < _GREATEST):
                    return False
                scratch[index] = 0.0 if anchored[index] else 1 / distances[index]
                weight += scratch[index]
            _pull_four(rows, first, point, scratch, pull)
        gap, nearest = distances[anchor], anchor
        for index in range(count):
            if distances[index] < distances[nearest]:
                nearest = index

        if gap == 0:
            if _length(pull, 0.0, rows[anchor], point) < copies - 1e-9 * count:
                return True  # no direction leads downhill, with room for rounding
        elif not _LEAST < gap < _GREATEST:
            return False
        else:
            slope = _length(pull, copies / gap, rows[anchor], point) + 1e-15 * count
            radius = tolerance * distances[_median_index(distances, scratch)]
            if slope <= radius * min(curvature, weight):
                curvature = _least_curvature(rows, point, distances, _CLEAR * radius, 2 * slope / radius)
                if slope <= radius * curvature:
                    return True
                if curvature == 0:
                    return False

        # Minimise copies * |z - anchor| + weight / 2 * |z - target|^2, by shrinking the target towards the anchor.
        reach = _length(pull, -weight, rows[anchor], point)
        keep = 0.0 if reach <= copies else 1 - copies / reach
        for k in range(size):
            point[k] = rows[anchor, k] + keep * (point[k] - rows[anchor, k] + pull[k] / weight)
        if iteration >= _PLAIN_ITERATIONS:
            _extrapolate(point, trail, iteration % _STEPS_PER_LEAP, distances[nearest])
        if nearest != anchor:
            anchor, copies = nearest, _mark_copies(rows, nearest, anchored)
    return False


@subroutine
def _extrapolate(point: Floats, trail: Floats, phase: int, gap: float) -> None:
    """Aitken's leap to where the last two steps are heading. Beside a tight cluster, they creep along one line.

    The cluster is `gap` away, and the steps' ratio holds only over a part of that.
    """
    if phase < 2:
        for k in range(len(point)):
            trail[phase, k] = point[k]
    elif phase == 2:
        along = bend = length = 0.0
        for k in range(len(point)):
            step = _difference(point[k], trail[1, k])
            change = _difference(step, _difference(trail[1, k], trail[0, k]))
            along, bend, length = along - step * change, bend + change * change, length + step * step
        if length > 0:
            leap = gap / 2 / math.sqrt(length)
            leap = min(leap, along / bend) if along > 0 else leap
            for k in range(len(point)):
                point[k] += leap * _difference(point[k], trail[1, k])


@inlined
def _measure_four(rows: Any, first: int, point: Floats, distances: Floats) -> None:
    four = four_squares(rows, first, 0, point)
    for index in range(first, min(first + 4, len(rows))):
        distances[index] = math.sqrt(four[index - first])


@subroutine
def _pull_four(rows: Any, first: int, point: Floats, weights: Floats, pull: Floats) -> None:
    a, b, c, d = four_from(first, len(rows))
    row_a, row_b, row_c, row_d = rows[a], rows[b], rows[c], rows[d]
    of_a, of_b, of_c, of_d = weights[a], weights[b] * (b > a), weights[c] * (c > b), weights[d] * (d > c)
    for k in range(len(point)):
        at = point[k]
        pull[k] += (of_a * _difference(row_a[k], at) + of_b * _difference(row_b[k], at)) + (
            of_c * _difference(row_c[k], at) + of_d * _difference(row_d[k], at)
        )


@subroutine
def _length(pull: Floats, weight: float, row: Any, point: Floats) -> float:
    """|pull + weight * (row - point)|"""
    square = 0.0
    for k in range(len(point)):
        component = pull[k] + weight * _difference(row[k], point[k])
        square += component * component
    return math.sqrt(square)


@inlined
def _difference(a: float, b: float) -> float:
    """a - b. As a function of its own, it is not reordered along with the caller's sums."""
    return a - b


@subroutine
def _least_curvature(rows: Any, point: Floats, distances: Floats, clearance: float, enough: float) -> float:
    """A lower bound on the objective's curvature in any direction, near `point`. It stops at `enough`.

    A row at distance r in direction u adds (I - u u') / r to the Hessian, so two rows at an angle add at least
    (1 - |cos|) / (the greater r). Rows are paired off both with a neighbour and across the matrix, in case
    either pairing meets copies, and each pairing gets half of a row's share.
    """
    count, curvature = len(rows), 0.0
    for first in range(count):
        for second in ((first + 1) % count, (first + count // 2) % count):
            if min(distances[first], distances[second]) > clearance:
                product = 0.0
                for k in range(len(point)):
                    product += _difference(rows[first, k], point[k]) * _difference(rows[second, k], point[k])
                opening = 1 - abs(product) / distances[first] / distances[second] - 4 / _CLEAR
                curvature += max(opening, 0.0) / max(distances[first], distances[second]) / 4
                if curvature > enough:
                    return float(curvature)
    return curvature


@inlined
def _mark_copies(rows: Any, anchor: int, marks: Floats) -> int:
    """Mark the rows that equal the anchor, and count them."""
    copies = 0
    for index in range(len(rows)):
        k = 0
        while k < rows.shape[1] and rows[index, k] == rows[anchor, k]:
            k += 1
        marks[index] = k == rows.shape[1]
        copies += k == rows.shape[1]
    return copies


@subroutine
def _median_index(values: Floats, scratch: Floats) -> int:
    """Where the lower median of `values` stands, by Hoare's selection."""
    for index in range(len(values)):
        scratch[index] = values[index]
    low, high, middle = 0, len(values) - 1, (len(values) - 1) // 2
    while low < high:
        pivot, left, right = scratch[middle], low, high
        while left <= right:
            while scratch[left] < pivot:
                left += 1
            while scratch[right] > pivot:
                right -= 1
            if left <= right:
                scratch[left], scratch[right] = scratch[right], scratch[left]
                left, right = left + 1, right - 1
        if right < middle:
            low = left
        if left > middle:
            high = right
    index = 0
    while values[index] != scratch[middle]:
        index += 1
    return index
