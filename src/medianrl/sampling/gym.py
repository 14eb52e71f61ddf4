"""Many agents' episodes of a Gymnasium environment, played in parallel. Who plays one never changes its result."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import cloudpickle
import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec

from medianrl.core.arrays import Floats, Ints, State, rows_of
from medianrl.core.errors import InputError, cause
from medianrl.core.pool import ITEMS_PER_WORKER, LocalWorker, Pool
from medianrl.core.worker import ProcessWorker, WorkerError
from medianrl.envs.catalogue import IN_WORKER
from medianrl.envs.gym import GymTask, close_env, portable
from medianrl.envs.task import DEFAULT_HORIZON
from medianrl.models.model import Batch
from medianrl.sampling.gym_rollout import WAVE, Player, Wave, failed, joined
from medianrl.sampling.gym_segments import SegmentPlayer, no_episodes
from medianrl.sampling.gym_sharing import refuse_shared_simulator
from medianrl.sampling.sampler import Blocks, Job, Played, SegmentJob, Segments, joined_segments


class _Share(NamedTuple):
    """Consecutive episodes of one agent, which one player plays."""

    job: Job
    agent: int
    first: int
    episodes: int


class _Players:
    """One thread's environments, for whole episodes and for segments."""

    def __init__(self, task: GymTask, stopping: threading.Event, instance: Any = None, threads: int = 1) -> None:
        self._episodes = Player(task, stopping, instance)
        self._segments = SegmentPlayer(task, stopping, instance, threads)

    def play(self, work: _Share | tuple[SegmentJob, State]) -> Any:
        return self._episodes.play(*work) if isinstance(work, _Share) else self._segments.play(*work)

    def close(self) -> None:
        with closing(self._segments):
            self._episodes.close()


