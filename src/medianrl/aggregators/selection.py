"""Rules that select rows by the distances between them. Of rows that tie, the first is picked."""

import math

import numpy as np
from pydantic import Field

from medianrl.aggregators.coordinatewise import mean_around_median
from medianrl.aggregators.geometry import (
    MOST_PAIRED_ROWS,
    distances,
    equal_weights,
    pairwise_distances,
    plain_mean,
    weighted_mean,
)
from medianrl.aggregators.rule import Aggregate, Context, Rule, limit_rows
from medianrl.core.arrays import Floats, Ints, State
from medianrl.core.errors import NotApplicable
from medianrl.engine.compiling import inlined, kernel
from medianrl.options.parsing import Real, Whole

_MOST_DIAMETER_LIARS = 20


class Krum(Rule):
    """The row of least score: the sum of its squared distances to the n - f - 2 nearest others. n >= 2f + 3."""

    def most_liars(self, rows: int) -> int:
        return (rows - 3) // 2

    def ignores_axes(self) -> bool:
        return True

    def check_size(self, rows: int, tolerate: int) -> None:
        limit_rows("aggregator: Krum", rows, MOST_PAIRED_ROWS)

    def __call__(self, rows: Floats, context: Context, state: State) -> Aggregate:
        honest = len(rows) - context.tolerate
        scores = np.empty(len(rows))
        _score_all(np.sort(pairwise_distances(rows)), honest - 2, scores)
        weights = equal_weights(scores.argsort(kind="stable")[: self._picks(honest)], len(rows))
        return Aggregate(weighted_mean(weights, rows), weights, state)

    def _picks(self, honest: int) -> int:
        return 1


class MultiKrum(Krum):
    """The mean of the `keep` rows of least Krum score: by default, and at most, n - f."""

    keep: Whole | None = Field(None, ge=1)

    def _picks(self, honest: int) -> int:
        return min(self.keep or honest, honest)


class Bulyan(Rule):
    """Krum picks n - 2f rows, each from those still left. Then, per coordinate, the mean of the n - 4f picked
    values nearest their median. n >= 4f + 3."""

    def most_liars(self, rows: int) -> int:
        return (rows - 3) // 4

    def check_size(self, rows: int, tolerate: int) -> None:
        limit_rows("aggregator: Bulyan", rows, 1_000)

    def __call__(self, rows: Floats, context: Context, state: State) -> Aggregate:
        count, liars = len(rows), context.tolerate
        lengths, picked = pairwise_distances(rows), np.zeros(count, np.int64)
        _pick_in_turn(lengths, lengths.argsort(), liars, np.empty(count), picked)
        return Aggregate(mean_around_median(rows[picked > 0], count - 4 * liars), None, state)


@inlined
def _score(ordered: Floats, neighbours: int) -> float:
    """Ranks like Krum's score, but cannot overflow. `ordered` is a row's sorted distances, its own 0 first."""
    reach, total = ordered[neighbours], 0.0
    if reach == 0:
        return 0.0
    for index in range(1, neighbours + 1):
        total += (ordered[index] / reach) ** 2
    return float(reach * math.sqrt(total / neighbours))


@kernel
def _score_all(ordered: Floats, neighbours: int, scores: Floats) -> None:
    for index in range(len(scores)):
        scores[index] = _score(ordered[index], neighbours)


@kernel
def _pick_in_turn(lengths: Floats, order: Ints, liars: int, ordered: Floats, picked: Ints) -> None:
    """Bulyan's selection: mark n - 2f rows in `picked`, each the best by Krum's score of those left."""
    count = len(lengths)
    for left in range(count, 2 * liars, -1):
        neighbours = min(max(left - liars - 2, 1), left - 1)  # the last turns are too few rows for Krum's count
        best, least = 0, math.inf
        for index in range(count):
            if picked[index]:
                continue
            found = 0
            for other in order[index]:
                ordered[found] = lengths[index, other]
                found += 1 - picked[other]
                if found > neighbours:
                    break
            score = _score(ordered, neighbours)
            if score < least:
                best, least = index, score
        picked[best] = 1


