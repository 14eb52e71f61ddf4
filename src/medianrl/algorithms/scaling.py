"""Learning the observations' scale from medians of what the agents report, so that liars cannot bend it."""

from typing import Any

import numpy as np

from medianrl.algorithms.defence import middle
from medianrl.core.arrays import Floats, State
from medianrl.engine.compiling import kernel

# By the option `scaling`: below this share of its mean, an observation counts as constant.
_CONSTANT = {"total": 1e-14, "within": 1e-6}
_SMALLEST, _LARGEST = 1e-30, 1e30


def add_round(
    moments: State, means: Floats, variances: Floats, kind: str = "total", absent: int = 0, memory: float = np.inf
) -> State:
    """Pool a round's reports, a row per agent, with the earlier rounds'. All count alike, up to `memory` rounds.

    Each of the `absent` votes for the mean and the variance as they are.
    """
    pooled = moments["pooled"].copy() if moments else np.repeat([[0.0], [1.0]], means.shape[1], axis=1)

    def median(votes: Floats, current: Floats) -> Any:
        return middle(np.vstack([votes, np.tile(current, (absent, 1))]) if absent else votes)

    means, variances = means.clip(-_LARGEST, _LARGEST), variances.clip(0, _LARGEST**2)
    mean = median(means, pooled[0])
    if kind == "total":  # each agent's mean square offset from the fleet's mean
        variances += np.square(means - mean)
    rounds = int(moments.get("rounds", 0)) + 1
    _pool(mean, median(variances, pooled[1]), 1 / min(rounds, memory), pooled)
    return {"rounds": np.array(rounds), "pooled": pooled}


@kernel
def _pool(means: Floats, variances: Floats, share: float, pooled: Floats) -> None:
    for k in range(len(means)):
        shift = means[k] - pooled[0, k]
        pooled[0, k] += share * shift
        pooled[1, k] = (1 - share) * (pooled[1, k] + share * shift**2) + share * variances[k]


def scaling_from(moments: State, kind: str = "total") -> Floats:
    """`[shift, deviation]`. A constant is divided by its size, or by 1 if that is more."""
    mean, deviation = moments["pooled"][0], np.sqrt(moments["pooled"][1])
    varies = deviation > np.maximum(_CONSTANT[kind] * abs(mean), _SMALLEST)
    return np.array([mean, np.where(varies, deviation, np.maximum(abs(mean), 1.0))])
