"""Making and closing the user's environments."""

import logging
import random
import signal
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.vector import VectorEnv

from medianrl.core.errors import InputError, cause
from medianrl.core.signals import SIGNAL_EXIT_CODES
from medianrl.core.spaces import Box
from medianrl.envs.envpool import EnvPoolEnv, new_pool
from medianrl.envs.gym_inspection import picture_type, read_spaces, refuse_running_statistics, time_limit
from medianrl.envs.task import Task

_log = logging.getLogger("medianrl")


@contextmanager
def exits_as_errors() -> Iterator[None]:
    """Turn an environment's `sys.exit` into an error. An exit from a signal's handler still ends the run."""
    try:
        yield
    except SystemExit as ending:
        handlers = [getattr(signal.getsignal(number), "__code__", None) for number in signal.Signals]
        in_handler = any(frame.f_code in handlers for frame, _ in traceback.walk_tb(ending.__traceback__))
        if in_handler or ending.code in SIGNAL_EXIT_CODES:
            raise
        raise RuntimeError(f"it called sys.exit({ending.code!r})").with_traceback(ending.__traceback__) from None


@exits_as_errors()
def new_env(factory: Callable[..., Any], /, **arguments: Any) -> Any:
    return factory(**_own(arguments))


def _own(value: Any) -> Any:
    """A copy for a constructor to change. Functions, handles, random streams and what cannot change are shared."""
    if type(value) is dict:
        return {key: _own(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_own, value))
    is_stream = isinstance(value, np.random.Generator | np.random.RandomState | random.Random)
    is_fixed = isinstance(value, np.ndarray) and not value.flags.writeable
    try:
        return value if callable(value) or is_stream or is_fixed or hasattr(value, "close") else deepcopy(value)
    except Exception:  # it holds a lock or the like
        return value


def close_env(env: Any) -> None:
    """Close an environment. A failure is only logged, so that the others close and the run is kept."""
    try:
        with exits_as_errors():
            env.close()
    except Exception as error:
        _log.warning("an environment failed to close: %s", cause(error))


class Instance:
    """An environment that is made, used and closed on one thread, since its handles may belong to that thread."""

    def __init__(self) -> None:
        self.env: Any = None
        self._thread: ThreadPoolExecutor | None = None

    def open(self, make: Callable[[], Any], own_thread: bool = False) -> None:
        if not own_thread:
            return self._make(make)
        self._thread = ThreadPoolExecutor(1, "medianrl-agent")
        if error := self.submit(self._make, make).exception():  # a constructor may need the main thread
            self.close()
            self._make(make)
            _log.warning("an environment runs in the calling thread, since on another it failed: %s", error)

    def _make(self, make: Callable[[], Any]) -> None:
        try:
            env = make()
        except Exception as error:
            raise InputError(f"env: cannot be made: {cause(error)}") from error
        if not isinstance(env, gymnasium.Env | VectorEnv):
            raise InputError(f"env: must make a Gymnasium environment, not {type(env).__name__}")
        self.env = env

    def submit[Result](self, work: Callable[..., Result], *arguments: Any) -> Future[Result]:
        if self._thread:
            return self._thread.submit(work, *arguments)
        done = Future[Result]()
        done.set_result(work(*arguments))
        return done

    def close(self) -> None:
        self.submit(lambda: None if self.env is None else close_env(self.env))  # after any running constructor
        if self._thread:
            self._thread.shutdown()
            self._thread = None


@dataclass(frozen=True, eq=False)
class GymTask(Task):
    make: Callable[..., Any]
    """From an agent's settings, as keywords, to an environment. It may be a vector environment."""
    make_vector: Callable[..., Any] | None
    """The environment's own vector version, which also takes `num_envs`."""
    is_vector: bool
    make_pool: Callable[..., Any] | None = None
    """For EnvPool: from a seed for each member, a count of threads and the settings, to a pool."""
    instances: list[Instance] = field(default_factory=list)
    """Each agent's one instance, if it is to have just one."""

    def gives_masks(self) -> bool:
        """A spare instance is reset to find out. Real equipment is left alone."""
        if self.instances or isinstance(self.actions, Box):
            return False
        with suppress(Exception), closing(Instance()) as spare, exits_as_errors():  # playing reports it
            spare.open(partial(self.make, **self.settings[0]))
            return "action_mask" in spare.env.reset(seed=0)[1]
        return False

    def close(self) -> None:
        while self.instances:
            self.instances.pop().close()


