"""Environments that play one episode each, side by side.

Nothing starts a second episode before all have finished, so short episodes are no likelier to count than long ones.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from medianrl.arrays import Floats
from medianrl.envs.gym_instances import close_env
from medianrl.envs.task import Task
from medianrl.observations import numbers

_RETURNS = {"reset": ("observation", "info"), "step": ("observation", "reward", "terminated", "truncated", "info")}


def _returned(method: str, result: Any) -> Any:
    names, is_sequence = _RETURNS[method], isinstance(result, tuple) or (method == "step" and isinstance(result, list))
    if not is_sequence or len(result) != len(names):
        found = f"{len(result)} values" if is_sequence else type(result).__name__
        raise TypeError(f"{method} must return ({', '.join(names)}), not {found}")
    return result


def _read_step(task: Task, result: Any, batch: tuple[int, ...]) -> list[Any]:
    """The rows, the rewards and the two flags, or an error that names the mistake."""
    rows = task.observations.flatten(_returned("step", result)[0], batch)
    return [rows, *(numbers(_RETURNS["step"][place], result[place], batch) for place in (1, 2, 3))]


class Instances:
    """Up to `width` plain environments, made when they are first needed. A finished one is not stepped."""

    def __init__(self, task: Task, first: Any, make: Callable[[], Any], width: int) -> None:
        self._task, self._envs, self._make, self.width = task, [first], make, width
        self._row_shape = task.observations.parts[0].shape if task.observations.is_flat else None

    def reset(self, seeds: list[int], rows: Floats) -> None:
        while len(self._envs) < len(seeds):
            self._envs.append(self._make())
        for lane, (env, seed) in enumerate(zip(self._envs, seeds, strict=False)):
            rows[lane] = self._task.observations.flatten(_returned("reset", env.reset(seed=seed))[0])

    def step(self, actions: Any, live: list[int], rows: Floats, rewards: Floats) -> list[int]:
        """Write the observations and `rewards[lane, 0]` of the `live` lanes, and return those that go on."""
        envs, flatten, shape, going = self._envs, self._task.observations.flatten, self._row_shape, []
        actions = self._task.actions.one_by_one(actions)
        for lane in live:
            result = envs[lane].step(actions[lane])
            try:  # the full checks are slow, so they run only to explain an error
                seen, reward, terminated, truncated, _ = result
                is_row = getattr(seen, "shape", False) == shape or (shape == () and type(seen) is int)
                rows[lane] = seen if is_row else flatten(seen)
                rewards[lane] = reward + 0  # NumPy would take None and text
                if not (ended := terminated or truncated):
                    going.append(lane)
                elif isinstance(ended, dict | str):
                    raise TypeError
            except (TypeError, ValueError):
                _read_step(self._task, result, ())
                raise
        return going

    def close(self) -> None:
        for env in self._envs:
            close_env(env)


class Vector:
    """A vector environment, in any autoreset mode. What its members do after their first episode is ignored."""

    def __init__(self, task: Task, env: Any) -> None:
        self._task, self._env, self.width = task, env, int(env.num_envs)
        self._dtype = env.single_action_space.dtype
        mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        self._needs_reset = mode in (AutoresetMode.DISABLED, AutoresetMode.DISABLED.value)

    def reset(self, seeds: list[int], rows: Floats) -> None:
        seen, _ = _returned("reset", self._env.reset(seed=seeds[0]))
        rows[:] = self._task.observations.flatten(seen, (self.width,))[: len(rows)]

    def step(self, actions: Any, live: list[int], rows: Floats, rewards: Floats) -> list[int]:
        if len(actions) < self.width:
            actions = actions[np.arange(self.width) % len(actions)]
        result = self._env.step(actions.astype(self._dtype, copy=False))
        seen, earned, terminated, truncated = _read_step(self._task, result, (self.width,))
        lanes, ended = np.array(live), np.logical_or(terminated, truncated)
        rows[lanes], rewards[lanes, 0] = seen[lanes], earned[lanes]
        if self._needs_reset and ended.any():
            self._env.reset(options={"reset_mask": ended})
        return list(lanes[~ended[lanes]].tolist())

    def close(self) -> None:
        close_env(self._env)
