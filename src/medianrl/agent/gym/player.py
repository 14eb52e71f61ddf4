"""Playing episodes of a Gymnasium environment with the compiled policy."""

import threading
import traceback
from concurrent.futures import CancelledError
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import VectorEnv

from medianrl.agent.gym.batches import Instances, Vector
from medianrl.agent.jobs import Job
from medianrl.arrays import Floats, Ints
from medianrl.engine.noise import episode_keys
from medianrl.envs.gym import GymTask
from medianrl.envs.gym_instances import exits_as_errors
from medianrl.plugins import cause
from medianrl.policies.actor import open_actor

WAVE = 16
_MOST_INSTANCES = 128


class Wave(NamedTuple):
    """Episodes that were played side by side."""

    lengths: Ints
    rewards: Floats
    """[step, episode], zero after an episode's end."""
    observations: Floats
    """[step, episode, number]; no steps unless the job has an estimator."""
    failure: str | None = None
    cut: bool = False
    """Whether the horizon ended an episode that would have gone on."""


def failed(count: int, failure: str) -> Wave:
    return Wave(np.zeros(count, np.int64), np.zeros((0, count)), np.zeros((0, count, 0)), failure)


def _located(error: Exception) -> str:
    """No traceback is shown, so say where it was raised, unless that was in this package."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    ours = Path(frame.filename).is_relative_to(Path(__file__).parents[2])
    return cause(error) + ("" if ours else f" ({Path(frame.filename).name}, line {frame.lineno})")


class Player:
    """Owns environments, and serves one thread. Given an `instance`, it uses that alone, and leaves it open."""

    def __init__(self, task: GymTask, stopping: threading.Event, instance: Any = None) -> None:
        self._task, self._stopping, self._instance = task, stopping, instance
        self._batches: dict[tuple[int, int], Instances | Vector] = {}

    def play(self, job: Job, agent: int, first: int, count: int) -> list[Wave]:
        """The waves up to the first that fails."""
        keys, waves, done = episode_keys(job.stream, agent, first, count), [], 0
        name = agent % len(self._task.settings), count if self._task.make_vector else 0
        while done < count and not self._stopping.is_set():
            try:
                batch = self._batches[name] = self._batches.get(name) or self._new_batch(*name)
            except Exception as error:
                return [failed(count, _located(error))]
            waves.append(self._play_wave(job, batch, keys[:, done : done + batch.width]))
            done += batch.width
            if waves[-1].failure:
                if self._instance is None:  # it may be broken for good
                    self._batches.pop(name).close()
                break
        return waves

    def _new_batch(self, agent: int, count: int) -> Instances | Vector:
        task = self._task
        if task.make_vector:
            return Vector(task, task.make_vector(num_envs=count, **task.settings[agent]))
        make = partial(task.make, **task.settings[agent])
        env = make() if self._instance is None else self._instance
        width = min(WAVE, max(_MOST_INSTANCES // len(task.settings), 1)) if self._instance is None else 1
        return Vector(task, env) if isinstance(env, VectorEnv) else Instances(task, env, make, width)

    def _play_wave(self, job: Job, batch: Instances | Vector, keys: Any) -> Wave:
        task, count = self._task, keys.shape[1]
        actor, rows = open_actor(job.network, keys, job.mode), np.zeros((count, task.observations.size))
        live, lengths, seen, failure = list(range(count)), np.zeros(count, np.int64), [], None
        earned: list[Floats] = []
        try:
            with exits_as_errors():
                batch.reset((keys[1] >> 1).tolist(), rows)
                # No action is taken on an observation that is not finite.
                while live and len(earned) < task.horizon and actor.act(rows, 2 * len(earned)):
                    if self._stopping.is_set():
                        raise CancelledError
                    if job.estimator:
                        seen.append(rows.copy())
                    rewards = np.zeros((count, 1))
                    going = batch.step(task.actions.to_env(actor.actions), live, rows, rewards)
                    earned.append(rewards)
                    if len(going) < len(live):
                        lengths[live], live = len(earned), going
        except Exception as error:
            failure = _located(error)
        lengths[live] = len(earned)
        wave = Wave(lengths, np.reshape(earned, (-1, count)), np.reshape(seen, (-1, *rows.shape)))
        return wave._replace(failure=failure or self._fault(wave, rows), cut=bool(live))

    def _fault(self, wave: Wave, last_rows: Floats) -> str | None:
        if fault := self._task.observations.fault(last_rows) or self._task.observations.fault(wave.observations):
            return f"an observation {fault}"
        if not (abs(wave.rewards) < 1e38).all():
            return "a reward is a NaN or an infinity"
        return None

    def close(self) -> None:
        while self._batches and self._instance is None:
            self._batches.popitem()[1].close()
