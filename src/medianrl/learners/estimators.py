"""The weight of each step's score in the gradient.

    reinforce      sum over all u of gamma**u * r[u]
    gpomdp         sum over u >= t of gamma**u * r[u]
    standardised   sum over u >= t of gamma**(u - t) * r[u], shifted and scaled to mean 0 and deviation 1
    per-episode    the same within each episode, over the mean length: a mean over steps, as FedPG-BR's authors take

The baseline is the mean of the same quantity over the group's other episodes (except for the first, over those
that reach step t). It does not depend on the episode's own actions, so `reinforce` and `gpomdp` stay unbiased.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from medianrl.core.arrays import Floats, Ints
from medianrl.engine.compiling import inlined, kernel, subroutine

NAMES = ("reinforce", "gpomdp", "standardised", "per-episode")
_REINFORCE, _GPOMDP, _STANDARDISED, _PER_EPISODE = range(len(NAMES))
# Rounding must not be scaled up. It reaches these shares of the weights' mean square, and of the summed returns.
_SQUARE_ROUNDING, _SUM_ROUNDING = 1e-12, 2e-15


class Estimator(NamedTuple):
    kind: int
    """An index into NAMES."""
    gamma: float
    baseline: bool
    step_bonus: float


def weigh_steps(estimator: Estimator, groups: Ints, rewards: Any, lengths: Ints) -> Floats:
    """From `rewards[step, episode]` to the weights of the same steps, group by group."""
    weights = np.empty((lengths.max() + 1, len(lengths)))
    _weigh_groups(estimator, groups, rewards, lengths, weights)
    return weights


@kernel
def _weigh_groups(estimator: Estimator, groups: Ints, rewards: Any, lengths: Ints, weights: Floats) -> None:
    first = 0
    for count in groups[:, 2]:
        _weigh_group(estimator, rewards, first, lengths[first : first + count], weights)
        first += count


@subroutine
def _weigh_group(estimator: Estimator, rewards: Any, first: int, lengths: Ints, weights: Floats) -> None:
    """Weigh the episodes from `first` on. Steps after an episode's end get zero."""
    count, longest = len(lengths), 0
    for length in lengths:
        longest = max(longest, length)

    # The tail sums, discounted from their own step.
    weights[longest, first : first + count] = 0.0
    for time in range(longest - 1, -1, -1):
        reward, row, later = rewards[time, first:], weights[time, first:], weights[time + 1, first:]
        for episode in range(count):
            tail = reward[episode] + estimator.step_bonus + estimator.gamma * later[episode]
            row[episode] = tail if time < lengths[episode] else 0.0
    size = 0.0
    for episode in range(count):
        size += abs(weights[0, first + episode])

    discount, steps, weight_sum, square_sum = 1.0, 0, 0.0, 0.0
    for time in range(longest):
        row = weights[time, first:]
        if estimator.kind == _REINFORCE and time > 0:
            for episode in range(count):
                row[episode] = weights[0, first + episode] if time < lengths[episode] else 0.0
            continue
        row_sum, live = 0.0, 0
        for episode in range(count):
            row_sum += row[episode]
            live += time < lengths[episode]
        others = 1 / (live - 1) if estimator.baseline and live > 1 else 0.0
        for episode in range(count):
            weight = discount * (row[episode] - others * (row_sum - row[episode])) if time < lengths[episode] else 0.0
            row[episode] = weight
            weight_sum += weight
            square_sum += weight * weight
        steps += live
        if estimator.kind == _GPOMDP:
            discount *= estimator.gamma

    if estimator.kind == _STANDARDISED:
        mean = weight_sum / steps
        scale = _unit_scale(mean, square_sum / steps, size)
        for time in range(longest):
            row = weights[time, first:]
            for episode in range(count):
                row[episode] = (row[episode] - mean) * scale if time < lengths[episode] else 0.0
    for episode in range(count if estimator.kind == _PER_EPISODE else 0):
        mean, square, length = 0.0, 0.0, lengths[episode]
        for time in range(length):
            mean += weights[time, first + episode] / length
            square += weights[time, first + episode] ** 2 / length
        scale = _unit_scale(mean, square, size) * count / steps
        for time in range(length):
            weights[time, first + episode] = (weights[time, first + episode] - mean) * scale


@inlined
def _unit_scale(mean: float, mean_square: float, size: float) -> float:
    variance = mean_square - mean * mean
    return 0.0 if variance <= _SQUARE_ROUNDING * mean * mean + (_SUM_ROUNDING * size) ** 2 else 1 / math.sqrt(variance)
