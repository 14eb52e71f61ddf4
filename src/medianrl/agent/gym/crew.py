"""Worker processes that take work from one queue. Until one is ready, the thread that waits for a result plays.

That is the caller's thread, since an environment may need the main one.
"""

import logging
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing
from typing import Any

from medianrl.agent.gym.player import Player, Wave
from medianrl.agent.gym.worker import RemotePlayer
from medianrl.plugins import cause

# A job that is over by then is not worth starting processes for.
_HIRING_DELAY = 0.3


class _Share(Future[list[Wave]]):
    def __init__(self, bridge: Callable[["_Share"], None]) -> None:
        super().__init__()
        self._bridge = bridge

    def result(self, timeout: float | None = None) -> list[Wave]:
        self._bridge(self)
        return super().result(timeout)


class Crew:
    def __init__(self, local: Player, stopping: threading.Event) -> None:
        self._local, self._work, self._stopping = local, queue.SimpleQueue[Any](), stopping
        self._members: dict[threading.Thread, RemotePlayer] = {}
        self._complained, self._relieved = threading.Lock(), threading.Event()

    def __len__(self) -> int:
        return len(self._members)

    def add(self, player: RemotePlayer) -> None:
        thread = threading.Thread(target=self._serve, args=(player,), name="medianrl-player", daemon=True)
        thread.start()
        self._members[thread] = player

    def submit(self, *question: Any) -> Future[list[Wave]]:
        future = _Share(self._bridge)
        self._work.put((future, question))
        return future

    def _bridge(self, awaited: _Share) -> None:
        if self._relieved.is_set():  # playing here would hold the GIL, and keep the processes waiting for work
            self._local.close()
        while not (awaited.done() or self._relieved.is_set()):
            try:
                future, question = self._work.get_nowait()
            except queue.Empty:
                return
            future.set_result(self._local.play(*question))

    def _serve(self, player: RemotePlayer) -> None:
        with closing(player):
            try:
                if not self._stopping.wait(_HIRING_DELAY):
                    player.start()
                    self._relieved.set()
            except Exception as error:
                if not self._stopping.is_set() and self._complained.acquire(blocking=False):
                    one_core_only(error)
                return
            while (work := self._work.get()) and not self._stopping.is_set():
                future, question = work
                try:
                    future.set_result(player.play(*question))
                except BaseException as error:
                    future.set_exception(error)

    def close(self) -> None:
        self._stopping.set()
        for player in self._members.values():
            self._work.put(None)
            player.interrupt()
        self._local.close()
        for thread in self._members:
            thread.join()


def one_core_only(error: Exception) -> None:
    logging.getLogger("medianrl").warning("the environment runs in this process only: %s", cause(error))
