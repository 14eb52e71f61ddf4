"""Playing episodes of a compiled environment from Python, to look at every step. It draws what a rollout draws."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from medianrl.agent.jobs import Job
from medianrl.arrays import Floats, Ints
from medianrl.engine.noise import episode_keys
from medianrl.envs.stepping import Stepper
from medianrl.policies.actor import open_actor


class Step(NamedTuple):
    """Arrays have a column for each episode that still goes on."""

    time: int
    episodes: Ints
    """Counted from the job's first."""
    keys: Any
    state: Floats
    observation: Floats
    action: Floats
    result: Floats
    """The next state's rows, then the reward, then whether the episode ended."""


def play_stepwise(stepper: Stepper, job: Job, horizon: int) -> Iterator[Step]:
    """The episodes of the job's first agent."""
    keys = episode_keys(job.stream, int(job.agents[0]), job.episodes.start, len(job.episodes))
    state, episodes = stepper.reset(keys), np.arange(len(job.episodes))
    for time in range(horizon):
        actor, observation = open_actor(job.network, keys, job.mode), stepper.observe(state)
        actor.act(np.ascontiguousarray(observation.T), 2 * time)
        action = actor.actions.T.astype(np.float64)
        result = stepper.step(state, action, keys, time)
        yield Step(time, episodes, keys, state, observation, action, result)
        going = result[-1] == 0
        if not going.any():
            return
        state, keys, episodes = result[:-2, going], np.ascontiguousarray(keys[:, going]), episodes[going]
