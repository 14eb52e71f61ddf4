"""Making and closing the user's environments."""

import logging
import random
import signal
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from copy import deepcopy
from typing import Any, TypeVar

import gymnasium
import numpy as np
from gymnasium.vector import VectorEnv

from medianrl.errors import InputError
from medianrl.plugins import cause

Result = TypeVar("Result")
_log = logging.getLogger("medianrl")


@contextmanager
def exits_as_errors() -> Iterator[None]:
    """An environment's `sys.exit` is a failure like any other. That of a signal's handler still ends the run."""
    try:
        yield
    except SystemExit as ending:
        handlers = [getattr(signal.getsignal(number), "__code__", None) for number in signal.Signals]
        in_handler = any(frame.f_code in handlers for frame, _ in traceback.walk_tb(ending.__traceback__))
        if in_handler or ending.code in (128 + 1, 128 + 15):  # SIGHUP, SIGTERM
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
    """One that fails to close neither keeps the others open nor loses the run."""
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

    def submit(self, work: Callable[..., Result], *arguments: Any) -> Future[Result]:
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
