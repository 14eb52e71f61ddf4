"""A pool of workers on an existing Ray cluster. Ray itself is imported only when one is needed."""

import logging
import os
import socket
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NoReturn
from urllib.parse import urlsplit

import cloudpickle
import numpy as np

from medianrl.core.arrays import Ints, State
from medianrl.core.errors import AgentFailure, InputError, cause, require
from medianrl.core.messages import Replies, Request
from medianrl.core.pool import Pool
from medianrl.core.signals import keeping_handlers
from medianrl.core.source_files import own_digest, working_files
from medianrl.core.worker import (
    IN_POOL,
    CallFailed,
    Responder,
    Service,
    Worker,
    WorkerError,
    WorkerLost,
    refuse_nesting,
)
from medianrl.envs.catalogue import open_task
from medianrl.envs.task import Task
from medianrl.learners.base import Learner, merge, split
from medianrl.options.schema import PLUG_INS, Options
from medianrl.sampling.evaluation import open_sampler
from medianrl.transport.base import LocalTransport, Transport
from medianrl.transport.portable import FileCache, PortableOptions, portable_options

_ANSWER_SECONDS = 5
# HTTP/2's greeting and an empty SETTINGS frame. Any gRPC server answers with a frame of that type.
_GREETING, _SETTINGS = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0", b"\4"
_ATTEMPTS, _PATIENCE_SECONDS, _GRACE_SECONDS = 3, 30, 3

_lock, _users = threading.Lock(), 0
_log = logging.getLogger("medianrl")


def check_address(address: str) -> None:
    """Refuse an address where no cluster answers, which Ray itself would keep trying for many minutes."""
    refuse_nesting()
    if require("ray", "ray").is_initialized():
        return
    try:
        if address == "auto":  # it may name a cluster that has gone; Ray has no public way to ask
            address = require("ray._private.services", "ray").get_ray_address_from_environment(address, None)
        parts = urlsplit(address if "://" in address else f"ray://{address}")
        if parts.scheme != "ray" or not parts.hostname or not parts.port:
            raise ValueError
        with socket.create_connection((parts.hostname, parts.port), _ANSWER_SECONDS) as server:
            server.sendall(_GREETING)
            if server.recv(4)[3:] not in (_SETTINGS, b""):  # a server that wants TLS hangs up
                raise ConnectionError("another kind of server is there")
    except ValueError:
        raise InputError(f"ray: must be HOST:PORT, ray://HOST:PORT or auto, not {address!r:.100}") from None
    except OSError as error:
        raise InputError(f"ray: no cluster answers at {address}: {error.strerror or error}") from None


@contextmanager
def connected(address: str) -> Iterator[Any]:
    """The module `ray`, connected. A connection that the caller made is used as it is, and left open."""
    global _users
    check_address(address)
    ray = require("ray", "ray")
    with _lock:
        ours = _users > 0 or not ray.is_initialized()
        if ours and not _users:
            try:
                # Ray would give a tip on GPUs, and take over SIGTERM.
                with warnings.catch_warnings(action="ignore", category=FutureWarning), keeping_handlers():
                    ray.init(address, logging_level=logging.ERROR)
            except Exception as error:  # Ray has no one type for it
                ray.shutdown()
                raise InputError(f"ray: cannot join the cluster at {address}: {cause(error)}") from None
        _users += ours
    try:
        yield ray
    finally:
        with _lock:
            _users -= ours
            if ours and not _users:
                ray.shutdown()


class RayPool(Pool):
    """A pool of Ray actors, each of which gets the user's modules and then opens `service`."""

    def __init__(self, address: str, workers: int | None, service: Service) -> None:
        super().__init__(partial(_RayWorker, self, cloudpickle.dumps(service)), 0, _ATTEMPTS)
        self.digest, self._most, files = own_digest(), workers, working_files()
        with ExitStack() as on_error:
            self.ray = on_error.enter_context(connected(address))
            self.resize()
            self.new_actor = partial(self.ray.remote(num_cpus=1)(RayResponder).remote, self.ray.put(files))
            self._connection = on_error.pop_all()

    def resize(self) -> None:
        """By default ask for twice the CPUs that there are, as only waiting workers make an autoscaler add any."""
        self.size = self._most or max(2 * int(self.ray.cluster_resources().get("CPU", 0)), 2, self.size)

    def close(self) -> None:
        super().close()
        self._connection.close()


