"""What the theorem needs to know of a task and its linear softmax policy."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from medianrl.core.errors import InputError, unknown_name

_ESTIMATORS = ("reinforce", "gpomdp")


@dataclass(frozen=True)
class Problem:
    """The quantities that the bounds depend on."""

    reward_bound: float
    """R: no reward is larger in size."""
    gamma: float
    horizon: int
    dimension: int
    """d: the number of parameters."""
    feature_bound: float = 1.0
    """Phi: no feature vector is longer, its bias included."""
    estimator: Literal["reinforce", "gpomdp"] = "gpomdp"

    def __post_init__(self) -> None:
        for name in ("reward_bound", "horizon", "dimension", "feature_bound"):
            if not 0 < getattr(self, name) < math.inf:
                raise InputError(f"{name}: must be positive and finite, not {getattr(self, name)!r}")
        if not 0 <= self.gamma <= 1:
            raise InputError(f"gamma: must be from 0 to 1, not {self.gamma!r}")
        if self.estimator not in _ESTIMATORS:
            raise InputError(f"estimator: {unknown_name('name', self.estimator, _ESTIMATORS)}")

    @cached_property
    def discount_sums(self) -> tuple[float, float]:
        """The sums of gamma**t and of (t + 1) * gamma**t."""
        steps = np.arange(self.horizon)
        discounts = float(self.gamma) ** steps
        return float(discounts.sum()), float(((steps + 1) * discounts).sum())

    @property
    def weight_bound(self) -> float:
        """R_T: bounds the summed sizes of an episode's step weights."""
        plain, rising = self.discount_sums
        return self.reward_bound * (self.horizon * plain if self.estimator == "reinforce" else rising)


@dataclass(frozen=True)
class Sharp:
    """The smoothness and the radius of an honest report, as docs/reference/guarantees.md proves them."""

    problem: Problem

    @property
    def smoothness(self) -> float:
        """L: bounds the curvature of the discounted return."""
        return self.problem.reward_bound * self.problem.feature_bound**2 * self.problem.discount_sums[1]

    def radius(self, failure: float, episodes: float) -> float:
        """A distance from the gradient that an honest report exceeds with chance at most `failure` (McDiarmid)."""
        score_bound = math.sqrt(2) * self.problem.feature_bound
        return score_bound * self.problem.weight_bound * (1 + math.sqrt(-2 * math.log(failure))) / math.sqrt(episodes)


@dataclass(frozen=True)
class Published:
    """The same two bounds, as Singh and Tali (2023) give them."""

    problem: Problem

    @property
    def smoothness(self) -> float:
        gamma, square = self.problem.gamma, self.problem.feature_bound**2
        if gamma == 1:
            raise InputError("gamma: the published constants need it below 1")
        return self.problem.reward_bound / (1 - gamma) ** 2 * (8 * gamma * square / (1 - gamma) + 6 * square)

    def radius(self, failure: float, episodes: float) -> float:
        score_bound, spread = 2 * self.problem.feature_bound, 2 * self.problem.dimension * math.log(6 / failure)
        return 2 * score_bound * self.problem.weight_bound * math.sqrt(spread / episodes)


Constants = Sharp | Published
