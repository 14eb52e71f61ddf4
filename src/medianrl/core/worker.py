"""Workers: other processes that open a service once, and then apply it to one item after another.

Services, items and results travel by cloudpickle, so lambdas and a script's classes work. `pool.py` schedules them.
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
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from typing import IO, Any

import cloudpickle

from medianrl.core.errors import InputError, cause

Service = Callable[[], AbstractContextManager[Callable[[Any], Any]]]
"""Opens what a worker keeps between items, and gives the function from an item to its result."""
IN_POOL = "MEDIANRL_POOL"
"""An environment variable that is set in a sweep's workers and in those on Ray."""
_GRACE_SECONDS = 5


def refuse_nesting() -> None:
    """Refuse to start workers in a worker, as a script that is its own plug-in would do without end."""
    if IN_POOL in os.environ:
        raise InputError('importing your module starts more workers; put that under if __name__ == "__main__"')


class WorkerError(RuntimeError):
    """A worker gave no result. The message is the cause."""


class WorkerLost(WorkerError):
    """The worker's process ended."""


class CallFailed(WorkerError):
    """An exception was raised, and the worker lives on. If it was an InputError, `refusal` is its message."""

    def __init__(self, message: str, refusal: str | None = None) -> None:
        super().__init__(message)
        self.refusal = refusal


class Worker(ABC):
    """The parent's end of a worker. One thread uses it, and any thread may interrupt it."""

    kind = "worker"

    def __init__(self, pickled_service: bytes) -> None:
        self._service, self.is_up = pickled_service, False

    def start(self) -> None:
        """Wait until the service is open, in a new process if the last one was lost."""
        self.request("open", self._service)
        self.is_up = True

    def request(self, method: str, *arguments: Any) -> Any:
        """Call a method of the worker's Responder. Raises WorkerError."""
        try:
            answer = self._exchange(_pickling(cloudpickle.dumps, (method, arguments)))
        except WorkerLost:
            self.is_up = False
            raise
        failure, result = _pickling(pickle.loads, answer)
        if failure:
            raise CallFailed(*failure)
        return result

    @abstractmethod
    def _exchange(self, request: bytes) -> bytes:
        """Get the answer of `Responder.respond`, or raise WorkerLost."""

    @abstractmethod
    def interrupt(self) -> None:
        """Make the request in progress and all later ones fail. Does not wait."""

    @abstractmethod
    def close(self) -> None:
        """Let the worker close its service, and end it."""


def _pickling(convert: Callable[[Any], Any], value: Any) -> Any:
    try:
        return convert(value)
    except Exception as error:  # whatever the user's objects raise
        raise CallFailed(cause(error)) from None


class Responder:
    """The worker's own end, which holds the open service."""

    def __init__(self) -> None:
        self._opened = ExitStack()

    def respond(self, request: bytes) -> bytes:
        try:
            method, arguments = pickle.loads(request)
            return bytes(cloudpickle.dumps((None, getattr(self, method)(*arguments))))
        except Exception as error:
            return pickle.dumps(((cause(error), str(error) if isinstance(error, InputError) else None), None))

    def open(self, pickled_service: bytes) -> None:
        self._function = self._opened.enter_context(pickle.loads(pickled_service)())

    def apply(self, item: Any) -> Any:
        return self._function(item)

    def ping(self) -> None:
        pass

    def close(self) -> None:
        self._opened.close()


class ProcessWorker(Worker):
    """A worker on this machine, with `variables` as defaults for its environment.

    The process is started afresh and never imports the user's script, which therefore needs no `__main__` guard. It
    ends when its input does, even if the parent was killed: a call in progress gets SystemExit, and the service closes.
    """

    def __init__(self, pickled_service: bytes, variables: Mapping[str, str] = {}, humble: bool = False) -> None:
        """A `humble` one has a low priority."""
        super().__init__(pickled_service)
        self._variables, self._humble, self._interrupted = variables, humble, False
        self._child: subprocess.Popen[bytes] | None = None

    def _exchange(self, request: bytes) -> bytes:
        child = self._child or self._spawn()
        assert child.stdin
        assert child.stdout
        try:
            _send(request, child.stdin)
            return bytes(pickle.load(child.stdout))
        except OSError, EOFError, ValueError, pickle.UnpicklingError:
            raise WorkerLost(_ending(self._reap())) from None

    def _spawn(self) -> subprocess.Popen[bytes]:
        self._child = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**self._variables, **os.environ, "PYTHONPATH": os.pathsep.join(each or "." for each in sys.path)},
            # Ctrl-C is for the parent. Linux ranks processes only within a session, so a humble one stays in ours.
            start_new_session=not self._humble,
            process_group=0 if self._humble else None,
        )
        if self._humble:
            import psutil  # other workers need not wait for it

            with suppress(psutil.Error):
                psutil.Process(self._child.pid).nice(getattr(psutil, "BELOW_NORMAL_PRIORITY_CLASS", 10))
        if self._interrupted:
            self.interrupt()
        return self._child

    def interrupt(self) -> None:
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
    """Send bytes as one pickle, so that a message that cannot be loaded leaves the stream in step."""
    stream.write(pickle.dumps(message))
    stream.flush()


def _serve(responder: Responder) -> None:
    """Respond on the main thread, while another thread watches for the end of the input."""
    source, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # what a function prints must not pass for an answer
    requests, orphaned = queue.SimpleQueue[bytes](), threading.Event()

    def listen() -> None:
        with suppress(EOFError, pickle.UnpicklingError):
            while True:
                requests.put(pickle.load(source))
        orphaned.set()
        requests.put(b"")
        _thread.interrupt_main()
        time.sleep(_GRACE_SECONDS)
        os._exit(1)

    signal.signal(signal.SIGINT, lambda number, frame: sys.exit() if orphaned.is_set() else None)
    threading.Thread(target=listen, daemon=True).start()
    try:
        with suppress(BrokenPipeError), answers:
            while (request := requests.get()) and not orphaned.is_set():
                _send(responder.respond(request), answers)
    finally:
        signal.signal(signal.SIGINT, signal.SIG_IGN)


if __name__ == "__main__":
    with closing(Responder()) as own_end:
        _serve(own_end)
