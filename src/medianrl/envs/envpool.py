"""EnvPool's environments, which are written in C++ and step a whole batch in one call."""

import warnings
from typing import Any

import gymnasium
import numpy as np

from medianrl.core.errors import InputError, require, unknown_name


class EnvPoolEnv(gymnasium.Env[Any, Any]):
    """One of them as a plain environment. A pool takes its seeds when it is made, so a new seed makes a new pool."""

    def __init__(self, name: str, /, **arguments: Any) -> None:
        self._name, self._arguments, self.render_mode = name, arguments, arguments.get("render_mode")
        self._pool = new_pool(name, [0], **arguments)
        self.observation_space, self.action_space = self._pool.observation_space, self._pool.action_space
        self.metadata = {"render_modes": ["rgb_array"]}
        self.spec = gymnasium.envs.registration.EnvSpec(name, max_episode_steps=self._pool.config["max_episode_steps"])

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self._pool = new_pool(self._name, [seed], **self._arguments)
        return member(self._pool.reset(), 0)  # type: ignore[no-any-return]

    def step(self, action: Any) -> Any:
        return member(self._pool.step(np.array([action])), 0)

    def render(self) -> Any:
        return self._pool.render()[0]


def check_name(name: str) -> None:
    if name not in (known := require("envpool", "envpool").list_all_envs()):
        raise InputError(f"env: {unknown_name('EnvPool environment', name, known)}")


def new_pool(name: str, seeds: list[int], threads: int = 1, /, **arguments: Any) -> Any:
    seeds = [seed % 2**31 for seed in seeds]
    make = require("envpool", "envpool").make_gymnasium
    pool = make(name, num_envs=len(seeds), num_threads=min(threads, len(seeds)), env_seed=seeds, **arguments)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # it gives float32 boxes float64 bounds
        _ = pool.observation_space, pool.action_space  # it keeps them from now on
    return pool


def member(batch: Any, index: int) -> Any:
    """One environment's part of what a pool returns."""
    if isinstance(batch, dict):
        return {key: member(value, index) for key, value in batch.items() if key != "players"}
    return tuple(member(each, index) for each in batch) if isinstance(batch, tuple) else batch[index]
