"""Checking a compiled environment against its own functions in NumPy, and timing it."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from medianrl.core.arrays import Floats
from medianrl.core.errors import InputError
from medianrl.core.streams import generator, stream_key
from medianrl.envs.catalogue import find_env
from medianrl.envs.compiled import CompiledEnv, CompiledTask, compiled_task
from medianrl.envs.drawing import picture_of
from medianrl.envs.stepping import InNumPy, OnLanes
from medianrl.models.mlp import MLP
from medianrl.models.model import Policy
from medianrl.options.commands import EnvCheck
from medianrl.options.schema import Options
from medianrl.sampling.compiled import CompiledSampler, Step, play_stepwise
from medianrl.sampling.sampler import Job

_MOST_COMPARED_STEPS, _TIMED_SECONDS = 2000, 0.1
# A value agrees if it is off by no more than this share of the largest that it has been, in any episode.
_TOLERANCE = 1e-3
# At a threshold, rounding alone can change a result. This share of a value's results may differ, or two of them.
_RARE = 1e-3


@dataclass(frozen=True)
class EnvCheckResult:
    """What `check_env` measured over episodes of random actions."""

    episodes: int
    lengths: dict[str, float]
    returns: dict[str, float]
    compared: int
    """How many steps were repeated in NumPy."""
    differing: int
    """How many values differed from NumPy's: few enough to be put down to rounding."""
    steps_per_second: float
    """On one core, with the default network and no gradients."""

    def __str__(self) -> str:
        spread = "mean {mean:.5g}, from {min:.5g} to {max:.5g}".format
        rounding = f", but for {self.differing:,} values: rounding at a threshold can do that" * bool(self.differing)
        return (
            f"no fault found in {self.episodes:,} episodes of random actions\n"
            f"compiled code agrees with NumPy over {self.compared:,} steps{rounding}\n"
            f"length: {spread(**self.lengths)}\n"
            f"return: {spread(**self.returns)}\n"
            f"speed: {self.steps_per_second / 1e6:.3g} million steps a second on one core, without gradients"
        )


def check_env(env: CompiledEnv | str, **options: Any) -> EnvCheckResult:
    """Check a compiled environment over episodes of random actions, and time it.

    Raises InputError for the first fault. The options are `env_args`, `episodes`, `horizon` and `seed`.
    """
    asked, found = EnvCheck.check(options), find_env(env)
    if not isinstance(found, CompiledEnv):
        raise InputError("env: must be a CompiledEnv; for a Gymnasium environment use gymnasium.utils.env_checker")
    task = compiled_task(found, [asked.env_args], asked.horizon)
    # A new policy's last layer is zero, so it acts at random.
    model = MLP(task.observations, Options().hidden, task.actions)
    policy = Policy(model, model.initial_params(generator(asked.seed, "parameters")))
    job = Job(policy, stream_key(asked.seed, "evaluation"), np.array([0]), range(asked.episodes))
    compared, differing = _compare(task, job)

    with closing(CompiledSampler(task, 1)) as sampler:
        blocks = list(sampler.collect(job, lambda batch: batch))
        lengths, returns = (np.concatenate([getattr(one, name) for one in blocks]) for name in ("lengths", "returns"))
        if not np.isfinite(returns).all():
            raise InputError(f"env: a reward after step {_MOST_COMPARED_STEPS} is a NaN or an infinity")
        began, steps = time.perf_counter(), 0
        while (seconds := time.perf_counter() - began) < _TIMED_SECONDS or not steps:
            steps += sum(sampler.collect(job, lambda batch: int(batch.lengths.sum())))
    return EnvCheckResult(
        asked.episodes, _statistics(lengths), _statistics(returns), compared, differing, steps / seconds
    )


def _statistics(values: Any) -> dict[str, float]:
    return {name: float(getattr(values, name)()) for name in ("mean", "min", "max")}


def _compare(task: CompiledTask, job: Job) -> tuple[int, int]:
    """Repeat compiled steps in NumPy. Returns how many steps were compared, and how many values differed.

    NumPy starts each step from the compiled state, since in a chaotic task two whole episodes drift apart.
    """
    in_numpy = InNumPy(task.env, task.settings[0])
    tried, wrong, scales, examples = Counter[str](), Counter[str](), dict[str, float](), dict[str, str]()
    for step in play_stepwise(OnLanes(task.env, in_numpy.constants), job, min(task.horizon, _MOST_COMPARED_STEPS)):
        for name, compiled, expected in _compared_values(in_numpy, step):
            if not (finite := np.isfinite(compiled) & np.isfinite(expected)).all():
                raise InputError(f"env: {name} is a NaN or an infinity {_where(step, ~finite)}")
            scales[name] = max(scales.get(name, 1e-3), abs(expected).max())
            differs = abs(compiled - expected) > _TOLERANCE * scales[name]
            tried[name] += len(differs)
            wrong[name] += int(differs.sum())
            if differs.any() and name not in examples:
                examples[name] = (
                    f"{compiled[differs][0]:.7g} against {expected[differs][0]:.7g} {_where(step, differs)}"
                )
        _check_ranges(task, step)
        if step.time == 0:
            picture_of(in_numpy, step.state)
    for name, example in examples.items():
        if wrong[name] > max(_RARE * tried[name], 2):
            raise InputError(
                f"env: {name} differs between compiled code and NumPy in {wrong[name]:,} of {tried[name]:,} cases,"
                f" such as {example}; docs/reference/compiled.md lists the causes"
            )
    return tried["reward"], wrong.total()


def _compared_values(in_numpy: InNumPy, step: Step) -> Iterator[tuple[str, Floats, Floats]]:
    """Each value's name, its compiled results and NumPy's."""
    if step.time == 0:
        names = map("reset's state[{}]".format, range(len(step.state)))
        yield from zip(names, step.state, in_numpy.reset(step.keys), strict=True)
    names = map("observation[{}]".format, range(len(step.observation)))
    yield from zip(names, step.observation, in_numpy.observe(step.state), strict=True)
    results = [*map("step's state[{}]".format, range(len(step.state))), "reward", "terminated"]
    yield from zip(results, step.result, in_numpy.step(step.state, step.action, step.keys, step.time), strict=True)


def _check_ranges(task: CompiledTask, step: Step) -> None:
    reward, ended = step.result[-2:]
    least, greatest = task.rewards or (-np.inf, np.inf)
    slack = 1e-6 * max(abs(least), abs(greatest))  # float32's rounding
    rules = [
        ("reward", reward, (least - slack <= reward) & (reward <= greatest + slack), f"within rewards={task.rewards}"),
        ("terminated", ended, (ended == 0) | (ended == 1), "true or false"),
    ]
    if states := task.env.states:
        seen = step.observation[0]
        fits = (seen >= 0) & (seen < states) & (seen == seen.round())
        rules.append(("the observation", seen, fits, f"a whole number below states={states}"))
    for name, values, fits, rule in rules:
        if not fits.all():
            raise InputError(f"env: {name} must be {rule}, but is {values[~fits][0]:.7g} {_where(step, ~fits)}")


def _where(step: Step, marked: Any) -> str:
    state, action = (", ".join(map("{:.6g}".format, rows[:, marked.argmax()])) for rows in (step.state, step.action))
    return f"at step {step.time}, from state ({state}) and action ({action})"