def portable(spec: EnvSpec) -> EnvSpec:
    """The spec with the script's classes in place of their names, since a worker process has another `__main__`."""
    names = (name for name in ("entry_point", "vector_entry_point") if str(getattr(spec, name)).startswith("__main__:"))
    with suppress(AttributeError):  # reported if this one is ever made
        return replace(spec, **{name: load_env_creator(getattr(spec, name)) for name in names})  # type: ignore[arg-type]
    return spec


def gym_task(
    source: EnvSpec | Callable[..., Any],
    arguments: Sequence[Mapping[str, Any]],
    horizon: int | None,
    reward_bound: float | None,
    single_instances: int,
    workers: int | None,
) -> GymTask:
    """The task of a registered environment or a factory.

    It makes an instance for each set of arguments, to read its spaces, and never steps or resets it.
    With `single_instances`, it makes that many and keeps them. They mostly wait on the outside world, so each gets a
    thread unless `workers` is 1. Otherwise it makes at least two, to see that each is new.
    """
    source, make_pool = portable(source) if isinstance(source, EnvSpec) else source, None
    if isinstance(source, partial) and source.func is EnvPoolEnv:
        source = partial(source, **{"max_episode_steps": horizon} if horizon else {})
        make_pool = None if single_instances else partial(new_pool, *source.args, **source.keywords)
    make = partial(new_env, partial(_make_registered, source, horizon) if isinstance(source, EnvSpec) else source)
    with ExitStack() as opened:
        kept: list[Instance] = []
        for agent in range(single_instances or max(len(arguments), 2)):
            if not single_instances:
                opened.close()
            instance = opened.enter_context(closing(Instance()))
            instance.open(partial(make, **arguments[agent % len(arguments)]), single_instances > 0 and workers != 1)
            spaces, own_limit = instance.submit(_inspect, instance.env).result()
            if agent == 0:
                (layout, actions), limit = spaces, own_limit
                row_type = instance.submit(picture_type, instance.env).result() if layout.has_pictures else np.float64
            elif spaces != (layout, actions):
                if len(arguments) == 1:
                    raise InputError("env: its instances must all have the same spaces")
                raise InputError(f"agent_env_args: agent {agent} has other spaces than agent 0")
            limit = max(limit, own_limit)
            if any(instance.env.unwrapped is other.env.unwrapped for other in kept):
                raise InputError(
                    "env: the factory must return a new environment on each call;"
                    " if there is just one, use one_instance with one agent"
                )
            kept.append(instance)

        horizon, is_vector = horizon or limit, isinstance(instance.env, VectorEnv)
        make_vector = None
        if isinstance(source, EnvSpec) and not single_instances:
            make_vector = _own_vector(source, horizon, arguments, (layout, actions))
        rewards = None if reward_bound is None else (-reward_bound, reward_bound)
        making = tuple(arguments), make, make_vector, is_vector or bool(make_vector), make_pool
        task = GymTask(layout, actions, horizon, rewards, *making, row_type=row_type)
        if single_instances:
            task.instances.extend(kept)
            opened.pop_all()
        return task


def _make_registered(spec: EnvSpec, horizon: int | None, /, **arguments: Any) -> Any:
    ours: dict[str, Any] = {"disable_env_checker": True, "max_episode_steps": spec.max_episode_steps and horizon}
    return gymnasium.make(spec, **ours | arguments)


def _inspect(env: Any) -> tuple[tuple[Any, ...], int]:
    refuse_running_statistics(env)
    return read_spaces(env), time_limit(env)


def _own_vector(
    spec: EnvSpec, horizon: int, arguments: Sequence[Mapping[str, Any]], spaces: tuple[Any, ...]
) -> Callable[..., Any] | None:
    """A factory for the environment's own vector version, if that can stand in for it.

    The vector version must take the same arguments, have the same spaces, skip no wrapper and say how it resets.
    """
    if not spec.vector_entry_point or spec.additional_wrappers:
        return None
    limit = {"max_episode_steps": horizon} if spec.max_episode_steps else {}
    make = partial(new_env, partial(gymnasium.make_vec, spec), vectorization_mode="vector_entry_point", **limit)
    for given in arguments:
        try:
            with closing(Instance()) as vector:
                vector.open(partial(make, **{"num_envs": 2, **given}))
                if read_spaces(vector.env) != spaces or "autoreset_mode" not in vector.env.metadata:
                    return None
        except InputError:
            return None
    return make