class MinimumDiameter(Rule):
    """The mean of the n - f rows whose greatest distance from one another is least. The search takes 2^f steps."""

    def ignores_axes(self) -> bool:
        return True

    def check_size(self, rows: int, tolerate: int) -> None:
        limit_rows("aggregator: minimum-diameter", rows, 1_000)
        if (liars := min(tolerate, self.most_liars(rows))) > _MOST_DIAMETER_LIARS:
            limit = f"minimum-diameter takes 2^tolerate steps, and allows at most {_MOST_DIAMETER_LIARS}"
            raise NotApplicable(f"tolerate: {limit}, not {liars}")

    def __call__(self, rows: Floats, context: Context, state: State) -> Aggregate:
        count, liars = len(rows), context.tolerate
        self.check_size(count, liars)  # the search cannot be interrupted
        lengths = pairwise_distances(rows)
        pairs = np.array(np.tri(count, k=-1, dtype=bool).nonzero())
        pairs = pairs.take(np.argsort(-lengths[pairs[0], pairs[1]], kind="stable"), axis=1)
        weights = np.empty(count)
        _search(pairs, np.zeros(count, np.int64), np.empty((2, liars), np.int64), weights)
        return Aggregate(weighted_mean(weights, rows), weights, state)


@kernel
def _search(pairs: Ints, dropped: Ints, trail: Ints, weights: Floats) -> None:
    """Write the weights of the n - f rows of least diameter, found by depth-first search.

    The diameter falls only if one end of the longest pair goes, so both are tried, f times over. `pairs` is
    (2, pairs), longest first. `trail` holds, per dropped row, its pair and which end it is.
    """
    places, ends, liars = trail[0], trail[1], trail.shape[1]
    depth, place, end, best = 0, 0, 0, -1
    while True:
        while place < pairs.shape[1] and dropped[pairs[0, place]] | dropped[pairs[1, place]]:
            place += 1
        if depth == liars:
            if place > best:
                best = place
                for index in range(len(weights)):
                    weights[index] = (1 - dropped[index]) / (len(weights) - liars)
            end = 2
            while end == 2:  # back to the last pair whose other end is untried
                if depth == 0:
                    return
                depth -= 1
                place, end = places[depth], ends[depth] + 1
                dropped[pairs[end - 1, place]] = 0
        places[depth], ends[depth] = place, end
        dropped[pairs[end, place]] = 1
        depth, end = depth + 1, 0


class FedPGFilter(Rule):
    """The filter of FedPG-BR (Fan et al., 2021).

    Of the rows that have a majority within h, it takes the one nearest their mean, and averages all within h of that.
    h = 2 sigma sqrt(2 log(2n / delta) / episodes), or 2 sigma if that leaves fewer than n - f rows. If no row has a
    majority near it, the result is zero, with zero weights.
    """

    sigma: Real = Field(0.06, gt=0, le=1e100)
    delta: Real = Field(0.6, gt=0, lt=1)

    def check_size(self, rows: int, tolerate: int) -> None:
        limit_rows("aggregator: fedpg-filter", rows, MOST_PAIRED_ROWS)

    def __call__(self, rows: Floats, context: Context, state: State) -> Aggregate:
        count = len(rows)
        # Rows this far out are never near the rest, and clipping them keeps the distances in their own units.
        gaps, kept = pairwise_distances(np.clip(rows, -1e290, 1e290)), np.zeros(0, np.int64)
        narrow = 2 * self.sigma * math.sqrt(2 * math.log(2 * count / self.delta) / context.episodes)
        for reach in (narrow, 2 * self.sigma):
            (central,) = np.nonzero((gaps <= reach).sum(axis=1) > count / 2)
            if len(central):
                centre = central[distances(rows[central], plain_mean(rows[central])).argmin()]
                (kept,) = np.nonzero(gaps[centre] <= reach)
            if len(kept) >= count - context.tolerate:
                break
        weights = equal_weights(kept, count) if len(kept) else np.zeros(count)
        return Aggregate(weighted_mean(weights, rows), weights, state)
