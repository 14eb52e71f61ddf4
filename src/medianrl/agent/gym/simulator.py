"""Sharing out many agents' episodes of a Gymnasium environment. Who plays an episode never changes its result."""

import logging
import math
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from itertools import islice

from medianrl.agent.blocks import Blocks
from medianrl.agent.gym.crew import Crew, one_core_only
from medianrl.agent.gym.player import WAVE, Player, Wave
from medianrl.agent.gym.replay import replay
from medianrl.agent.gym.sharing import refuse_shared_simulator
from medianrl.agent.gym.worker import RemotePlayer, packed
from medianrl.agent.jobs import GROUP_LIMIT, Job, Played
from medianrl.arrays import Ints
from medianrl.envs.gym import GymTask
from medianrl.envs.task import DEFAULT_HORIZON
from medianrl.errors import InputError
from medianrl.futures import in_order


class GymSimulator:
    def __init__(self, task: GymTask, workers: int) -> None:
        self._task, self._workers, self._stopping = task, workers, threading.Event()
        self._crew, self._packed_task = Crew(Player(task, self._stopping), self._stopping), b""
        self._singles = [(instance, Player(task, self._stopping, instance.env)) for instance in task.instances]
        self._may_share = not task.instances
        # A stored run and a fleet's terms state the default like any other horizon.
        self._tell_of_cut = task.horizon == DEFAULT_HORIZON
        try:
            if workers > 1 and not task.instances:
                self._packed_task = packed(task)
        except Exception as error:  # whatever pickling the user's objects raises
            one_core_only(error)

    def _hire(self, job: Job) -> None:
        """No more processes than the job has shares."""
        shares = len(job.agents) * math.ceil(len(job.episodes) / (GROUP_LIMIT if self._task.is_vector else WAVE))
        while self._packed_task and shares > 1 and len(self._crew) < min(self._workers, shares):
            self._crew.add(RemotePlayer(self._packed_task))

    def play(self, job: Job) -> Iterator[Played]:
        side_by_side = len(job.episodes) > 1 or self._task.is_vector or min(self._workers, len(job.agents)) > 1
        if self._may_share and side_by_side:  # before any worker process could disturb it
            refuse_shared_simulator(self._task)
            self._may_share = False
        self._hire(job)
        blocks = Blocks(job.agents, job.episodes)
        submitted = (self._submit(job, *share) for groups in blocks for share in self._shares(groups))
        results = in_order(submitted, 8 * max(self._workers, len(self._singles)))
        for groups in blocks:
            waves = [wave for result in islice(results, len(self._shares(groups))) for wave in result]
            self._check_rewards(waves)
            self._report_cut(waves)
            yield replay(job, groups, waves)

    def _submit(self, job: Job, agent: int, first: int, count: int) -> Future[list[Wave]]:
        if not self._singles:
            return self._crew.submit(job, agent, first, count)
        instance, player = self._singles[agent % len(self._singles)]
        return instance.submit(player.play, job, agent, first, count)

    def _shares(self, groups: Ints) -> list[tuple[int, int, int]]:
        """A group as (agent, first episode, count) for one player each. A vector's episodes depend on each other."""
        ((agent, first, count),) = groups.tolist()
        size = count if self._task.is_vector or self._task.instances else WAVE
        return [(agent, first + done, min(size, count - done)) for done in range(0, count, size)]

    def _check_rewards(self, waves: list[Wave]) -> None:
        for wave in waves if self._task.rewards else ():
            largest = abs(wave.rewards).max(initial=0)
            if not wave.failure and self._task.rewards and largest > self._task.rewards[1]:
                raise InputError(
                    f"reward_bound: is {self._task.rewards[1]:g}, but a reward of size {largest:g} was seen"
                )

    def _report_cut(self, waves: list[Wave]) -> None:
        if self._tell_of_cut and any(wave.cut and not wave.failure for wave in waves):
            self._tell_of_cut = False
            logging.getLogger("medianrl").warning(
                f"horizon: an episode was cut at the default of {DEFAULT_HORIZON:,} steps; give a larger horizon to"
                " let it end, or a smaller one if the environment never does"
            )

    def close(self) -> None:
        self._crew.close()
