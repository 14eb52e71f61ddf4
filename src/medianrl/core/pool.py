"""A process that answers calls, for work that holds the GIL or may crash.

It is started afresh and never imports the user's script, so that needs no `__main__` guard; lambdas and closures travel
by value. It ends when its input does, even if the parent was killed: a call in progress gets SystemExit, and `atexit`
functions run. What is to last from call to call is kept in a module's variables.
"""

import _thread
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Executor, Future
from contextlib import suppress
from itertools import islice
from typing import IO, Any, TypeVar, cast

import cloudpickle

from medianrl.core.errors import InputError, cause

Result = TypeVar("Result")
_GRACE_SECONDS = 5
IN_POOL = "MEDIANRL_POOL"
"""Set in a sweep's workers and in those on Ray."""
Item = TypeVar("Item")
# Results held per thread. The threads wait for each other after so many.
_BATCH = 32


def refuse_nesting() -> None:
    """A script that is its own plug-in would start workers in every worker, without end."""
    if IN_POOL in os.environ:
        raise InputError('importing your module starts more workers; put that under if __name__ == "__main__"')


class CallFailed(RuntimeError):
    """The function raised, and the process lives on. The message is the cause."""


class Process:
    """Starts on its first call, and again on the call after a crash. One thread calls; any may interrupt."""

    def __init__(self, variables: Mapping[str, str] = {}) -> None:
        """`variables` are defaults for its environment."""
        self._variables, self._interrupted = variables, False
        self._child: subprocess.Popen[bytes] | None = None

    def call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Raises CallFailed, or ChildProcessError if the process ended."""
        question, child = cloudpickle.dumps((function, arguments)), self._child or self._start()
        assert child.stdin
        assert child.stdout
        try:
            _send(question, child.stdin)
            answer = pickle.load(child.stdout)
        except (OSError, EOFError, ValueError, pickle.UnpicklingError):
            raise ChildProcessError(_ending(self._reap())) from None
        failure, result = pickle.loads(answer)
        if failure:
            raise CallFailed(failure)
        return cast(Result, result)

    def _start(self) -> subprocess.Popen[bytes]:
        self._child = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**self._variables, **os.environ, "PYTHONPATH": os.pathsep.join(each or "." for each in sys.path)},
            start_new_session=True,  # Ctrl-C is for the parent
        )
        if self._interrupted:
            self.interrupt()
        return self._child

    def interrupt(self) -> None:
        """Make the process end, without waiting for it. The call in progress and all later ones fail."""
        self._interrupted = True
        if child := self._child:
            _hang_up(child)

    def close(self) -> None:
        self._interrupted = True
        self._reap()

    def _reap(self) -> int:
        child, self._child = self._child, None
        if not child:
            return 0
        _hang_up(child)
        with child, suppress(subprocess.TimeoutExpired):
            try:
                child.wait(_GRACE_SECONDS)
            finally:
                child.kill()
        return child.returncode


def _hang_up(child: subprocess.Popen[bytes]) -> None:
    assert child.stdin
    with suppress(OSError):
        child.stdin.close()


def _ending(status: int) -> str:
    if status >= 0:
        return f"its process ended with status {status}"
    return f"its process was ended by signal {-status} ({signal.strsignal(-status)})"


def _send(message: bytes, stream: IO[bytes]) -> None:
    """Pickled twice, so that a message that cannot be loaded leaves the stream in step."""
    stream.write(pickle.dumps(message))
    stream.flush()


def _answer(question: bytes) -> bytes:
    try:
        function, arguments = pickle.loads(question)
        return cast(bytes, cloudpickle.dumps((None, function(*arguments))))
    except Exception as error:
        return pickle.dumps((cause(error), None))


def _serve() -> None:
    source, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # what a function prints must not pass for an answer
    questions, orphaned = queue.SimpleQueue[bytes](), threading.Event()

    def listen() -> None:
        with suppress(EOFError, pickle.UnpicklingError):
            while True:
                questions.put(pickle.load(source))
        orphaned.set()
        questions.put(b"")
        _thread.interrupt_main()
        time.sleep(_GRACE_SECONDS)
        os._exit(1)

    signal.signal(signal.SIGINT, lambda number, frame: sys.exit() if orphaned.is_set() else None)
    threading.Thread(target=listen, daemon=True).start()
    try:
        with suppress(BrokenPipeError), answers:
            while (question := questions.get()) and not orphaned.is_set():
                _send(_answer(question), answers)
    finally:
        signal.signal(signal.SIGINT, signal.SIG_IGN)


if __name__ == "__main__":
    _serve()


def in_order(submissions: Iterable[Future[Result]], ahead: int) -> Iterator[Result]:
    """The results of lazily submitted work, of which at most `ahead` wait at a time."""
    running: deque[Future[Result]] = deque()
    for future in submissions:
        running.append(future)
        if len(running) > ahead:
            yield running.popleft().result()
    while running:
        yield running.popleft().result()


def shared_out(work: Callable[[Item], Result], items: Iterable[Item], pool: Executor, helpers: int) -> Iterator[Result]:
    """`map`, by this thread and `helpers` of the pool's. Taking part spares it the wait for a thread to wake."""
    source = iter(items)
    while batch := list(islice(source, _BATCH * (helpers + 1))):
        yield from _share_batch(work, batch, pool, helpers)


def _share_batch(work: Callable[[Item], Result], batch: list[Item], pool: Executor, helpers: int) -> list[Result]:
    waiting, results = enumerate(batch), {}

    def take_turns() -> None:
        try:
            for index, item in waiting:
                results[index] = work(item)
        finally:  # after an error or an interrupt, the others start nothing more
            deque(waiting, 0)

    futures = [pool.submit(take_turns) for _ in range(min(helpers, len(batch) - 1))]
    take_turns()
    for future in futures:
        if not future.cancel():
            future.result()
    return [results[index] for index in range(len(batch))]