def raise_failure(item: Any, error: WorkerError) -> NoReturn:
    """An `on_failure` for training, which cannot go on without a result."""
    if isinstance(error, CallFailed):
        raise InputError(error.refusal or f"ray: in a worker: {error}")
    raise AgentFailure(f"a share of the episodes could not be played: {error}")


class RayResponder(Responder):
    """A worker's own end, on a node. The user's `files` can be imported there."""

    def __init__(self, files: dict[str, bytes]) -> None:
        super().__init__()
        os.environ[IN_POOL] = "1"
        folder = self._opened.enter_context(TemporaryDirectory(prefix="medianrl-"))
        for name, content in files.items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_bytes(content)
        sys.path.insert(0, folder)

    def digest(self) -> bytes:
        return own_digest()


class _RayWorker(Worker):
    kind = "Ray worker"

    def __init__(self, pool: RayPool, pickled_service: bytes) -> None:
        super().__init__(pickled_service)
        self._pool, self._interrupted = pool, Future[None]()
        self._actor: Any = None
        self._is_on_a_node = False
        self._client = pool.ray.util.client.ray.get_context()

    def start(self) -> None:
        self._pool.ray.util.client.ray.set_context(self._client)  # Ray Client may have a connection for each thread
        for _ in range(_ATTEMPTS):
            try:
                return self._start_actor()
            except CallFailed as error:
                raise InputError(f"ray: a worker cannot start: {error.refusal or error}") from None
            except WorkerLost as error:
                death = error
        raise AgentFailure(f"ray: workers die as they start; is medianrl installed on every node? {death}")

    def _start_actor(self) -> None:
        self.close()
        with _lock:  # the first actor exports the class for all
            self._actor = self._pool.new_actor()
        digest, self._is_on_a_node = self._result(self._actor.digest.remote()), True
        if digest != self._pool.digest:
            raise InputError("ray: a node has another version of medianrl; install the same on all")
        super().start()
        self._pool.resize()  # the worker may be on a new node

    def _exchange(self, request: bytes) -> bytes:
        # As bytes, since Ray would hand over read-only arrays, for which Numba compiles everything again.
        return self._result(self._actor.respond.remote(request))

    def _result(self, reference: Any) -> bytes:
        future, workers = reference.future(), self._pool.workers
        while not wait([future, self._interrupted], _PATIENCE_SECONDS, FIRST_COMPLETED).done:
            if self is workers[0] and not any(worker.is_up for worker in workers):
                _log.warning("waiting for a worker to start on the Ray cluster; it needs a free CPU")
        if self._interrupted.done():
            raise InterruptedError
        try:
            return bytes(future.result())
        except self._pool.ray.exceptions.RayError as death:
            _log.warning("lost a Ray worker; the others take over its work")
            raise WorkerLost(str(death).strip().rpartition("\n")[2][:200]) from None

    def interrupt(self) -> None:
        if not self._interrupted.done():
            self._interrupted.set_result(None)

    def close(self) -> None:
        if self._actor is not None:
            with suppress(ConnectionError):  # Ray Client has lost the cluster, which then ends the actor itself
                if self._is_on_a_node:
                    wait([self._actor.close.remote().future()], _GRACE_SECONDS)
                self._pool.ray.kill(self._actor)
        self._actor, self._is_on_a_node = None, False


class RayTransport(Transport):
    """Each worker runs the learner for a share of the agents. Their state is kept here, so none can be lost."""

    def __init__(self, options: Options, task: Task, learner: Learner) -> None:
        # The server's pieces stay here, and need not pickle.
        portable = portable_options(options.without((*PLUG_INS, "pre_aggregation", "init")), task, FileCache())
        self._pool = RayPool(options.ray or "", options.workers, partial(_learning, portable, learner))
        self._pinned = learner.plays_segments

    def ask(self, request: Request, agents: Ints, state: State) -> tuple[Replies, State]:
        parts = np.array_split(np.arange(len(agents)), min(self._pool.size, len(agents)))
        calls = ((request, *share) for share in split(agents, state, parts))
        return merge(list(self._pool.map(calls, raise_failure, pinned=self._pinned)), parts)

    def close(self) -> None:
        self._pool.close()


@contextmanager
def _learning(options: PortableOptions, learner: Learner) -> Iterator[Callable[[Any], tuple[Replies, State]]]:
    with (
        closing(open_task(options.restore())) as task,
        closing(LocalTransport(learner, open_sampler(task, 1))) as local,
    ):
        yield lambda call: local.ask(*call)
