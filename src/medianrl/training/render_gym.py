"""Filming an episode of a Gymnasium environment."""

import inspect
import threading
from typing import Any

import gymnasium
import numpy as np
from PIL import Image

from medianrl.core.errors import AgentFailure, InputError, cause
from medianrl.options.schema import Options
from medianrl.sampling.gym_rollout import Player
from medianrl.sampling.sampler import Job
from medianrl.training.render import Film

_MODE, _FPS = "rgb_array", 30


def with_pictures(options: Options, source: Any) -> Options:
    """For one agent: a single instance, which is asked for pictures if its factory can be asked."""
    arguments = options.env_args | dict(*options.agent_env_args)
    if not callable(source) or _takes_render_mode(source):
        arguments["render_mode"] = _MODE
    return options.model_copy(update={"env_args": arguments, "agent_env_args": (), "one_instance": True, "workers": 1})


def _takes_render_mode(factory: Any) -> bool:
    try:
        inspect.signature(factory).bind_partial(render_mode=_MODE)
    except (TypeError, ValueError):
        return False
    return True


def shoot(task: Any, job: Job, fps: float | None) -> tuple[float, bytes]:
    env = task.instances[0].env
    if task.is_vector:
        raise InputError("env: a vector environment cannot be rendered; give a single one as env")
    if env.render_mode != _MODE:
        raise InputError(
            f"env: gives no pictures; its factory must take render_mode={_MODE!r}, and keep it or pass it on"
        )
    camera = _Camera(env, Film(fps or env.metadata.get("render_fps") or _FPS))
    (wave,) = Player(task, threading.Event(), camera).play(job, 0, 0, 1)
    if wave.failure:
        raise camera.refusal or AgentFailure(f"the environment failed: {wave.failure}")
    return float(wave.rewards.sum()), camera.film.encode()


class _Camera:
    """Stands in for the environment, and shows the film each state."""

    def __init__(self, env: Any, film: Film) -> None:
        self._env, self.film = env, film
        self.refusal: InputError | None = None

    def reset(self, seed: int) -> Any:
        return self._filmed(self._env.reset(seed=seed))

    def step(self, action: Any) -> Any:
        return self._filmed(self._env.step(action))

    def _filmed(self, result: Any) -> Any:
        self.film.see(self._picture)
        return result

    def _picture(self) -> Image.Image:
        try:
            pixels = np.asarray(self._env.render())
            if pixels.dtype != np.uint8 or pixels.ndim not in (2, 3) or not pixels.size:
                raise TypeError(f"render must return uint8 [height, width, 3], not {pixels.dtype} {list(pixels.shape)}")
            return Image.fromarray(pixels)
        except Exception as error:
            self.refusal = InputError(f"env: cannot be rendered: {cause(error)}{self._advice(error)}")
            raise self.refusal from error

    def _advice(self, error: Exception) -> str:
        if isinstance(error, gymnasium.error.DependencyNotInstalled | ImportError) and "pygame" in str(error):
            return "; medianrl's extra 'render' installs it"
        if hasattr(self._env.unwrapped, "mujoco_renderer"):
            return "; MuJoCo needs OpenGL: with no screen, install EGL or OSMesa and set MUJOCO_GL to egl or osmesa"
        return ""
