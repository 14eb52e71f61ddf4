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

from medianrl.core.arrays import Floats, Ints, Singles, State
from medianrl.core.spaces import Discrete, Layout, Part
from medianrl.core.streams import generator
from medianrl.engine.compiling import inlined, kernel, one_thread, subroutine
from medianrl.engine.lanes import WIDTH, filled, total
from medianrl.engine.memory import broadcast, load, round_up, store
from medianrl.learners.estimators import Estimator
from medianrl.models.mlp import MLP
from medianrl.models.model import Batch, Model
from medianrl.models.module import Module
from medianrl.models.passes import ABREAST, UNITS, four_units
from medianrl.options.schema import Options

# The share of its equations that a critic keeps from round to round, and their ridge per step.
_KEPT, _RIDGE = 0.95, 1e-4
# So many are summed in float32, and those sums in float64.
_SAMPLES = 128
# Keeps the tail sum of an idle feature clear of denormal numbers, which are slow.
_NOT_DENORMAL = 1e-18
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
    width, inputs = round_up(features, WIDTH), np.ascontiguousarray(inputs, np.float32)
    weights = np.zeros((len(critics), width), np.float32)
    weights[:, :features] = critics.clip(-1e38, 1e38)
    columns = np.zeros((len(critics), round_up(features + 1, UNITS), round_up(width, ABREAST * WIDTH)))
    scratch = np.zeros((2, (_SAMPLES + 2) * (width + WIDTH)), np.float32)
    fit = _projection(inputs.shape[2], features), _fading(estimator.gamma, options.horizon), options.trace, estimator
    for group, end in enumerate(batch.groups[:, 2].cumsum().tolist()):
        lengths = batch.lengths[(first := end - batch.groups[group, 2]) : end]
        stride = max(int(lengths.sum()) // options.critic_steps, 1) if options.critic_steps else 1
        _look_back(*fit, weights[group], features, first, lengths, stride, inputs, differences, scratch, columns[group])
    return differences, columns[:, : features + 1, :features].mT.reshape(len(critics), -1)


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
def _projection(inputs: int, features: int) -> Singles:
    """Rectified units, with their biases in the last row: a constant, each input and its negative, then random ones."""
    rng, plain = generator(0, "critic"), min(inputs, features // 4)
    projection = np.vstack([rng.normal(0, inputs**-0.5, (inputs, features)), rng.normal(0, 0.7, features)])
    axes = np.eye(inputs + 1, plain)
    projection[:, : 2 * plain + 1] = np.hstack([np.eye(inputs + 1, 1, -inputs), axes, -axes])
    return np.pad(projection, [(0, 0), (0, -features % WIDTH)]).astype(np.float32).ravel()


@lru_cache(maxsize=4)
def _fading(gamma: float, horizon: int) -> Singles:
    """Per step, the discounted time that is left, as a share of the first step's. All features fade with it."""
    left = np.cumsum(gamma ** np.arange(horizon))[::-1]
    return np.asarray(left / left[0], np.float32)


@kernel
def _look_back(
    projection: Singles,
    fading: Singles,
    trace: float,
    estimator: Estimator,
    weights: Singles,
    count: int,
    first: int,
    lengths: Ints,
    stride: int,
    seen: Singles,
    rewards: Any,
    scratch: Singles,
    columns: Floats,
) -> None:
    """From each episode's end backwards, turn `rewards` into temporal differences under `count` features.

    One step in every `stride` is a sample: its features and its tail sums go into the equations' `columns`.
    """
    steps, taken, row, gamma = stride // 2, 0, len(weights) + WIDTH, estimator.gamma
    features, sums = scratch[0], scratch[1]
    later, tail = features[_SAMPLES * row :], sums[_SAMPLES * row :]
    for index in range(len(lengths)):
        later[:] = tail[:] = earned = 0.0
        for time in range(lengths[index] - 1, -1, -1):
            fall = _step_back(projection, seen[time, first + index], later, tail, weights, fading[time], gamma, trace)
            reward = rewards[time, first + index] + estimator.step_bonus
            rewards[time, first + index], earned = reward - fall, reward + gamma * trace * earned
            steps += 1
            if steps == stride:
                for at in range(0, len(weights), WIDTH):
                    store(features, taken * row + at, load(later, at))
                    store(sums, taken * row + at, load(tail, at))
                sums[taken * row + count] = earned
                steps, taken = 0, taken + 1
            if taken == _SAMPLES:
                _add_samples(features, sums, row, taken, stride, columns)
                taken = 0
    if taken:
        _add_samples(features, sums, row, taken, stride, columns)


@subroutine
def _add_samples(features: Singles, sums: Singles, row: int, taken: int, stride: int, columns: Floats) -> None:
    """The engine's own product, since BLAS's last bits depend on its threads, which a worker thread cannot set."""
    spare = features[(_SAMPLES + 1) * row :]
    for at in range(0, columns.shape[1], ABREAST * WIDTH):
        for first in range(0, len(columns), UNITS):
            products = four_units(sums, first, 1, row, features, at, row, WIDTH, taken)
            for k in range(UNITS * ABREAST):
                store(spare, 0, products[k])
                target = columns[first + k // ABREAST, at + k % ABREAST * WIDTH :]
                for lane in range(WIDTH):
                    target[lane] += stride * np.float64(spare[lane])


@inlined
def _step_back(
    projection: Singles,
    seen: Singles,
    later: Singles,
    tail: Singles,
    weights: Singles,
    fading: float,
    gamma: float,
    trace: float,
) -> float:
    """Put this step's features in place of the `later` ones. Gives its value less the discounted next one."""
    fall, width = filled(0.0), len(weights)
    for at in range(0, width, WIDTH):
        units = load(projection, len(seen) * width + at)
        for k in range(len(seen)):
            units = broadcast(seen, k) * load(projection, k * width + at) + units
        feature = np.maximum(units, 0.0) * fading
        change = feature - gamma * load(later, at)
        store(later, at, feature)
        store(tail, at, gamma * trace * load(tail, at) + (change + _NOT_DENORMAL))
        fall = change * load(weights, at) + fall
    return float(total(fall))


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
