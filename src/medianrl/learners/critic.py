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
from medianrl.engine.compiling import kernel, one_thread
from medianrl.learners.estimators import Estimator
from medianrl.models.mlp import MLP
from medianrl.models.model import Batch, Model
from medianrl.models.module import Module

# The share of its equations that a critic keeps from round to round, and their ridge per step.
_KEPT, _RIDGE = 0.95, 1e-4
_CRITIC_LAYERS = (64, 64)


def equations_size(features: int) -> int:
    """A row per feature: its products with the tail sums of each feature's differences, and of the rewards."""
    return features * (features + 1)


def temporal_differences(
    batch: Batch, inputs: Singles, critics: Floats, estimator: Estimator, trace: float, horizon: int
) -> tuple[Any, Floats]:
    """The batch's temporal differences under each group's row of `critics`, and each group's new equations."""
    assert batch.rewards is not None
    features, differences = critics.shape[1], batch.rewards[: len(inputs)].copy()
    equations, scratch = np.zeros((len(critics), features, features + 1)), np.empty((3, features + 1))
    fit = _projection(inputs.shape[2], features), _fading(estimator.gamma, horizon), critics, trace
    _look_back(*fit, estimator, inputs, batch.groups[:, 2].copy(), batch.lengths, differences, scratch, equations)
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
    weights: Floats,
    trace: float,
    estimator: Estimator,
    seen: Singles,
    counts: Ints,
    lengths: Ints,
    rewards: Any,
    scratch: Floats,
    equations: Floats,
) -> None:
    """From each episode's end backwards, turn `rewards` into temporal differences and add to `equations`."""
    features, first, gamma = weights.shape[1], 0, estimator.gamma
    now, later, tail = scratch[0], scratch[1], scratch[2]
    for group in range(len(counts)):
        for episode in range(first, first + counts[group]):
            later[:] = tail[:] = 0.0
            for time in range(lengths[episode] - 1, -1, -1):
                for k in range(features):
                    now[k] = projection[-1, k]
                for index in range(seen.shape[2]):
                    number, direction = seen[time, episode, index], projection[index]
                    for k in range(features):
                        now[k] += number * direction[k]
                reward = rewards[time, episode] + estimator.step_bonus
                tail[features] = reward + gamma * trace * tail[features]
                for k in range(features):
                    now[k] = max(now[k], 0.0) * fading[time]
                    change, later[k] = now[k] - gamma * later[k], now[k]
                    tail[k] = change + gamma * trace * tail[k]
                    reward -= change * weights[group, k]
                rewards[time, episode] = reward
                for k in range(features):
                    if now[k] != 0:
                        feature, sums = now[k], equations[group, k]
                        for j in range(features + 1):
                            sums[j] += feature * tail[j]
        first += counts[group]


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
