"""Plays one block and unpacks its tape into episodes."""

from typing import NamedTuple

import numpy as np

from medianrl.core.spaces import Box
from medianrl.engine.lanes import WIDTH
from medianrl.learners.estimators import NAMES, Estimator
from medianrl.models.mlp import Architecture, Packing
from medianrl.sampling.compiled import Sampler, lane_rows, rollout_kernel
from medianrl.sampling.sampler import Job


class Episode(NamedTuple):
    observations: np.ndarray
    rewards: np.ndarray


def estimator(name="gpomdp", gamma=0.9, baseline=False, step_bonus=0.0):
    return Estimator(NAMES.index(name), gamma, baseline, step_bonus)


def architecture_for(env, hidden=()):
    return Architecture(
        env.observations, hidden, env.actions, action_units=([0], [1]) if isinstance(env.actions, Box) else None
    )


def play(env, architecture, params, counts, weighing=None, greedy=False, scaling=None):
    """Agent k plays counts[k] episodes. Returns all episodes, and each agent's summed gradient."""
    packing = Packing(architecture)
    sampler = Sampler(rollout_kernel(env), lane_rows(env), packing.rows, env.horizon, sum(counts))
    groups = np.array([(agent, 0, count) for agent, count in enumerate(counts)])
    network = packing.network(params, architecture.no_scaling() if scaling is None else scaling)
    job = Job(network, 7, None, None, int(greedy), weighing or estimator())
    played = sampler.play(job, groups, env.constants, env.horizon)

    observations, start = [[] for _ in played.lengths], 0
    for time in range(played.lengths.max()):
        live = np.flatnonzero(played.lengths > time)
        size = -(-len(live) // WIDTH) * WIDTH * packing.rows
        tiles = sampler._tape[start : start + size].reshape(-1, packing.rows, WIDTH)
        for episode, column in zip(live, tiles.transpose(0, 2, 1).reshape(-1, packing.rows), strict=False):
            observations[episode].append(column[: env.observations.size])
        start += size
    episodes = [
        Episode(np.array(seen, float), sampler._rewards[: len(seen), index].astype(float))
        for index, seen in enumerate(observations)
    ]
    np.testing.assert_allclose([episode.rewards.sum() for episode in episodes], played.returns)
    return episodes, played.sums[:, packing.positions]


def outputs(architecture, params, observations):
    """The network in plain NumPy."""
    tensors, x = architecture.tensors(params), observations
    for layer in range(len(architecture.hidden) + 1):
        x = (np.tanh(x) if layer else x) @ tensors[f"layer{layer}.weight"] + tensors[f"layer{layer}.bias"]
    return x
