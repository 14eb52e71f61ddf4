"""Pre-aggregation: steps that transform the rows before a rule sees them."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from pydantic import Field

from medianrl.aggregators.clipping import clipping_factors
from medianrl.aggregators.geometry import MOST_PAIRED_ROWS, finite, pairwise_distances, weighted_mean
from medianrl.aggregators.rule import Aggregate, Context, Rule, limit_rows
from medianrl.core.arrays import Floats, Ints, State
from medianrl.core.streams import generator
from medianrl.engine.compiling import kernel
from medianrl.options.parsing import Checked, Whole


class Transformed(NamedTuple):
    rows: Floats
    context: Context
    trace_back: Callable[[Floats], Floats]
    """Turns weights of the new rows into weights of the old."""


class Step(Checked):
    """A pre-aggregation step. It changes no argument, and leaves at most as many bad rows as it was given."""

    def rows_left(self, rows: int) -> int:
        return rows

    def check_size(self, rows: int) -> None:
        """Raise NotApplicable if a call on up to `rows` rows would take too much time or memory."""

    def __call__(self, rows: Floats, context: Context) -> Transformed:
        raise NotImplementedError


class Composed(Rule):
    """A step, and then a rule."""

    step: Step
    rule: Rule

    def most_liars(self, rows: int) -> int:
        return min(super().most_liars(rows), self.rule.most_liars(self.step.rows_left(rows)))

    def check_size(self, rows: int, tolerate: int) -> None:
        self.step.check_size(rows)
        self.rule.check_size(self.step.rows_left(rows), tolerate)

    def __call__(self, rows: Floats, context: Context, state: State) -> Aggregate:
        transformed = self.step(rows, context)
        result = self.rule(transformed.rows, transformed.context, state)
        return result if result.weights is None else result._replace(weights=transformed.trace_back(result.weights))


class NearestNeighbourMixing(Step):
    """Each row becomes the mean of the n - f rows nearest to it, itself included."""

    def check_size(self, rows: int) -> None:
        limit_rows("pre_aggregation: nearest-neighbour-mixing", rows, MOST_PAIRED_ROWS)

    def __call__(self, rows: Floats, context: Context) -> Transformed:
        count, keep = len(rows), len(rows) - context.tolerate
        nearest = pairwise_distances(rows).argsort(kind="stable")[:, :keep]
        mixing = np.zeros((count, count))
        mixing[np.arange(count)[:, None], nearest] = 1 / keep
        return Transformed(weighted_mean(mixing, rows), context, lambda weights: weighted_mean(weights, mixing))


class Bucketing(Step):
    """The means of ceil(n / size) groups, drawn anew each round. The last may be smaller. A liar spoils a group."""

    size: Whole = Field(2, ge=1, le=1_000_000)

    def rows_left(self, rows: int) -> int:
        return -(-rows // self.size)

    def __call__(self, rows: Floats, context: Context) -> Transformed:
        if self.size == 1:
            return Transformed(rows, context, lambda weights: weights)
        buckets, shares = _draw_buckets(context.seed, context.round, len(rows), self.size)
        means = np.zeros((self.rows_left(len(rows)), rows.shape[1]))
        _add_to_buckets(rows, buckets, shares, means)
        anonymous = replace(context, agents=np.full(len(means), -1))
        return Transformed(means, anonymous, lambda weights: weights[buckets] * shares)


@lru_cache(maxsize=8)  # an attack asks for the same round many times
def _draw_buckets(seed: int, round: int, count: int, size: int) -> tuple[Ints, Floats]:
    """Each row's bucket, and its share in it. The stream is apart from the rule's, and from a second bucketing's."""
    buckets = generator(seed, f"buckets of {count}", round).permutation(count) // size
    return buckets, 1 / np.bincount(buckets)[buckets]


@kernel
def _add_to_buckets(rows: Floats, buckets: Ints, shares: Floats, means: Floats) -> None:
    for index in range(len(rows)):
        row, share, mean = rows[index], shares[index], means[buckets[index]]
        for k in range(len(row)):
            mean[k] = finite(mean[k] + share * row[k])


class AdaptiveClipping(Step):
    """The floor(2f (n - f) / n) longest rows are shortened to the length of the next longest."""

    def __call__(self, rows: Floats, context: Context) -> Transformed:
        count, liars = len(rows), context.tolerate
        clipped = 2 * liars * (count - liars) // count
        factors = clipping_factors(rows, np.zeros(rows.shape[1]), count - clipped - 1)
        return Transformed(rows * factors[:, None], context, lambda weights: weights * factors)
