"""Where an agent's experience comes from: an environment that it plays on demand, or a plant that is always on."""

import hashlib
import json
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from medianrl.core import machine
from medianrl.core.arrays import State
from medianrl.core.errors import InputError
from medianrl.envs.catalogue import open_task
from medianrl.envs.compiled import CompiledTask
from medianrl.envs.task import Task
from medianrl.models.model import Model, Policy
from medianrl.options.schema import Options
from medianrl.sampling.evaluation import open_sampler
from medianrl.sampling.recorded import Recording, Release, Step
from medianrl.sampling.sampler import Job, Played, Sampler, SegmentJob
from medianrl.storage.agent_folder import STEPS, AgentFolder
from medianrl.transport.grpc.wire import Settings

# Until a server says how long a segment is.
_FIRST_CAPACITY = 256
# Steps arrive within moments of being taken, so few releases need be known.
_RELEASES = 8
_SECONDS_BETWEEN_SAVES = 10.0


class Site(ABC):
    always_on = False
    workers = 1
    task: Task

    @abstractmethod
    def open(self, settings: Settings, model: Model, log_info: tuple[str, ...]) -> tuple[Task, Sampler]:
        """For a run with these settings."""

    def publish(self, policy: Policy, version: int) -> None:  # noqa: B027
        """The server has a new policy."""

    def follow(self, rollbacks: int) -> None:  # noqa: B027
        """The server has gone back to an earlier policy so many times."""

    def ready(self, steps: int) -> float:
        """The share of so many steps that it could report on now."""
        return 1.0

    def close(self) -> None:
        self.task.close()


class Environment(Site):
    def __init__(self, own: Options, workers: int | None) -> None:
        self._own, self.workers = own.model_copy(update={"workers": workers}), workers or machine.cores()
        self.task = open_task(self._own)

    def open(self, settings: Settings, model: Model, log_info: tuple[str, ...]) -> tuple[Task, Sampler]:
        if settings.horizon != self.task.horizon:
            self.task.close()
            self.task = open_task(self._own.model_copy(update={"horizon": settings.horizon}))
        task = self.task
        if (bound := settings.reward_bound) and not isinstance(task, CompiledTask):
            task = replace(task, rewards=(-bound, bound))  # the sampler checks each reward against it
        elif bound and not (task.rewards and max(map(abs, task.rewards)) <= bound):
            raise InputError(
                f"env: the run certifies its steps for rewards of at most {bound:g} in size; these may be more"
            )
        return task, open_sampler(task, self.workers)


class Plant(Site):
    """The learner's end of a control loop in another process. It is its own sampler.

    The agent's thread calls the methods of a site, and another thread calls `exchange`.
    """

    always_on = True

    def __init__(self, task: Task, folder: AgentFolder, release: Release | None) -> None:
        self.task, self._folder, self._changed = task, folder, threading.Condition()
        self._recording, self._rollbacks, self._key = Recording(_FIRST_CAPACITY), -1, ""
        self._releases, self._serial, self._log_info = dict[int, Release](), 0, tuple[str, ...]()
        self._news: list[Any] = []
        self._exchanges, self._is_wanted, self._saved_at = 0, False, time.monotonic()
        if release:
            self._use(release.policy.model)
            self._releases[release.serial], self._serial = release, release.serial

    def _use(self, model: Model) -> None:
        """Steps are of use only to the model that took them."""
        if (key := hashlib.sha256(json.dumps(model.describe()).encode()).hexdigest()) != self._key:
            self._key, self._recording.steps, self._releases = key, self._folder.state(STEPS, key), {}
            self._rollbacks = int(self._recording.steps.pop("rollbacks", -1))

    def open(self, settings: Settings, model: Model, log_info: tuple[str, ...]) -> tuple[Task, Sampler]:
        with self._changed:
            self._use(model)
            self.task, self._log_info = replace(self.task, horizon=settings.horizon), log_info
        return self.task, self

    def publish(self, policy: Policy, version: int) -> None:
        with self._changed:
            self._serial += 1
            self._releases[self._serial] = release = Release(self._serial, policy, version, self._log_info)
            self._releases.pop(self._serial - _RELEASES, None)
            self.tell(release)

    def follow(self, rollbacks: int) -> None:
        """A bad policy's returns must not be held against the one that replaces it."""
        with self._changed:
            if self._rollbacks not in (-1, rollbacks):
                self._recording.steps, self._releases = {}, {}
                self._folder.put(STEPS, None)
            self._rollbacks = rollbacks

    def ready(self, steps: int) -> float:
        with self._changed:
            self._recording.capacity, self._is_wanted, seen = steps, True, self._exchanges
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._exchanges > seen, 1.0)
            return min(len(self._recording) / steps, 1.0)

    def tell(self, news: Any) -> None:
        """Send something to the control loop's process."""
        with self._changed:
            self._news.append(news)
            self._changed.notify_all()

    def exchange(self, steps: list[Step], seconds: float) -> list[Any]:
        """Take the latest steps. Then wait up to so long for news, or until steps are wanted again."""
        with self._changed:
            self._recording.add(steps, self._releases)
            if steps and time.monotonic() > self._saved_at + _SECONDS_BETWEEN_SAVES:
                self._store()
            self._exchanges += 1
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._news or self._is_wanted, seconds)
            news, self._news, self._is_wanted = self._news, [], False
        self._folder.save()
        return news

    def _store(self) -> None:
        """On a slow plant, a segment is days of experience."""
        self._saved_at = time.monotonic()
        if len(self._recording):
            self._folder.put_state(STEPS, self._key, self._recording.steps | {"rollbacks": np.array(self._rollbacks)})

    def play_segments(self, job: SegmentJob, under_way: State) -> Played:
        """A drill that tampers with its experience gets the same steps again."""
        with self._changed:
            if job.line is None:
                self._played = self._recording.take(job.steps, len(job.log_info), self.task.horizon, under_way)
                self._saved_at = time.monotonic()
                self._folder.put(STEPS, None)
            return self._played

    def collect(self, job: Job, consume: Callable[..., Any]) -> Iterator[Any]:
        raise NotImplementedError("a plant plays no episodes on demand")

    def close(self) -> None:
        with self._changed:
            self._store()
