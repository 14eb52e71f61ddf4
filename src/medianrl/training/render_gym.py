"""Recording an episode of a Gymnasium environment."""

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
from medianrl.training.render import GifRecorder

_MODE, _FPS = "rgb_array", 30


def with_render_mode(options: Options, source: Any) -> Options:
    """One agent's options, changed to make a single instance, with `render_mode` if its factory takes that."""
    arguments = options.env_args | dict(*options.agent_env_args)
    if not callable(source) or _takes_render_mode(source):
        arguments["render_mode"] = _MODE
    return options.model_copy(update={"env_args": arguments, "agent_env_args": (), "one_instance": True, "workers": 1})


def _takes_render_mode(factory: Any) -> bool:
    try:
        inspect.signature(factory).bind_partial(render_mode=_MODE)
    except TypeError, ValueError:
        return False
    return True


def record(task: Any, job: Job, fps: float | None) -> tuple[float, bytes]:
    """Play one episode. Returns its return and its GIF."""
    env = task.instances[0].env
    if task.is_vector:
        raise InputError("env: a vector environment cannot be rendered; give a single one as env")
    if env.render_mode != _MODE:
        raise InputError(
            f"env: gives no pictures; its factory must take render_mode={_MODE!r}, and keep it or pass it on"
        )
    recording = _RecordingEnv(env, GifRecorder(fps or env.metadata.get("render_fps") or _FPS))
    (wave,) = Player(task, threading.Event(), recording).play(job, 0, 0, 1)
    if wave.failure:
        raise recording.render_error or AgentFailure(f"the environment failed: {wave.failure}")
    return float(wave.rewards.sum()), recording.recorder.encode()


class _RecordingEnv:
    """A wrapper that adds each state of an environment to a recorder."""

    def __init__(self, env: Any, recorder: GifRecorder) -> None:
        self._env, self.recorder = env, recorder
        self.render_error: InputError | None = None

    def reset(self, seed: int) -> Any:
        return self._recorded(self._env.reset(seed=seed))

    def step(self, action: Any) -> Any:
        return self._recorded(self._env.step(action))

    def _recorded(self, result: Any) -> Any:
        self.recorder.add(self._frame)
        return result

    def _frame(self) -> Image.Image:
        try:
            pixels = np.asarray(self._env.render())
            if pixels.dtype != np.uint8 or pixels.ndim not in (2, 3) or not pixels.size:
                raise TypeError(f"render must return uint8 [height, width, 3], not {pixels.dtype} {list(pixels.shape)}")
            return Image.fromarray(pixels)
        except Exception as error:
            self.render_error = InputError(f"env: cannot be rendered: {cause(error)}{self._hint(error)}")
            raise self.render_error from error

    def _hint(self, error: Exception) -> str:
        if isinstance(error, gymnasium.error.DependencyNotInstalled | ImportError) and "pygame" in str(error):
            return "; medianrl's extra 'render' installs it"
        if hasattr(self._env.unwrapped, "mujoco_renderer"):
            return "; MuJoCo needs OpenGL: with no screen, install EGL or OSMesa and set MUJOCO_GL to egl or osmesa"
        return ""
