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
from medianrl.models.mlp import Architecture, Packing
from medianrl.options.commands import EnvCheck
from medianrl.options.schema import Options
from medianrl.sampling.compiled import CompiledSimulator, Step, play_stepwise
from medianrl.sampling.sampler import Job

_MOST_COMPARED_STEPS, _TIMED_SECONDS = 2000, 0.1
# A value agrees if it is off by no more than this share of the largest that it has been, in any episode.
_TOLERANCE = 1e-3
# At a threshold, rounding alone can change a result. This share of a value's results may differ, or two of them.
_RARE = 1e-3


@dataclass(frozen=True)
class Findings:
    """Of episodes with random actions."""

    episodes: int
    lengths: dict[str, float]
    returns: dict[str, float]
    compared: int
    """Steps that were repeated in NumPy."""
    differing: int
    """Values that differed there, rarely enough to be put down to rounding."""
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


def check_env(env: CompiledEnv | str, **options: Any) -> Findings:
    """Raises InputError for the first fault. The options are `env_args`, `episodes`, `horizon` and `seed`."""
    asked, found = EnvCheck.check(options), find_env(env)
    if not isinstance(found, CompiledEnv):
        raise InputError("env: must be a CompiledEnv; for a Gymnasium environment use gymnasium.utils.env_checker")
    task = compiled_task(found, [asked.env_args], asked.horizon)
    # A new policy's last layer is zero, so it acts at random.
    architecture = Architecture(task.observations, Options().hidden, task.actions)
    params = architecture.initial_params(generator(asked.seed, "parameters"))
    network = Packing(architecture).network(params, architecture.no_scaling())
    job = Job(network, stream_key(asked.seed, "evaluation"), np.array([0]), range(asked.episodes))
    compared, differing = _compare(task, job)

    with closing(CompiledSimulator(task, 1)) as simulator:
        blocks = list(simulator.play(job))
        lengths, returns = (np.concatenate([getattr(one, name) for one in blocks]) for name in ("lengths", "returns"))
        if not np.isfinite(returns).all():
            raise InputError(f"env: a reward after step {_MOST_COMPARED_STEPS} is a NaN or an infinity")
        began, steps = time.perf_counter(), 0
        while (seconds := time.perf_counter() - began) < _TIMED_SECONDS or not steps:
            steps += sum(int(block.lengths.sum()) for block in simulator.play(job))
    return Findings(asked.episodes, _spread(lengths), _spread(returns), compared, differing, steps / seconds)


def _spread(values: Any) -> dict[str, float]:
    return {name: float(getattr(values, name)()) for name in ("mean", "min", "max")}


def _compare(task: CompiledTask, job: Job) -> tuple[int, int]:
    """NumPy starts each step from the compiled state, since in a chaotic task two whole episodes drift apart."""
    plain = InNumPy(task.env, task.settings[0])
    tried, wrong, sizes, examples = Counter[str](), Counter[str](), dict[str, float](), dict[str, str]()
    for step in play_stepwise(OnLanes(task.env, plain.constants), job, min(task.horizon, _MOST_COMPARED_STEPS)):
        for name, ours, theirs in _pairs(plain, step):
            if not (finite := np.isfinite(ours) & np.isfinite(theirs)).all():
                raise InputError(f"env: {name} is a NaN or an infinity {_place(step, ~finite)}")
            sizes[name] = max(sizes.get(name, 1e-3), abs(theirs).max())
            differs = abs(ours - theirs) > _TOLERANCE * sizes[name]
            tried[name] += len(differs)
            wrong[name] += int(differs.sum())
            if differs.any() and name not in examples:
                examples[name] = f"{ours[differs][0]:.7g} against {theirs[differs][0]:.7g} {_place(step, differs)}"
        _check_ranges(task, step)
        if step.time == 0:
            picture_of(plain, step.state)
    for name, example in examples.items():
        if wrong[name] > max(_RARE * tried[name], 2):
            raise InputError(
                f"env: {name} differs between compiled code and NumPy in {wrong[name]:,} of {tried[name]:,} cases,"
                f" such as {example}; docs/compiled.md lists the causes"
            )
    return tried["reward"], wrong.total()


def _pairs(plain: InNumPy, step: Step) -> Iterator[tuple[str, Floats, Floats]]:
    """Each value's name, its compiled results and NumPy's."""
    if step.time == 0:
        names = map("reset's state[{}]".format, range(len(step.state)))
        yield from zip(names, step.state, plain.reset(step.keys), strict=True)
    names = map("observation[{}]".format, range(len(step.observation)))
    yield from zip(names, step.observation, plain.observe(step.state), strict=True)
    results = [*map("step's state[{}]".format, range(len(step.state))), "reward", "terminated"]
    yield from zip(results, step.result, plain.step(step.state, step.action, step.keys, step.time), strict=True)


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
            raise InputError(f"env: {name} must be {rule}, but is {values[~fits][0]:.7g} {_place(step, ~fits)}")


def _place(step: Step, marked: Any) -> str:
    state, action = (", ".join(map("{:.6g}".format, rows[:, marked.argmax()])) for rows in (step.state, step.action))
    return f"at step {step.time}, from state ({state}) and action ({action})"
