"""Environments that play one episode each, side by side.

Nothing starts a second episode before all have finished, so short episodes are no likelier to count than long ones.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from medianrl.arrays import Floats
from medianrl.envs.gym import close_env
from medianrl.envs.task import Task


class Instances:
    """Up to `width` plain environments, made when they are first needed. A finished one is not stepped."""

    def __init__(self, task: Task, first: Any, make: Callable[[], Any], width: int) -> None:
        self._task, self._envs, self._make, self.width = task, [first], make, width
        self._flatten = None if task.observations.is_flat else task.observations.flatten

    def reset(self, seeds: list[int], rows: Floats) -> None:
        while len(self._envs) < len(seeds):
            self._envs.append(self._make())
        for lane, (env, seed) in enumerate(zip(self._envs, seeds, strict=False)):
            result = env.reset(seed=seed)
            if not isinstance(result, tuple) or len(result) != 2:
                raise TypeError("reset must return (observation, info)")
            rows[lane] = self._task.observations.flatten(result[0])

    def step(self, actions: Any, live: list[int], rows: Floats, rewards: Floats) -> list[int]:
        """Write the observations and `rewards[lane, 0]` of the `live` lanes, and return those that go on."""
        envs, flatten, going = self._envs, self._flatten, []
        actions = self._task.actions.one_by_one(actions)
        for lane in live:
            observation, rewards[lane], terminated, truncated, _ = envs[lane].step(actions[lane])
            rows[lane] = flatten(observation) if flatten else observation
            if not (terminated or truncated):
                going.append(lane)
        return going

    def close(self) -> None:
        for env in self._envs:
            close_env(env)


class Vector:
    """A vector environment, in any autoreset mode. What its members do after their first episode is ignored."""

    def __init__(self, task: Task, env: Any) -> None:
        self._flatten, self._env, self.width = task.observations.flatten, env, env.num_envs
        mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        self._needs_reset = mode in (AutoresetMode.DISABLED, AutoresetMode.DISABLED.value)

    def reset(self, seeds: list[int], rows: Floats) -> None:
        rows[:] = self._flatten(self._env.reset(seed=seeds[0])[0], (self.width,))[: len(rows)]

    def step(self, actions: Any, live: list[int], rows: Floats, rewards: Floats) -> list[int]:
        if len(actions) < self.width:
            actions = actions[np.arange(self.width) % len(actions)]
        observations, earned, terminated, truncated, _ = self._env.step(actions)
        lanes, ended = np.array(live), np.logical_or(terminated, truncated)
        rows[lanes], rewards[lanes, 0] = self._flatten(observations, (self.width,))[lanes], np.asarray(earned)[lanes]
        if self._needs_reset and ended.any():
            self._env.reset(options={"reset_mask": ended})
        return list(lanes[~ended[lanes]].tolist())

    def close(self) -> None:
        close_env(self._env)
