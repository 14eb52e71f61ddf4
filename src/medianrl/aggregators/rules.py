"""The aggregators and pre-aggregation steps that a run can name."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from medianrl.aggregators import coordinatewise, selection, steps
from medianrl.aggregators.clipping import CentredClipping
from medianrl.aggregators.fltrust import FLTrust
from medianrl.aggregators.geometry import weighted_mean
from medianrl.aggregators.median import GeometricMedian
from medianrl.aggregators.rule import Aggregate, Context, Rule, UserRule
from medianrl.aggregators.spectral import SpectralFilter
from medianrl.core.arrays import Floats, State
from medianrl.options.plugins import build_named


class Mean(Rule):
    """The plain mean, which withstands no liar."""

    def most_liars(self, rows: int) -> int:
        return 0

    def ignores_axes(self) -> bool:
        return True

    def __call__(self, rows: Floats, context: Context, state: State) -> Aggregate:
        weights = np.full(len(rows), 1 / len(rows))
        return Aggregate(weighted_mean(weights, rows), weights, state)


RULES: dict[str, type[Rule]] = {
    "geometric-median": GeometricMedian,
    "mean": Mean,
    "coordinate-median": coordinatewise.CoordinateMedian,
    "trimmed-mean": coordinatewise.TrimmedMean,
    "mean-around-median": coordinatewise.MeanAroundMedian,
    "krum": selection.Krum,
    "multi-krum": selection.MultiKrum,
    "bulyan": selection.Bulyan,
    "centred-clipping": CentredClipping,
    "minimum-diameter": selection.MinimumDiameter,
    "spectral-filter": SpectralFilter,
    "fedpg-filter": selection.FedPGFilter,
    "fltrust": FLTrust,
}

STEPS: dict[str, type[steps.Step]] = {
    "nearest-neighbour-mixing": steps.NearestNeighbourMixing,
    "bucketing": steps.Bucketing,
    "adaptive-clipping": steps.AdaptiveClipping,
}


def build_rule(given: Any, before: Sequence[Any] = ()) -> Rule:
    """The rule `given`, run after the pre-aggregation steps `before`."""
    piece = build_named("aggregator", given, RULES)
    rule = piece if isinstance(piece, Rule) else UserRule(function=piece)
    for step in (build_named("pre_aggregation", each, STEPS) for each in reversed(before)):
        rule = steps.Composed(step=step if isinstance(step, steps.Step) else steps.UserStep(function=step), rule=rule)
    return rule
