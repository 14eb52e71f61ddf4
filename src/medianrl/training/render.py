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
from medianrl.models.model import GREEDY, SAMPLED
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


def render_episode(run: Run, file: str | os.PathLike[str], options: Mapping[str, Any]) -> float:
    """Write a GIF of the episode that `evaluate` plays first, and return that episode's return."""
    asked, policy = Rendering.check(options), run.policy
    target, own_options = free_name("gif", file, asked.overwrite).absolute(), run.options_of(asked.agent)
    refuse_placeholders(own_options, "env")
    source, record = find_env(own_options.env), _record_compiled
    if not isinstance(source, CompiledEnv | TabularMDP):
        from medianrl.training import render_gym  # Gymnasium is slow to import

        own_options, record = render_gym.with_render_mode(own_options, source), render_gym.record

    stream = stream_key(own_options.seed if asked.seed is None else asked.seed, "evaluation")
    job = Job(policy, stream, np.array([0]), range(1), GREEDY if asked.greedy else SAMPLED)
    task: Any = open_task(own_options)
    with closing(task):
        check_fit(policy, task)
        episode_return, gif = record(task, job, asked.fps)
    write_new("gif", target, gif, asked.overwrite)
    return episode_return


def _record_compiled(task: CompiledTask, job: Job, fps: float | None) -> tuple[float, bytes]:
    stepper, episode_return = InNumPy(task.env, task.settings[0]), 0.0
    dt = getattr(stepper.constants, "dt", 0)
    recorder = GifRecorder(fps or (1 / dt if np.ndim(dt) == 0 and dt > 0 else _TABLE_FPS if task.env.states else _FPS))
    for step in play_stepwise(stepper, job, task.horizon):
        if not np.isfinite(step.result).all():
            raise AgentFailure(f"the environment failed: step {step.time} gives a NaN or an infinity")
        for state in [step.state] * (step.time == 0) + [step.result[:-2]]:
            recorder.add(partial(picture_of, stepper, state))
        episode_return += float(step.result[-2, 0])
    return episode_return, recorder.encode()


class GifRecorder:
    """An episode's frames, thinned out to at most MOST_FRAMES.

    The GIF plays at `fps` steps a second, or faster if it would last more than a minute.
    """

    def __init__(self, fps: float) -> None:
        self._fps, self._stride, self._time = fps, math.ceil(fps * _FEWEST_TICKS / _TICKS), -1
        self._frames: dict[int, Image.Image] = {}

    def add(self, draw: Callable[[], Image.Image]) -> None:
        """Add the next state, from the first to the last. `draw` is called only for states that get a frame."""
        self._time, self._draw = self._time + 1, draw
        if len(self._frames) >= MOST_FRAMES - 1:
            self._stride *= 2
            self._frames = {time: frame for time, frame in self._frames.items() if time % self._stride == 0}
        if self._time % self._stride == 0:
            self._add_frame()

    def encode(self) -> bytes:
        """The GIF file's bytes. The last state always has a frame."""
        if self._time not in self._frames:
            self._add_frame()
        seconds = np.array([*self._frames]) / max(self._fps, self._time / MOST_SECONDS)
        ticks = np.diff(np.round(_TICKS * seconds)).clip(_FEWEST_TICKS)
        (first, *rest), file = self._frames.values(), io.BytesIO()
        durations = [int(count) * 1000 // _TICKS for count in (*ticks, _LAST_TICKS)]
        first.save(file, "GIF", save_all=True, append_images=rest, duration=durations, loop=0, optimize=False)
        return file.getvalue()

    def _add_frame(self) -> None:
        frame = self._draw().convert("RGB")
        frame.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
        frame = frame.resize(self._frames.get(0, frame).size)
        self._frames[self._time] = frame.quantize(method=Image.Quantize.FASTOCTREE)