class GymSampler:
    def __init__(self, task: GymTask, workers: int) -> None:
        self.task, self.workers, self._stopping = task, workers, threading.Event()
        self._local = _Players(task, self._stopping, threads=workers)
        self._pool = _player_pool(task, workers, self._local)
        self._instances = [(instance, _Players(task, self._stopping, instance.env)) for instance in task.instances]
        self._may_share = not (task.instances or task.make_pool)
        # A stored run and a fleet's server state the default like any other horizon.
        self._tell_of_cut = task.horizon == DEFAULT_HORIZON

    def collect[Result](self, job: Job, consume: Callable[[Batch], Result]) -> Iterator[Result]:
        self._check_sharing(len(job.episodes) > 1 or self.task.is_vector or min(self.workers, len(job.agents)) > 1)
        blocks = Blocks(job.agents, job.episodes)
        shares = (_Share(job, *share) for groups in blocks for share in self._shares(groups))
        results = self._on_instances(shares) if self._instances else self._pool.map(shares, _failed_share)
        for groups in blocks:
            waves = [wave for result in islice(results, len(self._shares(groups))) for wave in result]
            sound = [wave for wave in waves if not wave.failure]
            self._check_rewards([wave.rewards for wave in sound])
            self._report_cut(any(wave.cut for wave in sound))
            yield consume(joined(job, groups, waves))

    def play_segments(self, job: SegmentJob, under_way: State) -> Played:
        """Each worker gets the same agents every time, so that their instances are still in their episodes."""
        task, count = self.task, len(job.agents)
        self._check_sharing(count > 1 or job.line is not None)
        under_way = under_way or no_episodes(task, job.policy.model, count)
        work = _divided(job, under_way, count if self._instances else min(max(self._pool.size, 1), count))
        if self._instances:
            owners = (self._instances[agent % len(self._instances)] for agent in job.agents)
            running = [instance.submit(player.play, own) for (instance, player), own in zip(owners, work, strict=True)]
            played = joined_segments([future.result() for future in running])
        elif task.make_pool:  # its members cannot move to a worker, and it has threads of its own
            played = self._local.play((job, under_way))
        else:
            played = joined_segments(list(self._pool.map(work, self._lost_segments, pinned=True)))
        self._check_rewards([played.segments.rewards[[agent not in played.failures for agent in job.agents]]])
        ages = under_way["age"] + played.segments.ended.argmax(axis=1) + 1
        self._report_cut(bool((played.segments.ended.any(axis=1) & (ages == task.horizon)).any()))
        return played

    def _lost_segments(self, work: tuple[SegmentJob, State], error: WorkerError) -> Played:
        """A worker has died. Only the agent whose environment kills it is to fail, so each tries again alone."""
        job, count = work[0], len(work[0].agents)
        if count > 1:
            return joined_segments(list(self._pool.map(_divided(*work, count), self._lost_segments)))
        task, model, failures = self.task, job.policy.model, {int(job.agents[0]): str(error)}
        segments, info = Segments.empty(task, model, 1, job.steps, model.mask_size), (1, job.steps, len(job.log_info))
        return Played(segments, no_episodes(task, model, 1), failures, np.full(info, np.nan))

    def _check_sharing(self, side_by_side: bool) -> None:
        if self._may_share and side_by_side:  # before any worker process could disturb it
            refuse_shared_simulator(self.task)
            self._may_share = False

    def _on_instances(self, shares: Iterable[_Share]) -> Iterator[list[Wave]]:
        """The shares' results, in order. Each is bound to the thread of its agent's instance, so no pool can help."""
        running: deque[Future[list[Wave]]] = deque()
        for share in shares:
            instance, player = self._instances[share.agent % len(self._instances)]
            running.append(instance.submit(player.play, share))
            if len(running) > ITEMS_PER_WORKER * max(self.workers, len(self._instances)):
                yield running.popleft().result()
        while running:
            yield running.popleft().result()

    def _shares(self, groups: Ints) -> list[tuple[int, int, int]]:
        """A group as (agent, first episode, count) for one player each. A vector's episodes depend on each other."""
        ((agent, first, count),) = groups.tolist()
        size = count if self.task.is_vector or self.task.instances else WAVE
        return [(agent, first + done, min(size, count - done)) for done in range(0, count, size)]

    def _check_rewards(self, arrays: list[Floats]) -> None:
        for rewards in arrays:
            if self.task.rewards and (largest := abs(rewards).max(initial=0)) > self.task.rewards[1]:
                raise InputError(
                    f"reward_bound: is {self.task.rewards[1]:g}, but a reward of size {largest:g} was seen"
                )

    def _report_cut(self, was_cut: bool) -> None:
        if self._tell_of_cut and was_cut:
            self._tell_of_cut = False
            logging.getLogger("medianrl").warning(
                f"horizon: an episode was cut at the default of {DEFAULT_HORIZON:,} steps; give a larger horizon to"
                " let it end, or a smaller one if the environment never does"
            )

    def close(self) -> None:
        self._stopping.set()
        self._pool.close()


def _divided(job: SegmentJob, under_way: State, count: int) -> list[tuple[SegmentJob, State]]:
    parts = np.array_split(np.arange(len(job.agents)), count)
    return [(job._replace(agents=job.agents[part]), rows_of(under_way, part)) for part in parts]


def _player_pool(task: GymTask, workers: int, player: _Players) -> Pool:
    """Worker processes, if the task can be sent to them. Until one is up, `player` plays in the calling thread."""
    service = b""
    try:
        if workers > 1 and not task.instances:
            # With the registry, since a factory may name environments that only this process has registered.
            service = cloudpickle.dumps(partial(_open_player, task, list(map(portable, gymnasium.registry.values()))))
    except Exception as error:  # whatever pickling the user's objects raises
        _warn_of_one_core(error)
    local = LocalWorker(player.play, player.close, _warn_of_one_core)
    return Pool(partial(ProcessWorker, service, {IN_WORKER: "1"}), workers if service else 0, local=local)


@contextmanager
def _open_player(task: GymTask, registered: list[EnvSpec]) -> Iterator[Callable[[Any], Any]]:
    """A worker's service. It fails to open if the environment cannot be made there."""
    gymnasium.registry.update({spec.id: spec for spec in registered})
    close_env(task.make(**task.settings[0]))
    with closing(_Players(task, threading.Event())) as player:
        yield player.play


def _failed_share(share: _Share, error: WorkerError) -> list[Wave]:
    return [failed(share.episodes, str(error))]


def _warn_of_one_core(error: Exception) -> None:
    reason = error if isinstance(error, WorkerError) else cause(error)
    logging.getLogger("medianrl").warning("the environment runs in this process only: %s", reason)
