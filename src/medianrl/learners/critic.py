"""A learnt baseline that each agent keeps to itself: a linear fit of the value to fixed random features.

It is fitted by least-squares temporal differences (Boyan, 2002), on earlier rounds only. A step's weight is then the
generalised advantage (Schulman et al., 2016): the tail sum of temporal differences, discounted by gamma
times `trace`.
"""

from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from medianrl.aggregators.geometry import four_from
from medianrl.core.arrays import Floats, Ints, Singles, State
from medianrl.core.spaces import Discrete, Layout, Part
from medianrl.core.streams import generator
from medianrl.engine.compiling import kernel, one_thread, subroutine
from medianrl.learners.estimators import Estimator
from medianrl.models.mlp import MLP
from medianrl.models.model import Batch, Model
from medianrl.models.module import Module
from medianrl.options.schema import Options

# The share of its equations that a critic keeps from round to round, and their ridge per step.
_KEPT, _RIDGE = 0.95, 1e-4
_MOST_SAMPLES = 8192
_CRITIC_LAYERS = (64, 64)


def equations_size(features: int) -> int:
    """A row per feature: its products with the tail sums of each feature's differences, and of the rewards."""
    return features * (features + 1)


def temporal_differences(
    batch: Batch, inputs: Singles, critics: Floats, estimator: Estimator, options: Options
) -> tuple[Any, Floats]:
    """The batch's temporal differences under each group's row of `critics`, and each group's new equations."""
    assert batch.rewards is not None
    features, differences = critics.shape[1], batch.rewards[: len(inputs)].copy()
    equations, scratch = np.zeros((len(critics), features, features + 1)), np.empty((3, features + 1))
    fit = _projection(inputs.shape[2], features), _fading(estimator.gamma, options.horizon), options.trace, estimator
    for group, end in enumerate(batch.groups[:, 2].cumsum().tolist()):
        first = end - batch.groups[group, 2]
        stride = max(int(batch.lengths[first:end].sum()) // options.critic_steps, 1) if options.critic_steps else 1
        at_once = max(_MOST_SAMPLES * stride // int(batch.lengths[first:end].max()), 1)
        for start in range(first, end, at_once):
            lengths = batch.lengths[start : min(start + at_once, end)]
            samples = np.empty((2, (int(lengths.sum()) + stride // 2) // stride, features + 1))
            _look_back(*fit, critics[group], start, lengths, stride, inputs, differences, scratch, samples)
            with one_thread(), np.errstate(all="ignore"):
                equations[group] += stride * (samples[0, :, :-1].T @ samples[1])
    return differences, equations.reshape(len(critics), -1)


@one_thread()
def refit(state: State, fresh: Floats, features: int, usable: NDArray[np.bool_]) -> State:
    """Add a round's equations to those of the `usable` agents, and solve them."""
    usable = usable & np.isfinite(fresh).all(axis=1)
    kept = state.get("equations", np.zeros(fresh.shape))
    kept = np.where(usable[:, None], _KEPT * kept + fresh, kept)
    products, targets = np.split(kept.reshape(-1, features, features + 1).copy(), [features], axis=2)
    diagonal = np.einsum("aii->ai", products)
    # The first feature is constant. The second term keeps huge unscaled inputs from making the matrix singular.
    diagonal += _RIDGE * (abs(diagonal[:, :1]) + 1e-6 * abs(diagonal).max(axis=1, keepdims=True) + 1e-6)
    return {"equations": kept, "critic": np.linalg.solve(products, targets)[..., 0]}


@lru_cache(maxsize=4)
def _projection(inputs: int, features: int) -> Floats:
    """Rectified units, with their biases in the last row: a constant, each input and its negative, then random ones."""
    rng, plain = generator(0, "critic"), min(inputs, features // 4)
    projection = np.vstack([rng.normal(0, inputs**-0.5, (inputs, features)), rng.normal(0, 0.7, features)])
    axes = np.eye(inputs + 1, plain)
    projection[:, : 2 * plain + 1] = np.hstack([np.eye(inputs + 1, 1, -inputs), axes, -axes])
    return projection


@lru_cache(maxsize=4)
def _fading(gamma: float, horizon: int) -> Floats:
    """Per step, the discounted time that is left, as a share of the first step's. All features fade with it."""
    left = np.cumsum(gamma ** np.arange(horizon))[::-1]
    return np.asarray(left / left[0])


@kernel
def _look_back(
    projection: Floats,
    fading: Floats,
    trace: float,
    estimator: Estimator,
    weights: Floats,
    first: int,
    lengths: Ints,
    stride: int,
    seen: Singles,
    rewards: Any,
    scratch: Floats,
    samples: Floats,
) -> None:
    """From each episode's end backwards, turn `rewards` into temporal differences.

    One step in every `stride` leaves its features and its tail sums in `samples`, for the equations.
    """
    features, gamma, steps, taken = len(weights), estimator.gamma, stride // 2, 0
    now, later, tail = scratch[0], scratch[1], scratch[2]
    for index in range(len(lengths)):
        later[:] = tail[:] = 0.0
        for time in range(lengths[index] - 1, -1, -1):
            _project(projection, seen[time, first + index], now)
            reward = rewards[time, first + index] + estimator.step_bonus
            tail[features] = reward + gamma * trace * tail[features]
            rewards[time, first + index] = reward - _step_back(now, later, tail, weights, fading[time], gamma, trace)
            steps += 1
            if steps == stride:
                for k in range(features + 1):
                    samples[0, taken, k], samples[1, taken, k] = later[k], tail[k]
                steps, taken = 0, taken + 1


@subroutine
def _project(projection: Floats, seen: Singles, units: Floats) -> None:
    """Four inputs at a time."""
    start, last = projection[-1], len(seen) - 1
    for first in range(0, len(seen), 4):
        a, b, c, d = four_from(first, len(seen))
        row_a, row_b, row_c, row_d = projection[a], projection[b], projection[c], projection[d]
        x, y, z, w = (
            seen[a],
            seen[b] * (first + 1 <= last),
            seen[c] * (first + 2 <= last),
            seen[d] * (first + 3 <= last),
        )
        for k in range(len(start)):
            units[k] = (units[k] if first else start[k]) + x * row_a[k] + y * row_b[k] + z * row_c[k] + w * row_d[k]


@subroutine
def _step_back(
    units: Floats, later: Floats, tail: Floats, weights: Floats, fading: float, gamma: float, trace: float
) -> float:
    """Put this step's features in place of the `later` ones. Gives its value less the discounted next one."""
    fall = 0.0
    for k in range(len(weights)):
        feature = (units[k] if units[k] > 0 else 0.0) * fading
        change, later[k] = feature - gamma * later[k], feature
        tail[k] = change + gamma * trace * tail[k]
        fall += change * weights[k]
    return fall


def critic_for(model: Model) -> Model:
    """PPO's critic, which all agents share. Its one output is the scaled value.

    It sees what the policy sees, and then the policy's memory.
    """
    layout = Layout(model.observations.parts + (Part((model.memory_size,)),) * bool(model.memory_size))
    if isinstance(model, Module) and layout.has_pictures:
        critic = Module.of("cnn", layout, Discrete(1), model.code.device, _CRITIC_LAYERS)
        return replace(critic, scaled=model.scaled, clip=model.clip)
    has_states = layout.size == 1 and not layout.reals
    return MLP(layout, () if has_states else _CRITIC_LAYERS, Discrete(1), True, model.scaled, model.clip)
