"""Compiled environments: how one is declared, checked, and turned into a task."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Integral, Real
from types import FunctionType
from typing import Any, cast

import numpy as np

from medianrl.core.errors import InputError, unknown_name
from medianrl.core.spaces import MOST_UNITS, Box, Discrete, Layout
from medianrl.engine.compiling import inlined
from medianrl.engine.lanes import Lanes
from medianrl.engine.snapshots import snapshot, with_lasting_type
from medianrl.envs.stepping import InNumPy, OnLanes
from medianrl.envs.task import Task

Rows = tuple[Lanes, ...]
_FUNCTIONS = ("reset", "step", "observe")
_MOST_STEPS = 10_000_000
# The keys of 37 test episodes. No array of constants is likely to have that length, and pass for a value per episode.
_TEST_KEYS = np.arange(2 * 37, dtype=np.uint32).reshape(2, -1)


def _whole_state(state: Rows, constants: Any) -> Rows:
    return state


@dataclass(frozen=True, eq=False)
class CompiledEnv:
    """Branch-free functions, which run on lanes when compiled and on NumPy arrays otherwise.

    reset(constants, noise) -> state
    step(state, action, constants, noise) -> (state, reward, terminated)
    observe(state, constants) -> observation

    States, observations and actions are tuples. The time limit is the engine's job.
    """

    reset: Callable[..., Rows]
    step: Callable[..., tuple[Rows, Lanes, Lanes]]
    actions: Discrete | Box
    horizon: int
    constants: tuple[Any, ...] = ()
    """A named tuple, whose fields `env_args` can set."""
    observe: Callable[..., Rows] = _whole_state
    rewards: tuple[float, float] | None = None
    """The least and the greatest reward of a step, which certificates need."""
    states: int | None = None
    """If given, the observation is one whole number below this."""
    draw: Callable[..., None] | None = None
    """`draw(canvas, state, constants)` paints one state, a tuple of floats, on a Pillow `ImageDraw`."""

    def __post_init__(self) -> None:
        for name in _FUNCTIONS:
            function = getattr(getattr(self, name), "py_func", getattr(self, name))
            if not isinstance(function, FunctionType):
                raise InputError(f"env: {name} must be a plain function, not {type(function).__name__}")
            inlined(function)
        _check_actions(self.actions)
        _check_count("horizon", self.horizon, _MOST_STEPS)
        if self.states is not None:
            _check_count("states", self.states, MOST_UNITS)
        if not isinstance(self.constants, tuple):
            raise InputError(f"env: constants must be an instance of a NamedTuple, not {self.constants!r:.60}")
        if self.rewards is not None:
            _check_rewards(self.rewards)

    @property
    def state_size(self) -> int:
        return self._sizes[0]

    @property
    def observations(self) -> Layout:
        return Layout.category(self.states) if self.states else Layout.vector(self._sizes[1])

    @cached_property
    def _sizes(self) -> tuple[int, int]:
        """The lengths of a state and of an observation. Kernels rely on them, and check no bounds."""
        state, observation, _ = self._sample(self.constants)
        if self.states and len(observation) != 1:
            raise InputError("env: with states, observe must return one value")
        return len(state), len(observation)

    def _sample(self, constants: Any) -> tuple[Any, ...]:
        """A first state, its observation and a step's result, from NumPy."""
        plain, action = InNumPy(self, constants), np.zeros((self.actions.size, _TEST_KEYS.shape[1]))
        state = plain.reset(_TEST_KEYS)
        return state, plain.observe(state), plain.step(state, action, _TEST_KEYS, 0)

    def check_runs(self, constants: Any) -> None:
        """Refuse functions that kernels cannot run with such constants."""
        first, again = self._sample(constants), self._sample(constants)
        if (len(first[0]), len(first[1])) != self._sizes:
            raise InputError("env_args: must not change the size of the state or the observation")
        for name, one, other in zip(("reset", "observe", "step"), first, again, strict=True):
            if not np.array_equal(one, other, equal_nan=True):
                raise InputError(
                    f"env: {name} gives other results when it is called again;"
                    " draw with uniform(noise, slot) or normal(noise, slot), and keep what changes in the state"
                )
        OnLanes(self, constants).reset(_TEST_KEYS)

    def constants_with(self, changes: Mapping[str, Any]) -> tuple[Any, ...]:
        """The constants, with those named in `changes` replaced."""
        constants: Any = self.constants
        for name, value in changes.items():
            adjustable = [
                field for field in getattr(constants, "_fields", ()) if np.ndim(getattr(constants, field)) == 0
            ]
            if name not in adjustable:
                raise InputError(f"env_args: {unknown_name('constant', name, adjustable)}")
            if not isinstance(value, Real) or not math.isfinite(value):
                raise InputError(f"env_args: {name} must be a finite number, not {value!r}")
            # A constant keeps its type where it can, so that nothing is compiled again.
            kept = type(getattr(constants, name))(value)
            constants = constants._replace(**{name: kept if kept == value else float(value)})
        return cast(tuple[Any, ...], constants)


def _check_count(name: str, count: Any, most: int) -> None:
    if not isinstance(count, Integral) or not 1 <= int(count) <= most:
        raise InputError(f"env: {name} must be a whole number from 1 to {most:,}, not {count!r:.60}")


def _check_actions(actions: Any) -> None:
    if isinstance(actions, Discrete) and not actions.start:
        _check_count("Discrete's count", actions.count, MOST_UNITS)
    elif not isinstance(actions, Box):
        raise InputError("env: actions must be medianrl.compiled's Discrete(count) or Box(low, high)")
    elif not (actions.size and actions.has_ordered_bounds):
        raise InputError("env: Box(low, high) needs as many lows as highs, and no low above its high")


def _check_rewards(rewards: Any) -> None:
    with suppress(TypeError, ValueError):
        least, greatest = rewards
        if -math.inf < least <= greatest < math.inf:
            return
    raise InputError(f"env: rewards must be (least, greatest), both finite, not {rewards!r:.60}")


def _constant(value: Any) -> Any:
    """A user's constant, in a form that kernels take."""
    if isinstance(value, int | float) or (type(value) is tuple and all(isinstance(item, Real) for item in value)):
        return value
    with suppress(ValueError):
        array = np.array(value, order="C")
        if array.dtype.kind in "biuf" and not hasattr(value, "_fields"):
            return array if array.ndim else array.item()
    raise InputError(f"env: a constant must be a number or an array of numbers, not {value!r:.60}")


@dataclass(frozen=True, eq=False)
class CompiledTask(Task):
    env: CompiledEnv

    def planned_steps(self, horizon: int) -> int:
        return horizon  # its tape is allocated in advance


def compiled_task(env: CompiledEnv, arguments: Sequence[Mapping[str, Any]], horizon: int | None) -> CompiledTask:
    """The task of a compiled environment. A user's is copied and compiled now, so that its faults show at once."""
    functions = {name: getattr(env, name) for name in _FUNCTIONS}
    user_defined = not all(str(function.__module__).startswith("medianrl.envs.") for function in functions.values())
    if user_defined:
        constants = with_lasting_type(env.constants, [*map(_constant, env.constants)])
        env = replace(env, constants=constants, **{name: snapshot(function) for name, function in functions.items()})
    settings = tuple(map(env.constants_with, arguments))
    for constants in {tuple(map(type, own)): own for own in settings if user_defined}.values():
        env.check_runs(constants)
    return CompiledTask(env.observations, env.actions, int(horizon or env.horizon), env.rewards, settings, env)
