"""Noticing instances that share one simulator, whose episodes would get mixed up.

One instance plays the same few steps again and again, at times alone and at times in turns with another. They share if
the company changes what it sees far more than chance does, every time. The first trial that speaks against that ends
the search, which for most environments is the second.
"""

import random
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import numpy as np
from gymnasium.vector import SyncVectorEnv

from medianrl.core.arrays import Floats
from medianrl.core.errors import InputError
from medianrl.core.spaces import Box
from medianrl.envs.gym import GymTask, close_env, exits_as_errors
from medianrl.sampling.gym_rollout import Instances

_STEPS, _TRIALS, _MARGIN = 8, 32, 10
SEEDS = range(2 * _STEPS)


def refuse_shared_simulator(task: GymTask) -> None:
    with ExitStack() as closing:
        envs = []
        with suppress(Exception):  # playing reports it
            for _ in range(0 if task.make_vector else 1 if task.is_vector else 2):
                envs.append(task.make(**task.settings[0]))
                closing.callback(close_env, envs[-1])
        if envs and isinstance(envs[0].unwrapped, SyncVectorEnv):
            envs = envs[0].unwrapped.envs
        if len(envs) > 1 and _Pair(task, *(Instances(task, env, task.make, 1) for env in envs[:2])).interferes():
            raise InputError(
                "env: its instances share one simulator, for stepping one changes what another sees;"
                " give each its own state, or use one_instance with a simulator for each agent"
            )


class _Pair:
    def __init__(self, task: GymTask, watched: Instances, other: Instances) -> None:
        self._task, self._watched, self._other, self._pauses = task, watched, other, [0.0] * _STEPS
        space, rng = task.actions, np.random.default_rng(0)
        if isinstance(space, Box):
            rows = np.clip(0, space.low, space.high) + rng.normal(size=(2 * _STEPS, space.size))
            self._actions = rows.clip(space.low, space.high).astype(np.float32)
        else:
            self._actions = rng.integers(space.counts, size=(2 * _STEPS, space.size)).astype(np.float32)

    def interferes(self) -> bool:
        in_company, alone = self._trial(True), self._trial(False)
        chance, effect = 0.0, abs(in_company - alone).max()
        for trial in range(_TRIALS):
            if not effect > _MARGIN * chance:
                return False
            company = trial.bit_count() % 2 == 1  # no period, which an environment's own might match
            distance = abs(self._trial(company) - alone).max()
            chance, effect = (chance, min(effect, distance)) if company else (max(chance, distance), effect)
        return bool(effect > _MARGIN * chance)

    def _trial(self, company: bool) -> Floats:
        """Each step's observation and reward, up to any failure."""
        seen = np.zeros((2 * _STEPS, 1, self._task.observations.size + 1))
        watched, other = self._play(self._watched, 0, seen), self._play(self._other, _STEPS, seen)
        for step, _ in enumerate(watched):
            if company:
                with self._aside(step):
                    next(other, None)
            else:
                time.sleep(self._pauses[step])  # it may run on the clock
        return np.nan_to_num(seen[:_STEPS]).clip(-1e300, 1e300)

    def _play(self, batch: Instances, first: int, seen: Floats) -> Iterator[None]:
        """Pauses before each step."""
        live: list[int] = []
        with suppress(Exception), exits_as_errors():  # playing reports it
            for index in range(first, first + _STEPS):
                rows, rewards = seen[index, :, :-1], seen[index, :, -1]
                if not live or (index - first) % self._task.horizon == 0:
                    batch.reset([SEEDS[index]], rows)
                yield
                live = batch.step(self._task.actions.to_env(self._actions[[index]]), [0], rows, rewards, [False])

    @contextmanager
    def _aside(self, step: int) -> Iterator[None]:
        """Instances may share the global random generators."""
        numpys, pythons, began = np.random.get_state(), random.getstate(), time.perf_counter()  # noqa: NPY002
        yield
        self._pauses[step] = time.perf_counter() - began
        np.random.set_state(numpys)  # noqa: NPY002
        random.setstate(pythons)
