"""Plays one block and unpacks its tape into episodes."""

from typing import NamedTuple

import numpy as np

from medianrl.core.spaces import Box
from medianrl.engine.lanes import WIDTH
from medianrl.envs.compiled import CompiledTask
from medianrl.learners.estimators import NAMES, Estimator, weigh_steps
from medianrl.models.mlp import MLP
from medianrl.models.model import Policy
from medianrl.models.tape import find_places
from medianrl.sampling.compiled import CompiledSampler
from medianrl.sampling.sampler import Job


class Episode(NamedTuple):
    observations: np.ndarray
    rewards: np.ndarray


def estimator(name="gpomdp", gamma=0.9, baseline=False, step_bonus=0.0):
    return Estimator(NAMES.index(name), gamma, baseline, step_bonus)


def model_for(env, hidden=()):
    return MLP(env.observations, hidden, env.actions, action_units=([0], [1]) if isinstance(env.actions, Box) else None)


def play(env, model, params, counts, weighing=None, greedy=False, scaling=None):
    """Agent k plays counts[k] episodes, all in one block. Returns the episodes, and each agent's summed gradient."""
    groups = np.array([(agent, 0, count) for agent, count in enumerate(counts)])
    job = Job(Policy(model, params, scaling), 7, groups[:, 0], None, int(greedy), recording=True)
    task = CompiledTask(env.observations, env.actions, env.horizon, env.rewards, (env.constants,), env)
    batch = CompiledSampler(task, 1).play(job, groups, sum(counts))
    tile, lane = np.divmod(find_places(batch.lengths).columns, WIDTH)
    seen = batch.tape._rows(0, env.observations.size)[tile, :, lane].astype(float)
    episodes = [Episode(seen[:end, k], batch.rewards[:end, k].astype(float)) for k, end in enumerate(batch.lengths)]
    np.testing.assert_allclose([episode.rewards.sum() for episode in episodes], batch.returns)
    return episodes, batch.tape.gradients(weigh_steps(weighing or estimator(), groups, batch.rewards, batch.lengths))


def outputs(model, params, observations):
    """The network in plain NumPy."""
    tensors, x = model.tensors(params), observations
    for layer in range(len(model.hidden) + 1):
        x = (np.tanh(x) if layer else x) @ tensors[f"layer{layer}.weight"] + tensors[f"layer{layer}.bias"]
    return x
