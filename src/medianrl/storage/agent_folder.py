"""An agent's own folder: the latest policy, and what it takes to go on after a restart."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from medianrl.core.arrays import State
from medianrl.core.errors import InputError
from medianrl.core.files import claiming, locking, write_whole
from medianrl.core.tensor_file import encode_tensors
from medianrl.storage.layout import MANIFEST
from medianrl.storage.policy_file import read_tensors

STATE, STEPS = "agent.safetensors", "steps.safetensors"
_TIME_SHARE = 0.05
_log = logging.getLogger("medianrl")


@contextmanager
def claimed(out: Path | None) -> Iterator[Path | None]:
    """Make the folder, and keep other agents out of it."""
    if out is None:
        yield None
        return
    with claiming(out) as path:
        if (path / MANIFEST).exists():
            raise InputError(f"out: {out} is a run folder; give an agent a folder of its own")
    with locking(path, "agent's folder"):
        yield path


class AgentFolder:
    """Any thread may write. A full disk costs the files, and never the agent. Without a `path` it keeps nothing."""

    def __init__(self, path: Path | None) -> None:
        self._path, self._lock, self._next_save, self._last_error = path, threading.Lock(), 0.0, ""
        self._waiting: dict[str, Callable[[], bytes] | None] = {}

    def put(self, name: str, content: Callable[[], bytes] | None) -> None:
        """Write the file soon, or delete it."""
        with self._lock:
            self._waiting[name] = content

    def put_state(self, name: str, key: str, state: State) -> None:
        self.put(name, lambda: encode_tensors({k: np.asarray(v, order="C") for k, v in state.items()}, {"key": key}))

    def state(self, name: str, key: str) -> State:
        """Empty unless it was stored under this key. It can be learnt again, so a damaged one is no reason to stop."""
        if not self._path or not (self._path / name).exists():
            return {}
        try:
            tensors, facts = read_tensors(self._path / name)
        except InputError as error:
            _log.warning("%s; going on without it", error)
            return {}
        return tensors if facts.get("key") == key else {}

    def save(self, now: bool = False) -> None:
        """Unless told to, not so often that it slows the agent."""
        with self._lock:
            if not (self._path and self._waiting and (now or time.monotonic() >= self._next_save)):
                return
            began, waiting, self._waiting = time.monotonic(), self._waiting, {}
            for name, content in waiting.items():
                try:
                    write_whole(self._path / name, content()) if content else (self._path / name).unlink(True)
                except OSError as error:
                    self._waiting[name] = content
                    if self._last_error != (text := f"cannot write to {self._path}: {error.strerror}"):
                        self._last_error = text
                        _log.warning("%s", text)
            self._next_save = began + (time.monotonic() - began) / _TIME_SHARE
