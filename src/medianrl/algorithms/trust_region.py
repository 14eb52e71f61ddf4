"""Bounding how far one step changes the policy's actions, by their Kullback-Leibler divergence.

The server never sees an observation. It probes the policy with made-up ones that have the reported mean and variance.
"""

import math

import numpy as np

from medianrl.core.arrays import Floats
from medianrl.core.spaces import Box
from medianrl.models.distributions import GREEDY
from medianrl.models.mlp import Actor, Architecture, Packing

_PROBES, _MOST_TRIES = 256, 30


class TrustRegion:
    def __init__(self, architecture: Architecture) -> None:
        self._architecture, self._packing = architecture, Packing(architecture)

    def probes(self, moments: Floats, rng: np.random.Generator) -> Floats:
        """Normal real numbers, and uniform categories."""
        rows, place = rng.normal(moments[0], np.sqrt(moments[1]), (_PROBES, moments.shape[1])), 0
        for part in self._architecture.observations.parts:
            if part.counts:
                rows[:, place : place + part.size] = rng.integers(part.counts, size=(_PROBES, part.size)) + part.starts
            place += part.size
        return rows

    def share(self, params: Floats, step: Floats, scaling: Floats, probes: Floats, max_kl: float) -> float:
        """How much of `step` keeps the mean divergence within `max_kl`."""
        before, share = self._outputs(params, scaling, probes), 1.0
        for _ in range(_MOST_TRIES):
            divergence = self._divergence(before, self._outputs(params + share * step, scaling, probes))
            if divergence <= max_kl:
                return share
            # For small steps it grows with the square. For large ones that would shrink the step far too much.
            share *= max(0.97 * math.sqrt(max_kl / divergence), 0.1) if divergence < math.inf else 0.1
        return 0.0

    def _outputs(self, params: Floats, scaling: Floats, probes: Floats) -> Floats:
        actor = Actor(self._packing.network(params, scaling), np.zeros((2, len(probes)), np.uint32), GREEDY)
        actor.act(probes)
        return actor.outputs()

    def _divergence(self, before: Floats, after: Floats) -> float:
        actions, total = self._architecture.actions, 0.0
        if isinstance(actions, Box):
            (mean, log_std), (new_mean, new_log_std) = np.hsplit(before, 2), np.hsplit(after, 2)
            widening, shift = new_log_std - log_std, (new_mean - mean) / np.exp(new_log_std)
            return float((widening + (np.expm1(-2 * widening) + shift**2) / 2).sum() / len(before))
        edges = np.cumsum(actions.counts)[:-1]
        for logits in np.split(np.array([before, after]), edges, axis=2):
            old, new = logits - np.logaddexp.reduce(logits, axis=2, keepdims=True)
            total += (np.exp(old) * (old - new)).sum()
        return float(total / len(before))
