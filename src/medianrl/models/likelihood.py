"""The probabilities that a model's outputs give to actions, for learners that look at the same actions again."""

import math
from itertools import pairwise

import numpy as np

from medianrl.core.arrays import Flags, Floats, Singles
from medianrl.core.spaces import ActionSpace, Box
from medianrl.engine.compiling import kernel

# Finite, so that it can be multiplied by a probability of 0.
_FORBIDDEN = -1e300


def allowed_only(outputs: Floats, masks: Flags | None) -> Floats:
    """With no chance left for what the masks forbid."""
    return outputs if masks is None or masks.all() else np.where(masks, outputs, _FORBIDDEN)


def log_likelihood(space: ActionSpace, outputs: Floats, drawn: Singles) -> tuple[Floats, Floats]:
    """Each action's log-probability, but for a constant, and its derivatives by the outputs."""
    if isinstance(space, Box):
        outputs = np.ascontiguousarray(outputs, np.float64)
        logs, scores = np.empty(outputs.shape[:-1]), np.empty(outputs.shape)
        by_step, drawn = (logs.size, -1), np.ascontiguousarray(drawn)
        _gaussian(outputs.reshape(by_step), drawn.reshape(by_step), scores.reshape(by_step), logs.reshape(-1))
        return logs, scores
    logs = log_softmax(space, outputs)
    taken = np.concatenate([drawn[..., [head]] == np.arange(count) for head, count in enumerate(space.counts)], -1)
    return (logs * taken).sum(axis=-1), taken - np.exp(logs)


@kernel
def _gaussian(outputs: Floats, drawn: Singles, scores: Floats, logs: Floats) -> None:
    size = drawn.shape[1]
    logs[:] = 0.0
    for k in range(size):
        log_std, precision = math.nan, math.nan
        for row in range(len(logs)):
            if outputs[row, size + k] != log_std:  # it is usually the same for all
                log_std, precision = outputs[row, size + k], math.exp(-outputs[row, size + k])
            noise = (drawn[row, k] - outputs[row, k]) * precision
            logs[row] -= noise * noise / 2 + log_std
            scores[row, k], scores[row, size + k] = noise * precision, noise * noise - 1


def entropy_slope(space: ActionSpace, outputs: Floats) -> Floats:
    """The derivatives of the distribution's entropy by the outputs."""
    if isinstance(space, Box):
        return np.repeat([0.0, 1.0], space.size)
    heads = _heads(space.counts, log_softmax(space, outputs))
    return np.concatenate([np.exp(log) * ((np.exp(log) * log).sum(-1, keepdims=True) - log) for log in heads], -1)


def divergence(space: ActionSpace, before: Floats, after: Floats) -> float:
    """The mean Kullback-Leibler divergence from the distributions `before` to those `after`, a row each."""
    if isinstance(space, Box):
        (mean, log_std), (new_mean, new_log_std) = np.hsplit(before, 2), np.hsplit(after, 2)
        widening, shift = new_log_std - log_std, (new_mean - mean) / np.exp(new_log_std)
        return float((widening + (np.expm1(-2 * widening) + shift**2) / 2).sum() / len(before))
    old, new = log_softmax(space, before), log_softmax(space, after)
    return float((np.exp(old) * (old - new)).sum() / len(before))


def log_softmax(space: ActionSpace, logits: Floats) -> Floats:
    """For each of the space's choices in turn."""
    assert not isinstance(space, Box)
    heads = [head - head.max(axis=-1, keepdims=True) for head in _heads(space.counts, logits)]
    return np.concatenate([head - np.log(np.exp(head).sum(axis=-1, keepdims=True)) for head in heads], -1)


def _heads(counts: tuple[int, ...], outputs: Floats) -> list[Floats]:
    return [outputs[..., start:stop] for start, stop in pairwise(np.cumsum((0, *counts)))]
