"""Many agents' episodes of a Gymnasium environment, played in parallel. Who plays one never changes its result."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager
from functools import partial
from itertools import islice
from typing import NamedTuple

import cloudpickle
import gymnasium
from gymnasium.envs.registration import EnvSpec

from medianrl.core.arrays import Ints
from medianrl.core.errors import InputError, cause
from medianrl.core.pool import ITEMS_PER_WORKER, LocalWorker, Pool
from medianrl.core.worker import ProcessWorker, WorkerError
from medianrl.envs.catalogue import IN_WORKER
from medianrl.envs.gym import GymTask, close_env, portable
from medianrl.envs.task import DEFAULT_HORIZON
from medianrl.models.model import Batch
from medianrl.sampling.gym_rollout import WAVE, Player, Wave, failed, joined
from medianrl.sampling.gym_sharing import refuse_shared_simulator
from medianrl.sampling.sampler import Blocks, Job, Result


class _Share(NamedTuple):
    """Consecutive episodes of one agent, which one player plays."""

    job: Job
    agent: int
    first: int
    episodes: int


class GymSampler:
    def __init__(self, task: GymTask, workers: int) -> None:
        self._task, self._workers, self._stopping = task, workers, threading.Event()
        self._pool = _player_pool(task, workers, Player(task, self._stopping))
        self._instances = [(instance, Player(task, self._stopping, instance.env)) for instance in task.instances]
        self._may_share = not task.instances
        # A stored run and a fleet's server state the default like any other horizon.
        self._tell_of_cut = task.horizon == DEFAULT_HORIZON

    def collect(self, job: Job, consume: Callable[[Batch], Result]) -> Iterator[Result]:
        side_by_side = len(job.episodes) > 1 or self._task.is_vector or min(self._workers, len(job.agents)) > 1
        if self._may_share and side_by_side:  # before any worker process could disturb it
            refuse_shared_simulator(self._task)
            self._may_share = False
        blocks = Blocks(job.agents, job.episodes)
        shares = (_Share(job, *share) for groups in blocks for share in self._shares(groups))
        results = self._on_instances(shares) if self._instances else self._pool.map(shares, _failed_share)
        for groups in blocks:
            waves = [wave for result in islice(results, len(self._shares(groups))) for wave in result]
            self._check_rewards(waves)
            self._report_cut(waves)
            yield consume(joined(job, groups, waves))

    def _on_instances(self, shares: Iterable[_Share]) -> Iterator[list[Wave]]:
        """The shares' results, in order. Each is bound to the thread of its agent's instance, so no pool can help."""
        running: deque[Future[list[Wave]]] = deque()
        for share in shares:
            instance, player = self._instances[share.agent % len(self._instances)]
            running.append(instance.submit(player.play, *share))
            if len(running) > ITEMS_PER_WORKER * max(self._workers, len(self._instances)):
                yield running.popleft().result()
        while running:
            yield running.popleft().result()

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
        self._stopping.set()
        self._pool.close()


def _player_pool(task: GymTask, workers: int, player: Player) -> Pool:
    """Worker processes, if the task can be sent to them. Until one is up, `player` plays in the calling thread."""
    service = b""
    try:
        if workers > 1 and not task.instances:
            # With the registry, since a factory may name environments that only this process has registered.
            service = cloudpickle.dumps(partial(_open_player, task, list(map(portable, gymnasium.registry.values()))))
    except Exception as error:  # whatever pickling the user's objects raises
        _warn_of_one_core(error)
    local = LocalWorker(lambda share: player.play(*share), player.close, _warn_of_one_core)
    return Pool(partial(ProcessWorker, service, {IN_WORKER: "1"}), workers if service else 0, local=local)


@contextmanager
def _open_player(task: GymTask, registered: list[EnvSpec]) -> Iterator[Callable[[_Share], list[Wave]]]:
    """A worker's service. It fails to open if the environment cannot be made there."""
    gymnasium.registry.update({spec.id: spec for spec in registered})
    close_env(task.make(**task.settings[0]))
    with closing(Player(task, threading.Event())) as player:
        yield lambda share: player.play(*share)


def _failed_share(share: _Share, error: WorkerError) -> list[Wave]:
    return [failed(share.episodes, str(error))]


def _warn_of_one_core(error: Exception) -> None:
    reason = error if isinstance(error, WorkerError) else cause(error)
    logging.getLogger("medianrl").warning("the environment runs in this process only: %s", reason)
