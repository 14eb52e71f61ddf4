"""Comparing methods over all of a sweep's settings: a ranking, and the probability that one improves on another."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from medianrl.core.arrays import Floats
from medianrl.experiments.facets import Matrix
from medianrl.experiments.statistics import Score, start_of, task_of

MOST_COMPARED = 40
_RESAMPLES = 2000


class Improvement(NamedTuple):
    """The chance that a run of one method ends above a run of another, with its 95% interval."""

    probability: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.probability:.2f} {self.interval()}".strip()

    def interval(self) -> str:
        return "" if np.isnan(self.low) else f"[{self.low:.2f}, {self.high:.2f}]"


def improvement(pairs: Sequence[tuple[Floats, Floats]]) -> Improvement:
    """From two methods' returns in each setting, as in Agarwal et al. (2021). A tie counts half.

    It is the mean over the settings of the Mann-Whitney statistic. The bootstrap draws seeds anew within each setting.
    """
    chance, resampled = 0.0, np.zeros(_RESAMPLES)
    for index, (ours, theirs) in enumerate(pairs):
        wins = (1 + np.sign(np.sort(ours)[:, None] - np.sort(theirs))) / 2 / len(pairs)
        chance += wins.mean()
        # One table of draws serves all settings, each in an order of its own.
        orders = np.random.default_rng(index).integers(_RESAMPLES, size=(2, _RESAMPLES))
        resampled += ((_draws(len(ours))[orders[0]] @ wins) * _draws(len(theirs))[orders[1]]).sum(axis=1)
    is_known = all(min(len(ours), len(theirs)) > 1 for ours, theirs in pairs)
    low, high = np.percentile(resampled, [2.5, 97.5]).clip(0, 1) if is_known else (np.nan, np.nan)
    return Improvement(min(float(chance), 1.0), float(low), float(high))


@lru_cache(maxsize=4)
def _draws(seeds: int) -> Floats:
    """[resample, seed]: its share in that resample."""
    return np.random.default_rng(0).multinomial(seeds, np.full(seeds, 1 / seeds), _RESAMPLES) / seeds


def improvements(matrices: Sequence[Matrix]) -> dict[tuple[str, str], Improvement]:
    """For each ordered pair of methods, over the cells in which both have results."""
    returns = defaultdict[str, dict[tuple[int, int], Floats]](dict)
    for index, matrix in enumerate(matrices):
        for rule, row in matrix.rows.items():
            cells = {(index, place): [run.final_return for run in score.runs] for place, score in enumerate(row)}
            returns[rule] |= {cell: np.array(values) for cell, values in cells.items() if values}
    found = {}
    for one, other in combinations(list(returns)[:MOST_COMPARED], 2):
        if shared := [(ours, returns[other][cell]) for cell, ours in returns[one].items() if cell in returns[other]]:
            found[one, other] = chance = improvement(shared)
            found[other, one] = Improvement(1 - chance.probability, 1 - chance.high, 1 - chance.low)
    return found


def ranking(matrices: Sequence[Matrix]) -> dict[str, float | None]:
    """The methods from best to worst, each with its share of the possible gain. None if it lacks some result.

    In each facet that is its score under the worst attack, from 0 at the first policy to 1 at the task's best cell.
    """
    by_task = defaultdict[Any, list[Score]](list)
    for score in (score for matrix in matrices for score in matrix.scores() if score.iqm is not None):
        by_task[task_of(score.cell)].append(score)
    spans = {}
    for task, scores in by_task.items():
        values = [score.iqm or 0.0 for score in scores]
        start = start_of([run for score in scores for run in score.runs], min(values))
        spans[task] = start if start < max(values) else min(values), max(values)

    def share(score: Score) -> float:
        if score.iqm is None:
            return np.nan
        start, best = spans[task_of(score.cell)]
        return max((score.iqm - start) / (best - start), 0) if best > start else 1.0

    means = {
        rule: float(np.mean([share(matrix.worst(rule)[1]) if rule in matrix.rows else np.nan for matrix in matrices]))
        for rule in dict.fromkeys(rule for matrix in matrices for rule in matrix.rows)
    }
    ranked = sorted(means, key=lambda rule: -np.nan_to_num(means[rule], nan=-1))
    return {rule: None if np.isnan(means[rule]) else means[rule] for rule in ranked}


class Comparison(NamedTuple):
    ranking: dict[str, float | None]
    improvements: dict[tuple[str, str], Improvement]
    against: str
    """The method that tables compare the others with."""

    def rows(self) -> list[dict[str, Any]]:
        """Those of improvement.csv."""
        return [
            {"method": one, "over": other} | {name: x if x == x else None for name, x in chance._asdict().items()}
            for (one, other), chance in self.improvements.items()
        ]
