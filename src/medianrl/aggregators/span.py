"""A few long rows as short ones with the same lengths and angles, found from their Gram matrix.

A rule that ignores the axes gives both the same weights. So it runs on the short rows, and the long ones are read
only twice. A distance is then right to about 1e-8 of the rows' own lengths, however long any other row is.
"""

import math

import numpy as np

from medianrl.aggregators.geometry import four_from
from medianrl.core.arrays import Floats
from medianrl.engine.compiling import kernel, subroutine

_MOST_ROWS, _COLUMNS = 64, 512
# Less than this share of a squared length is rounding.
_ROUNDING = 1e-14


def span_coordinates(rows: Floats, least_length: int) -> Floats | None:
    """(n, n). None if that would save nothing, or if some row's square is out of float64's range."""
    count = len(rows)
    if count > _MOST_ROWS or rows.shape[1] < max(least_length, 4 * count):
        return None
    gram, coordinates = np.zeros((2, count, count))
    return coordinates if _factorise(np.ascontiguousarray(rows), gram, np.empty((2, count)), coordinates) else None


@kernel
def _factorise(rows: Floats, gram: Floats, scratch: Floats, coordinates: Floats) -> bool:
    """Cholesky's method with pivoting, on the cosines."""
    count, lengths, left = len(rows), scratch[0], scratch[1]
    for start in range(0, rows.shape[1], _COLUMNS):
        for first in range(0, count, 4):
            _add_products(rows, first, start, gram)
    for row in range(count):
        if not 1e-200 < gram[row, row] < 1e200:
            for value in rows[row]:
                if value != 0:
                    return False
        lengths[row], left[row] = math.sqrt(gram[row, row]), 1.0 * (gram[row, row] > 0)
    for axis in range(count):
        pivot = 0
        for row in range(count):
            pivot = row if left[row] > left[pivot] else pivot
        if left[pivot] < _ROUNDING:
            break
        size = math.sqrt(left[pivot])
        for row in range(count):
            cosine = gram[max(row, pivot), min(row, pivot)] / lengths[pivot] / (lengths[row] or 1.0)
            for earlier in range(axis):
                cosine -= coordinates[row, earlier] * coordinates[pivot, earlier]
            coordinates[row, axis] = cosine / size if left[row] > 0 else 0.0
            left[row] -= coordinates[row, axis] ** 2
        left[pivot] = 0.0
    for row in range(count):
        source, factor = row, lengths[row]
        for other in range(row):  # copies must stay copies
            if gram[row, row] + gram[other, other] - 2 * gram[row, other] <= _ROUNDING * gram[row, row]:
                source, factor = other, 1.0
        for axis in range(count):
            coordinates[row, axis] = factor * coordinates[source, axis]
    return True


@subroutine
def _add_products(rows: Floats, first: int, start: int, gram: Floats) -> None:
    """Those over some columns, of the four rows at `first` with all up to them. Each load serves several sums."""
    a, b, c, d = four_from(first, len(rows))
    row_a, row_b, row_c, row_d = rows[a, start:], rows[b, start:], rows[c, start:], rows[d, start:]
    for left in range(0, d + 1, 2):
        right = min(left + 1, d)
        x, y = rows[left, start : start + _COLUMNS], rows[right, start:]
        ax = bx = cx = dx = ay = by = cy = dy = 0.0
        for k in range(len(x)):
            ax, bx, cx, dx = ax + row_a[k] * x[k], bx + row_b[k] * x[k], cx + row_c[k] * x[k], dx + row_d[k] * x[k]
            ay, by, cy, dy = ay + row_a[k] * y[k], by + row_b[k] * y[k], cy + row_c[k] * y[k], dy + row_d[k] * y[k]
        with_x, with_y = (ax, bx, cx, dx), (ay, by, cy, dy)
        for index in range(d - first + 1):
            gram[first + index, left] += with_x[index]
            if right > left:
                gram[first + index, right] += with_y[index]
