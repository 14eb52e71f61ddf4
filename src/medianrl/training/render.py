"""One episode of a run's policy, as a GIF."""

import io
import math
import os
from collections.abc import Callable, Mapping
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from medianrl.core.errors import AgentFailure
from medianrl.core.files import free_name, write_new
from medianrl.core.streams import stream_key
from medianrl.envs.catalogue import find_env, open_task
from medianrl.envs.compiled import CompiledEnv, CompiledTask
from medianrl.envs.drawing import picture_of
from medianrl.envs.mdp import TabularMDP
from medianrl.envs.stepping import InNumPy
from medianrl.models.distributions import GREEDY, SAMPLED
from medianrl.models.mlp import Packing
from medianrl.options.commands import Rendering
from medianrl.options.plugins import refuse_placeholders
from medianrl.sampling.compiled import play_stepwise
from medianrl.sampling.evaluation import check_fit
from medianrl.sampling.sampler import Job

if TYPE_CHECKING:
    from medianrl.training.run import Run

_FPS, _TABLE_FPS = 20, 4
MOST_FRAMES, LONGEST_SIDE, MOST_SECONDS = 300, 480, 60
# A GIF counts time in hundredths of a second, and browsers stretch a delay below two of them to ten.
_TICKS, _FEWEST_TICKS, _LAST_TICKS = 100, 2, 50


def render_episode(run: "Run", file: str | os.PathLike[str], options: Mapping[str, Any]) -> float:
    """Gives the episode's return. Its random numbers are those of the first episode of `evaluate`."""
    asked, policy = Rendering.check(options), run.policy
    target, alone = free_name("gif", file, asked.overwrite).absolute(), run.options_of(asked.agent)
    refuse_placeholders(alone, "env")
    source, shoot = find_env(alone.env), _shoot_compiled
    if not isinstance(source, CompiledEnv | TabularMDP):
        from medianrl.training import render_gym  # Gymnasium is slow to import

        alone, shoot = render_gym.with_pictures(alone, source), render_gym.shoot

    stream = stream_key(alone.seed if asked.seed is None else asked.seed, "evaluation")
    network = Packing(policy.architecture).network(policy.params, policy.scaling)
    job = Job(network, stream, np.array([0]), range(1), GREEDY if asked.greedy else SAMPLED)
    task: Any = open_task(alone)
    with closing(task):
        check_fit(policy, task)
        earned, gif = shoot(task, job, asked.fps)
    write_new("gif", target, gif, asked.overwrite)
    return earned


def _shoot_compiled(task: CompiledTask, job: Job, fps: float | None) -> tuple[float, bytes]:
    stepper, earned = InNumPy(task.env, task.settings[0]), 0.0
    dt = getattr(stepper.constants, "dt", 0)
    film = Film(fps or (1 / dt if np.ndim(dt) == 0 and dt > 0 else _TABLE_FPS if task.env.states else _FPS))
    for step in play_stepwise(stepper, job, task.horizon):
        if not np.isfinite(step.result).all():
            raise AgentFailure(f"the environment failed: step {step.time} gives a NaN or an infinity")
        for state in [step.state] * (step.time == 0) + [step.result[:-2]]:
            film.see(partial(picture_of, stepper, state))
        earned += float(step.result[-2, 0])
    return earned, film.encode()


class Film:
    """Plays at `fps` steps a second, or faster if it would last more than a minute."""

    def __init__(self, fps: float) -> None:
        self._fps, self._stride, self._time = fps, math.ceil(fps * _FEWEST_TICKS / _TICKS), -1
        self._frames: dict[int, Image.Image] = {}

    def see(self, picture: Callable[[], Image.Image]) -> None:
        """Call once for each state, the first and the last included. `picture` is called if the state is shown."""
        self._time, self._picture = self._time + 1, picture
        if len(self._frames) >= MOST_FRAMES - 1:
            self._stride *= 2
            self._frames = {time: frame for time, frame in self._frames.items() if time % self._stride == 0}
        if self._time % self._stride == 0:
            self._keep()

    def encode(self) -> bytes:
        if self._time not in self._frames:
            self._keep()
        seconds = np.array([*self._frames]) / max(self._fps, self._time / MOST_SECONDS)
        ticks = np.diff(np.round(_TICKS * seconds)).clip(_FEWEST_TICKS)
        (first, *rest), file = self._frames.values(), io.BytesIO()
        durations = [int(count) * 1000 // _TICKS for count in (*ticks, _LAST_TICKS)]
        first.save(file, "GIF", save_all=True, append_images=rest, duration=durations, loop=0, optimize=False)
        return file.getvalue()

    def _keep(self) -> None:
        frame = self._picture().convert("RGB")
        frame.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
        frame = frame.resize(self._frames.get(0, frame).size)
        self._frames[self._time] = frame.quantize(method=Image.Quantize.FASTOCTREE)
