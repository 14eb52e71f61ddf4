"""The theorem of Singh and Tali (2023) in its published form.

`alpha` lies between the faulty agents' share and 1/2, `delta` is one step's failure probability, and `norm` is the
length of the reports' median. docs/reference/guarantees.md says what `algorithm = "certified"` does differently.
"""

import math

from medianrl.core.errors import InputError
from medianrl.theory.constants import Problem, Published
from medianrl.theory.safe_step import guaranteed_gain, safe_step_size, widening


def epsilon(alpha: float, delta: float, episodes: float, problem: Problem) -> float:
    """The bound on the median's distance from the gradient."""
    if not (0 <= alpha < 0.5 and 0 < delta < 1 and episodes > 0):
        raise InputError("alpha must be from 0 to below 1/2, delta between 0 and 1, and episodes positive")
    return widening(alpha, 1) * Published(problem).radius(delta, episodes)


def least_episodes(alpha: float, delta: float, norm: float, problem: Problem) -> int:
    """The sample condition: the fewest episodes per agent with which epsilon is at most `norm`."""
    if not norm > 0:
        raise InputError("norm: must be positive")
    return math.ceil((epsilon(alpha, delta, 1, problem) / norm) ** 2)


def step_size(alpha: float, delta: float, episodes: float, norm: float, problem: Problem) -> float:
    return safe_step_size(norm, epsilon(alpha, delta, episodes, problem), Published(problem).smoothness)


def gain(alpha: float, delta: float, episodes: float, norm: float, problem: Problem) -> float:
    """The least improvement that this step brings."""
    return guaranteed_gain(norm, epsilon(alpha, delta, episodes, problem), Published(problem).smoothness)
