"""How far the median can be from the gradient, and the step that is safe all the same."""

import math
from functools import lru_cache

import numpy as np

from medianrl.core.arrays import Floats
from medianrl.theory.constants import Constants


def safe_step_size(norm: float, epsilon: float, smoothness: float) -> float:
    """The step size of greatest guaranteed gain, for a direction of length `norm` within `epsilon` of the gradient."""
    return (1 - epsilon / norm) / smoothness if norm > epsilon else 0.0


def guaranteed_gain(norm: float, epsilon: float, smoothness: float) -> float:
    return (norm - epsilon) ** 2 / (2 * smoothness) if norm > epsilon else 0.0


def look_share(delta: float, round: int, look: int) -> float:
    """One look's share of the failure probability. The shares sum to `delta`, with rounds and looks from 1."""
    return delta / (round * (round + 1) * look * (look + 1))


def failure_rate(trials: int, allowed: int, delta: float) -> float:
    """The largest p for which more than `allowed` of the `trials` fail with probability at most `delta`."""
    from scipy.special import betaincinv  # slow to import

    return float(betaincinv(allowed + 1, trials - allowed, delta))


def widening(bad: float, agents: float, residual: float = 0.0) -> float:
    """If all but `bad` reports are within r of a point, the median is within this times r (Minsker 2015)."""
    pull = (bad + residual) / (agents - bad)
    return 1 / math.sqrt(1 - pull * pull) if pull < 1 else math.inf


def median_error(
    constants: Constants, agents: int, faulty: int, delta: float, episodes: int, residual: float = 0.0
) -> float:
    """Epsilon: the median is farther than this from the gradient with probability at most `delta`."""
    bad, failure = _allowance(constants, agents, faulty, delta)
    factor = widening(bad, agents, residual)
    return factor if math.isinf(factor) else factor * constants.radius(failure, episodes)


@lru_cache(maxsize=256)
def _allowance(constants: Constants, agents: int, faulty: int, delta: float) -> tuple[int, float]:
    """How many reports may be bad, the faulty and the unlucky together, and the failure rate that this allows.

    The unlucky are counted among all agents, since a deadline may remove only lucky ones.
    """
    most = (agents - 1) // 2
    counts = sorted({round(count) for count in np.linspace(faulty, most, min(most - faulty + 1, 200))})
    choices = [(bad, max(failure_rate(agents, bad - faulty, delta), 1e-300)) for bad in counts]
    return min(choices, key=lambda choice: widening(choice[0], agents) * constants.radius(choice[1], 1))


def residual(rows: Floats, point: Floats, near: float = 0.0) -> float:
    """The length of the sum of the unit vectors from the rows to `point`, less one for each row within `near` of it.

    It is 0 at the exact median, so a solver that stopped short pays for it in `widening`. Epsilon must grow by `near`.
    """
    offsets = point / 4 - rows / 4  # cannot overflow
    reach = np.abs(offsets).max(axis=1)
    far = reach > near / (4 * math.sqrt(len(point)))
    offsets = offsets[far] / reach[far, None]
    directions = offsets / np.sqrt(np.square(offsets).sum(axis=1, keepdims=True))
    return max(math.sqrt(np.square(directions.sum(axis=0)).sum()) - int((~far).sum()), 0.0)
