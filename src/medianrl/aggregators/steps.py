"""Pre-aggregation: steps that transform the rows before a rule sees them."""

from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
from pydantic import Field

from medianrl.aggregators.clipping import clipping_factors
from medianrl.aggregators.geometry import MOST_PAIRED_ROWS, finite, pairwise_distances, weighted_mean
from medianrl.aggregators.rule import Aggregate, Context, Rule, limit_rows
from medianrl.core.arrays import Floats, Ints, State, join_states, state_of, without_owner
from medianrl.core.errors import InputError
from medianrl.core.streams import generator
from medianrl.engine.compiling import kernel
from medianrl.options.parsing import Checked, Whole
from medianrl.options.plugins import checked_reals, copy_state, is_long_form, label, with_state


class Transformed(NamedTuple):
    rows: Floats
    context: Context
    trace_back: Callable[[Floats], Floats | None]
    """Turns weights of the new rows into weights of the old, if it can."""
    state: State = {}  # noqa: RUF012


class Step(Checked):
    """A pre-aggregation step. It changes no argument, and leaves at most as many bad rows as it was given."""

    def rows_left(self, rows: int) -> int:
        return rows

    def check_size(self, rows: int) -> None:
        """Raise NotApplicable if a call on up to `rows` rows would take too much time or memory."""

    def __call__(self, rows: Floats, context: Context, state: State) -> Transformed:
        raise NotImplementedError


class UserStep(Step):
    """A user's `function(rows) -> rows`, or `function(rows, context, state) -> (rows, state)`."""

    function: Callable[..., Any]

    @cached_property
    def _takes_context(self) -> bool:
        return is_long_form(f"pre_aggregation {label(self.function)}", self.function, "rows", "rows, context, state")

    def __call__(self, rows: Floats, context: Context, state: State) -> Transformed:
        owner = f"pre_aggregation {label(self.function)}"
        if self._takes_context:
            made, state = with_state(owner, self.function(rows.copy(), context, copy_state(owner, state)), "rows")
        else:
            made = self.function(rows.copy())
        count = max(len(made), 1) if np.ndim(made) == 2 else len(rows)
        made = checked_reals(owner, made, (count, rows.shape[1]))
        if not np.isfinite(made).all():
            raise InputError(f"{owner}: returned a NaN or an infinity, in round {context.round}")
        if count == len(rows):
            return Transformed(made, context, lambda weights: weights, state)
        return Transformed(made, context.among(np.full(count, -1), context.tolerate), lambda weights: None, state)


class Composed(Rule):
    """A step, and then a rule."""

    step: Step
    rule: Rule

    def most_liars(self, rows: int) -> int:
        return min(super().most_liars(rows), self.rule.most_liars(self.step.rows_left(rows)))

    def ignores_axes(self) -> bool:
        return not isinstance(self.step, UserStep) and self.rule.ignores_axes()

    def check_size(self, rows: int, tolerate: int) -> None:
        self.step.check_size(rows)
        self.rule.check_size(self.step.rows_left(rows), tolerate)

    def __call__(self, rows: Floats, context: Context, state: State) -> Aggregate:
        rows, context, trace_back, own = self.step(rows, context, state_of(state, self._name))
        if (most := self.rule.most_liars(len(rows))) < context.tolerate:  # a user's step has left out some rows
            if most < 0:
                raise InputError(f"pre_aggregation: left {len(rows)} rows, which are too few for the rule")
            context = context.among(context.agents, most)
        result = self.rule(rows, context, without_owner(state, self._name))
        weights = None if result.weights is None else trace_back(result.weights)
        return result._replace(weights=weights, state=result.state | join_states({self._name: own}))

    @cached_property
    def _name(self) -> str:
        """Of the step's part of the state."""
        return f"({self.rule._name})" if isinstance(self.rule, Composed) else "(step)"


class NearestNeighbourMixing(Step):
    """Each row becomes the mean of the n - f rows nearest to it, itself included."""

    def check_size(self, rows: int) -> None:
        limit_rows("pre_aggregation: nearest-neighbour-mixing", rows, MOST_PAIRED_ROWS)

    def __call__(self, rows: Floats, context: Context, state: State) -> Transformed:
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

    def __call__(self, rows: Floats, context: Context, state: State) -> Transformed:
        if self.size == 1:
            return Transformed(rows, context, lambda weights: weights)
        buckets, shares = _draw_buckets(context.seed, context.round, len(rows), self.size)
        means = np.zeros((self.rows_left(len(rows)), rows.shape[1]))
        _add_to_buckets(rows, buckets, shares, means)
        anonymous = context.among(np.full(len(means), -1), context.tolerate)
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

    def __call__(self, rows: Floats, context: Context, state: State) -> Transformed:
        count, liars = len(rows), context.tolerate
        clipped = 2 * liars * (count - liars) // count
        factors = clipping_factors(rows, np.zeros(rows.shape[1]), count - clipped - 1)
        return Transformed(rows * factors[:, None], context, lambda weights: weights * factors)
