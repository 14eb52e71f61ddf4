"""Bounding how far one step changes the policy's actions, by their Kullback-Leibler divergence.

The server never sees an observation. It probes the policy with made-up ones that have the reported mean and variance.
"""

import math

import numpy as np

from medianrl.core.arrays import Floats
from medianrl.core.spaces import ActionSpace, Box
from medianrl.models.mlp import MLP

_PROBES, _MOST_TRIES = 256, 30


def draw_probes(model: MLP, moments: Floats, rng: np.random.Generator) -> Floats:
    """Observations with normal real numbers and uniform categories."""
    rows, place = rng.normal(moments[0], np.sqrt(moments[1]), (_PROBES, moments.shape[1])), 0
    for part in model.observations.parts:
        if part.counts:
            rows[:, place : place + part.size] = rng.integers(part.counts, size=(_PROBES, part.size)) + part.starts
        place += part.size
    return rows


def share_within(model: MLP, params: Floats, step: Floats, scaling: Floats, probes: Floats, max_kl: float) -> float:
    """How much of `step` keeps the mean divergence within `max_kl`."""
    before, share = model.outputs(params, scaling, probes), 1.0
    for _ in range(_MOST_TRIES):
        divergence = _divergence(model.actions, before, model.outputs(params + share * step, scaling, probes))
        if divergence <= max_kl:
            return share
        # For small steps it grows with the square. For large ones that would shrink the step far too much.
        share *= max(0.97 * math.sqrt(max_kl / divergence), 0.1) if divergence < math.inf else 0.1
    return 0.0


def _divergence(actions: ActionSpace, before: Floats, after: Floats) -> float:
    if isinstance(actions, Box):
        (mean, log_std), (new_mean, new_log_std) = np.hsplit(before, 2), np.hsplit(after, 2)
        widening, shift = new_log_std - log_std, (new_mean - mean) / np.exp(new_log_std)
        return float((widening + (np.expm1(-2 * widening) + shift**2) / 2).sum() / len(before))
    total = 0.0
    for logits in np.split(np.array([before, after]), np.cumsum(actions.counts)[:-1], axis=2):
        old, new = logits - np.logaddexp.reduce(logits, axis=2, keepdims=True)
        total += (np.exp(old) * (old - new)).sum()
    return float(total / len(before))
