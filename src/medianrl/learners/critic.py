"""A learnt baseline that each agent keeps to itself: a linear fit of the value to fixed random features.

It is fitted by least-squares temporal differences (Boyan, 2002), on earlier rounds only. A step's weight is then the
generalised advantage (Schulman et al., 2016): the tail sum of temporal differences, discounted by gamma
times `trace`.
"""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from medianrl.core.arrays import Floats, Ints, Singles, State
from medianrl.core.streams import generator
from medianrl.engine.compiling import kernel, one_thread
from medianrl.engine.lanes import WIDTH
from medianrl.learners.estimators import Estimator
from medianrl.models.tape import find_places
from medianrl.sampling.sampler import Job

# The share of its equations that a critic keeps from round to round, and their ridge per step.
_KEPT, _RIDGE = 0.95, 1e-4


def equations_size(features: int) -> int:
    """A row per feature: its products with the tail sums of each feature's differences, and of the rewards."""
    return features * (features + 1)


def criticise(job: Job, groups: Ints, tape: Singles, rewards: Singles, lengths: Ints) -> tuple[Estimator, Floats]:
    """Turn `rewards` into temporal differences. Gives their estimator, and each group's equations."""
    assert job.critics
    assert job.estimator
    (weights, trace, horizon), estimator, network = job.critics, job.estimator, job.network
    (_, columns, width), (inputs, _, first_row) = find_places(lengths), network.layers[0, :3]
    seen = tape[: width * network.rows].reshape(width // WIDTH, -1, WIDTH)[:, first_row : first_row + inputs]
    features = weights.shape[1]
    equations = np.zeros((len(groups), features, features + 1))
    own, counts = weights[job.agents.searchsorted(groups[:, 0])], groups[:, 2].copy()
    model = _projection(int(inputs), features), _fading(estimator.gamma, horizon), own, trace
    _look_back(*model, estimator, seen, columns, counts, lengths, rewards, np.empty((3, features + 1)), equations)
    return estimator._replace(gamma=estimator.gamma * trace, step_bonus=0.0), equations.reshape(len(groups), -1)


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
    columns: Ints,
    counts: Ints,
    lengths: Ints,
    rewards: Singles,
    scratch: Floats,
    equations: Floats,
) -> None:
    features, first, gamma = weights.shape[1], 0, estimator.gamma
    now, later, tail = scratch[0], scratch[1], scratch[2]
    for group in range(len(counts)):
        for episode in range(first, first + counts[group]):
            later[:] = tail[:] = 0.0
            for time in range(lengths[episode] - 1, -1, -1):
                tile, lane = divmod(columns[time, episode], WIDTH)
                for k in range(features):
                    now[k] = projection[-1, k]
                for index in range(seen.shape[1]):
                    number, direction = seen[tile, index, lane], projection[index]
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
