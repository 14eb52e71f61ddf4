"""The spectral filter, which weighs down the rows that stand out along the direction of greatest variance.

It works on the (n, n) matrix of the centred rows' inner products, which has the covariance's eigenvalues. Each pass
builds that from the distances between the rows still in, so an outlier that has gone costs no accuracy.
"""

import math

import numpy as np

from medianrl.aggregators.geometry import combine, pairwise_distances, weighted_mean
from medianrl.aggregators.rule import Aggregate, Context, Rule, limit_rows
from medianrl.core.arrays import Floats, State
from medianrl.engine.compiling import inlined, kernel, subroutine

# A weight below this is what rounding left of 0.
_NEGLIGIBLE = 1e-12
_MOST_SQUARINGS = 24


class SpectralFilter(Rule):
    """From weights w = 1, and while they sum to at least n - 2f: with m the weighted mean, v the top eigenvector of
    the weighted covariance and t_i = <x_i - m, v>^2, multiply w_i by 1 - t_i / max t. The result is the m whose top
    eigenvalue was least, so no bound on the honest rows' variance is needed."""

    def ignores_axes(self) -> bool:
        return True

    def check_size(self, rows: int, tolerate: int) -> None:
        limit_rows("aggregator: spectral-filter", rows, 300)

    def __call__(self, rows: Floats, context: Context, state: State) -> Aggregate:
        count = len(rows)
        weights = np.full(count, 1 / count)
        enough = count - 2 * context.tolerate
        _filter(pairwise_distances(rows), enough, np.ones((3, count)), np.empty((2, count, count)), weights)
        return Aggregate(weighted_mean(weights, rows), weights, state)


@kernel
def _filter(lengths: Floats, enough: int, per_row: Floats, matrices: Floats, best: Floats) -> None:
    weights, shares, scratch, products = per_row[0], per_row[1], per_row[2], matrices[0]
    count, total, least = len(best), float(len(best)), math.inf
    while total >= enough:
        for i in range(count):
            shares[i] = weights[i] / total
        unit = _centred_products(lengths, shares, scratch, products)
        deviation = unit * math.sqrt(_project_on_top(products, matrices[1])) if unit else 0.0
        if deviation < least:
            least = deviation
            for i in range(count):
                best[i] = shares[i]
        if deviation == 0:
            return
        # The projector's diagonal is proportional to w_i t_i.
        greatest = total = 0.0
        for i in range(count):
            scratch[i] = products[i, i] / weights[i] if weights[i] else 0.0
            greatest = max(greatest, scratch[i])
        for i in range(count):
            weight = weights[i] * (1 - scratch[i] / greatest)
            weights[i] = weight if weight > _NEGLIGIBLE else 0.0
            total += weights[i]


@inlined
def _centred_products(lengths: Floats, shares: Floats, to_mean: Floats, products: Floats) -> float:
    """Write sqrt(s_i s_j) <x_i - m, x_j - m> / unit^2, and return the unit: the diameter of the rows still in."""
    count, unit, variance = len(shares), 0.0, 0.0
    for i in range(count):
        for j in range(count):
            products[i, j] = lengths[i, j] if shares[i] * shares[j] else 0.0
            unit = max(unit, products[i, j])
    if unit == 0:
        return 0.0
    for i in range(count):
        for j in range(count):
            products[i, j] = (products[i, j] / unit) ** 2
    combine(shares, products, 0, to_mean)  # |x_i - m|^2 + variance
    for i in range(count):
        variance += shares[i] * to_mean[i] / 2
    for i in range(count):
        for j in range(count):
            product = (to_mean[i] + to_mean[j] - products[i, j]) / 2 - variance
            products[i, j] = math.sqrt(shares[i] * shares[j]) * product
    return unit


@subroutine
def _project_on_top(matrix: Floats, square: Floats) -> float:
    """Square `matrix` until it is the projector on its top eigenvector, and return that eigenvalue.

    Power iteration would need a start that no liar can hide from, and crawls where eigenvalues are close.
    """
    value = _normalise(matrix, matrix)
    for step in range(1, _MOST_SQUARINGS + 1):
        _square_symmetric(matrix, square)
        trace = _normalise(square, matrix)
        value *= trace ** (0.5**step)
        if trace > 1 - 1e-6:  # the other eigenvalues are now below 1e-12
            break
    return value


@subroutine
def _square_symmetric(matrix: Floats, square: Floats) -> None:
    """Four rows at a time, so that each load serves four sums."""
    for first in range(0, len(matrix), 4):
        last = min(first + 3, len(matrix) - 1)
        second, third = min(first + 1, last), min(first + 2, last)
        for j in range(last + 1):
            a = b = c = d = 0.0
            for k in range(len(matrix) if matrix[j, j] else 0):
                a += matrix[first, k] * matrix[j, k]
                b += matrix[second, k] * matrix[j, k]
                c += matrix[third, k] * matrix[j, k]
                d += matrix[last, k] * matrix[j, k]
            square[first, j] = square[j, first] = a
            square[second, j] = square[j, second] = b
            square[third, j] = square[j, third] = c
            square[last, j] = square[j, last] = d


@inlined
def _normalise(matrix: Floats, scaled: Floats) -> float:
    """Write `matrix` over its trace to `scaled`, and return the trace."""
    trace = 0.0
    for i in range(len(matrix)):
        trace += matrix[i, i]
    for i in range(len(matrix)):
        for j in range(len(matrix)):
            scaled[i, j] = matrix[i, j] * (1 / trace)
    return trace
