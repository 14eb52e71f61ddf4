"""Sharing out many agents' episodes of a Gymnasium environment. Who plays an episode never changes its result."""

import atexit
import logging
import math
import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import closing
from itertools import islice
from typing import Any

import cloudpickle
import gymnasium

from medianrl.core.arrays import Ints
from medianrl.core.errors import InputError, cause
from medianrl.core.pool import CallFailed, Process, in_order
from medianrl.envs.catalogue import IN_WORKER
from medianrl.envs.gym import GymTask, close_env, portable
from medianrl.envs.task import DEFAULT_HORIZON
from medianrl.sampling.gym_rollout import WAVE, Player, Wave, failed, replay
from medianrl.sampling.gym_sharing import refuse_shared_simulator
from medianrl.sampling.sampler import GROUP_LIMIT, Blocks, Job, Played

_player: Player
"""In the worker."""
# A job that is over by then is not worth starting processes for.
_HIRING_DELAY = 0.3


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


def packed(task: GymTask) -> bytes:
    """With the registry, since a factory may name environments that only this process has registered."""
    return bytes(cloudpickle.dumps((task, list(map(portable, gymnasium.registry.values())))))


class RemotePlayer:
    def __init__(self, packed_task: bytes) -> None:
        self._packed_task, self._process, self._started = packed_task, Process({IN_WORKER: "1"}), False

    def start(self) -> None:
        """Raises if the task does not work in another process."""
        self._process.call(_start, self._packed_task)
        self._started = True

    def play(self, job: Job, agent: int, first: int, count: int) -> list[Wave]:
        try:
            if not self._started:
                self.start()
            return self._process.call(_play, job, agent, first, count)
        except (CallFailed, ChildProcessError) as error:
            self._started &= isinstance(error, CallFailed)
            return [failed(count, str(error))]

    def interrupt(self) -> None:
        """From any thread: make the process stop."""
        self._process.interrupt()

    def close(self) -> None:
        self._process.close()


def _start(packed_task: bytes) -> None:
    global _player
    task, registered = cloudpickle.loads(packed_task)
    gymnasium.registry.update({spec.id: spec for spec in registered})
    close_env(task.make(**task.settings[0]))
    _player = Player(task, threading.Event())
    atexit.register(_player.close)


def _play(job: Job, agent: int, first: int, count: int) -> list[Wave]:
    return _player.play(job, agent, first, count)


class _Share(Future[list[Wave]]):
    def __init__(self, bridge: Callable[["_Share"], None]) -> None:
        super().__init__()
        self._bridge = bridge

    def result(self, timeout: float | None = None) -> list[Wave]:
        self._bridge(self)
        return super().result(timeout)


class Crew:
    def __init__(self, local: Player, stopping: threading.Event) -> None:
        self._local, self._work, self._stopping = local, queue.SimpleQueue[Any](), stopping
        self._members: dict[threading.Thread, RemotePlayer] = {}
        self._complained, self._relieved = threading.Lock(), threading.Event()

    def __len__(self) -> int:
        return len(self._members)

    def add(self, player: RemotePlayer) -> None:
        thread = threading.Thread(target=self._serve, args=(player,), name="medianrl-player", daemon=True)
        thread.start()
        self._members[thread] = player

    def submit(self, *question: Any) -> Future[list[Wave]]:
        future = _Share(self._bridge)
        self._work.put((future, question))
        return future

    def _bridge(self, awaited: _Share) -> None:
        if self._relieved.is_set():  # playing here would hold the GIL, and keep the processes waiting for work
            self._local.close()
        while not (awaited.done() or self._relieved.is_set()):
            try:
                future, question = self._work.get_nowait()
            except queue.Empty:
                return
            future.set_result(self._local.play(*question))

    def _serve(self, player: RemotePlayer) -> None:
        with closing(player):
            try:
                if not self._stopping.wait(_HIRING_DELAY):
                    player.start()
                    self._relieved.set()
            except Exception as error:
                if not self._stopping.is_set() and self._complained.acquire(blocking=False):
                    one_core_only(error)
                return
            while (work := self._work.get()) and not self._stopping.is_set():
                future, question = work
                try:
                    future.set_result(player.play(*question))
                except BaseException as error:
                    future.set_exception(error)

    def close(self) -> None:
        self._stopping.set()
        for player in self._members.values():
            self._work.put(None)
            player.interrupt()
        self._local.close()
        for thread in self._members:
            thread.join()


def one_core_only(error: Exception) -> None:
    logging.getLogger("medianrl").warning("the environment runs in this process only: %s", cause(error))
