"""Centred clipping, which shortens the rows that lie far from a centre."""

import numpy as np
from pydantic import Field

from medianrl.aggregators.coordinatewise import coordinate_median
from medianrl.aggregators.geometry import SHRINK, distances, finite, weighted_mean
from medianrl.aggregators.rule import Aggregate, Context, Rule
from medianrl.core.arrays import Floats, State
from medianrl.engine.compiling import kernel
from medianrl.options.parsing import Real, Whole


class CentredClipping(Rule):
    """From the last aggregate v, `iterations` times: v += mean of (x_i - v) min(1, radius / |x_i - v|).

    By default the radius is the rows' median distance from v, and the first v is their coordinate median.
    With a `radius` the first v is zero, as published.
    """

    radius: Real | None = Field(None, gt=0)
    iterations: Whole = Field(3, ge=1, le=1_000)

    def __call__(self, rows: Floats, context: Context, state: State) -> Aggregate:
        count = len(rows)
        centre = state.get("centre")
        if centre is None:
            centre = np.zeros(rows.shape[1]) if self.radius else coordinate_median(rows)
        weights = np.zeros(count)
        for _ in range(self.iterations):
            pulls = clipping_factors(rows, centre, (count - 1) // 2, self.radius) / count
            pulled = weighted_mean(pulls, rows)
            _add_centre(centre, pulls, pulled, weights)
            centre = pulled
        return Aggregate(centre, weights, {"centre": centre.copy()})


def clipping_factors(rows: Floats, centre: Floats, rank: int, radius: float | None = None) -> Floats:
    """min(1, radius / |x_i - centre|). With no radius, it is the distance that has `rank` shorter ones."""
    lengths = distances(rows, centre)
    ordered = np.sort(lengths)
    if ordered[-1] == np.inf:
        return clipping_factors(rows * SHRINK, centre * SHRINK, rank, radius and radius * SHRINK)
    bound = ordered[rank] if radius is None else radius
    factors: Floats = bound / np.maximum(lengths, bound) if bound else 1.0 * (lengths == 0)
    return factors


@kernel
def _add_centre(centre: Floats, pulls: Floats, pulled: Floats, weights: Floats) -> None:
    """Give the old centre the share that the rows leave. As a weighted mean, the step cannot overflow."""
    rest = max(1 - pulls.sum(), 0.0)
    for k in range(len(pulled)):
        pulled[k] = finite(pulled[k] + rest * centre[k])
    for index in range(len(weights)):
        weights[index] = pulls[index] + rest * weights[index]
