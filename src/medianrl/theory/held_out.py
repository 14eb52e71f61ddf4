"""A lower bound on a fixed policy's mean return, from evaluators of whom some lie."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import ndtri

from medianrl.core.arrays import Floats
from medianrl.theory.safe_step import failure_rate


@dataclass(frozen=True)
class Panel:
    """Which order statistic of the evaluators' reports is the bound. It is chosen before any episode is played."""

    rank: int
    """The server believes the report at this place, counted from the largest."""
    failure: float
    """Each honest report may exceed the truth with this probability."""

    @staticmethod
    def of_rank(agents: int, faulty: int, delta: float, rank: int) -> Panel:
        """The panel for one rank. Its bound is wrong only if `rank - faulty` honest reports exceed the truth."""
        return Panel(rank, failure_rate(agents - faulty, rank - faulty - 1, delta))

    @staticmethod
    def choose(agents: int, faulty: int, delta: float) -> Panel:
        """The panel whose bound should be highest, if the honest means are normal.

        A later rank lets each agent report a bolder bound, but then takes a lower one of those reports.
        """
        honest = agents - faulty
        ranks = sorted({round(rank) for rank in np.linspace(faulty + 1, honest, min(honest - faulty, 200))})

        def shortfall(panel: Panel) -> float:  # in standard errors, when the liars push down
            return math.sqrt(2 * math.log(2 / panel.failure)) + float(ndtri((panel.rank - 0.375) / (honest + 0.25)))

        return min((Panel.of_rank(agents, faulty, delta, rank) for rank in ranks), key=shortfall)

    def verdict(self, reports: Floats) -> float:
        """The bound that the reports support. A missing report is NaN, and counts as the lowest."""
        return float(np.sort(np.where(np.isnan(reports), -np.inf, reports))[-self.rank])


def lower_bounds(samples: Floats, width: float, failure: float, inequality: str) -> Any:
    """A lower confidence bound on the mean of each row of independent samples, which lie in a range of `width`."""
    mean, variance = samples.mean(axis=-1), samples.var(axis=-1, ddof=1)
    return bounds_from(mean, variance, samples.shape[-1], width, failure, inequality)


def bounds_from(mean: Any, variance: Any, count: int, width: float, failure: float, inequality: str) -> Any:
    """`lower_bounds`, from each row's mean and sample variance."""
    if inequality == "hoeffding":
        return mean - width * math.sqrt(-math.log(failure) / (2 * count))
    log = math.log(2 / failure)  # Maurer and Pontil (2009), theorem 4
    return mean - np.sqrt(2 * variance * log / count) - 7 * width * log / (3 * (count - 1))
