"""Behaviour cloning: the gradient that brings a policy's greedy actions nearer to those that were shown."""

from typing import NamedTuple

import numpy as np

from medianrl.core.arrays import Flags, Floats, Ints, Singles
from medianrl.core.spaces import Box
from medianrl.models.likelihood import allowed_only, log_likelihood
from medianrl.models.model import Forward, History, Policy

_BATCH = 256
# A policy with memory learns on runs of steps. Unless one starts an episode, its first steps only fill the memory.
_RUN, _BURN_IN, _RUNS = 48, 16, 12


class Demonstrations(NamedTuple):
    """Steps in their order, episode after episode."""

    observations: Floats
    actions: Singles
    """As rows."""
    masks: Flags
    starts: Flags
    """Whether a step is its episode's first."""

    def part(self, chosen: slice | Flags) -> Demonstrations:
        return Demonstrations._make(field[chosen] for field in self)

    @staticmethod
    def joined(parts: list[Demonstrations]) -> Demonstrations:
        return Demonstrations._make(map(np.concatenate, zip(*parts, strict=True)))

    def forward(self, policy: Policy, chosen: slice | Ints = slice(None), follows: Flags | None = None) -> Forward:
        history = History((~self.starts[chosen] if follows is None else follows)[None])
        outputs, pull_back = policy.model.forward(policy, self.observations[chosen][None], history)
        return Forward(allowed_only(outputs, self.masks[chosen]), pull_back)


def cloning_gradient(policy: Policy, shown: Demonstrations, rng: np.random.Generator) -> Floats:
    """On a minibatch: of the choices' log-probability, or of minus the real actions' squared error."""
    model, space, count = policy.model, policy.model.actions, len(shown.actions)
    run = _RUN if model.memory_size else 1
    firsts = rng.integers(-run // 2 + 1, count, _RUNS if model.memory_size else _BATCH).clip(0)
    steps = np.minimum(firsts[:, None] + np.arange(run), count - 1)
    starts = shown.starts[steps]
    counts = (starts.cumsum(axis=1) > 0) | (np.arange(run) >= _BURN_IN) | (run == 1)
    counts &= firsts[:, None] + np.arange(run) < count
    outputs, pull_back = shown.forward(policy, steps.ravel(), (~starts & (np.arange(run) > 0)).ravel())
    actions = shown.actions[steps.ravel()]
    if isinstance(space, Box):
        centre, unit = np.array(model.action_units)
        errors = (actions - centre) / unit - outputs[..., : space.size]
        # A mean beyond a bound gives the same action as one on it.
        is_met = np.where(
            errors < 0, actions >= np.array(space.high, np.float32), actions <= np.array(space.low, np.float32)
        )
        slopes = np.concatenate([np.where(is_met, 0, errors), np.zeros(errors.shape)], axis=-1)
    else:
        slopes = log_likelihood(space, outputs, actions)[1]
    return np.asarray(pull_back(slopes * counts.reshape(1, -1, 1))[0] / counts.size)


def mismatch(policy: Policy, shown: Demonstrations) -> float:
    """The share of greedy choices that differ, or the real actions' root mean square error over their range."""
    (outputs,), space = shown.forward(policy).outputs, policy.model.actions
    if isinstance(space, Box):
        centre, unit = np.array(policy.model.action_units)
        actions = (centre + unit * outputs[:, : space.size]).clip(space.low, space.high)
        return float(np.sqrt(np.square((actions - shown.actions) / (2 * unit)).mean()))
    heads = np.split(outputs, np.cumsum(space.counts)[:-1], axis=1)
    return float((np.column_stack([head.argmax(axis=1) for head in heads]) != shown.actions).mean())
