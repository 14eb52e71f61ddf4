"""From a group's waves to its gradient.

The policy runs once more on the recorded observations with the same noise, so it takes the same actions and writes
the tape that a compiled rollout would have. That costs far less than a step of any Python environment.
"""

import numpy as np

from medianrl.agent.gradient import Differentiator
from medianrl.agent.gym.player import Wave
from medianrl.agent.jobs import Job, Played
from medianrl.agent.tape import find_places
from medianrl.arrays import Ints
from medianrl.engine.noise import advanced, episode_keys
from medianrl.policies.actor import Actor


def replay(job: Job, groups: Ints, waves: list[Wave]) -> Played:
    lengths = np.concatenate([wave.lengths for wave in waves])
    if failure := next((wave.failure for wave in waves if wave.failure), None):
        return Played(groups, np.zeros(len(lengths)), lengths, np.empty((1, 0)), failure)
    # Added step by step, so that the bits do not depend on the waves' widths.
    returns = np.concatenate([wave.rewards.cumsum(axis=0)[-1] for wave in waves])
    if not job.estimator:
        return Played(groups, returns, lengths, np.empty((1, 0)))

    live, columns, width = find_places(lengths)
    rows = np.zeros((width, waves[0].observations.shape[2]))
    rewards, first = np.zeros(live.shape), 0
    for wave in waves:
        own = np.s_[: len(wave.rewards), first : first + len(wave.lengths)]
        rows[columns[own][live[own]]], rewards[own] = wave.observations[live[own]], wave.rewards
        first += len(wave.lengths)
    keys, (times, episodes) = np.zeros((2, len(rows)), np.uint32), live.nonzero()
    keys[:, columns[live]] = advanced(episode_keys(job.stream, *groups[0])[:, episodes], 2 * times)

    actor = Actor(job.network, keys, job.mode)
    actor.act(rows)
    sums = Differentiator(job.network.rows, *live.shape).sums(job, groups, actor.tape, rewards, lengths)
    if job.measured:  # the tape's float32 would blur a reading that is far from zero
        offsets, moments = rows[columns[live]] - rows[0], sums[0, len(job.network.weights) :][: 2 * job.measured]
        moments[0::2], moments[1::2] = rows[0] + offsets.mean(axis=0), len(offsets) * offsets.var(axis=0)
    return Played(groups, returns, lengths, sums)
