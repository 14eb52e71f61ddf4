"""Joining an existing Ray cluster for as long as it is needed."""

import logging
import os
import socket
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import cloudpickle

from medianrl.core.arrays import Ints
from medianrl.core.errors import AgentFailure, InputError, cause, require
from medianrl.core.pool import IN_POOL, refuse_nesting
from medianrl.core.signals import keeping_handlers
from medianrl.core.source_files import own_digest, working_files
from medianrl.envs.catalogue import open_task
from medianrl.envs.task import Task
from medianrl.options.schema import Options
from medianrl.sampling.evaluation import open_simulator
from medianrl.sampling.sampler import GROUP_LIMIT, Blocks, Job, Played
from medianrl.transport.parcel import Packer, Parcel

_ANSWER_SECONDS = 5
# HTTP/2's greeting and an empty SETTINGS frame. Any gRPC server answers with a frame of that type.
_GREETING, _SETTINGS = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0", b"\4"

_lock, _users = threading.Lock(), 0
Service = Callable[[], AbstractContextManager[Callable[[Any], Any]]]
"""Opens whatever a worker keeps, and gives the function that answers its questions."""
_ATTEMPTS, _PATIENCE_SECONDS, _GRACE_SECONDS = 3, 30, 3
_log = logging.getLogger("medianrl")


def check_address(address: str) -> None:
    """Ray itself would keep trying for many minutes."""
    refuse_nesting()
    if require("ray", "ray").is_initialized():
        return
    try:
        if address == "auto":  # it may name a cluster that has gone; Ray has no public way to ask
            address = require("ray._private.services", "ray").get_ray_address_from_environment(address, None)
        parts = urlsplit(address if "://" in address else f"ray://{address}")
        if parts.scheme != "ray" or not parts.hostname or not parts.port:
            raise ValueError
        with socket.create_connection((parts.hostname, parts.port), _ANSWER_SECONDS) as link:
            link.sendall(_GREETING)
            if link.recv(4)[3:] not in (_SETTINGS, b""):  # a server that wants TLS hangs up
                raise ConnectionError("another kind of server is there")
    except ValueError:
        raise InputError(f"ray: must be HOST:PORT, ray://HOST:PORT or auto, not {address!r:.100}") from None
    except OSError as error:
        raise InputError(f"ray: no cluster answers at {address}: {error.strerror or error}") from None


@contextmanager
def connected(address: str) -> Iterator[Any]:
    """Gives the module `ray`. A connection that the caller made is used as it is, and left open."""
    global _users
    check_address(address)
    ray = require("ray", "ray")
    with _lock:
        ours = _users > 0 or not ray.is_initialized()
        if ours and not _users:
            try:
                # It would give a tip on GPUs, and take over SIGTERM.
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


class Equipment(NamedTuple):
    digest: bytes
    """Of the driver's medianrl."""
    files: dict[str, bytes]
    service: bytes
    """Pickled, since it may need the files."""


class Worker:
    """Its methods give an error's message and an answer, of which one is None."""

    def __init__(self) -> None:
        self._held = ExitStack()

    def start(self, equipment: Equipment) -> tuple[str | None, None]:
        if equipment.digest != own_digest():
            return "ray: a node has another version of medianrl; install the same on all", None
        os.environ[IN_POOL] = "1"
        try:
            folder = self._held.enter_context(TemporaryDirectory(prefix="medianrl-"))
            for name, content in equipment.files.items():
                Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, name).write_bytes(content)
            sys.path.insert(0, folder)
            self._answer = self._held.enter_context(cloudpickle.loads(equipment.service)())
        except Exception as error:
            return f"ray: a worker cannot start: {error if isinstance(error, InputError) else cause(error)}", None
        return None, None

    def ping(self) -> tuple[None, None]:
        return None, None

    def call(self, question: bytes) -> tuple[str | None, bytes | None]:
        """Pickled here, since Ray would hand over read-only arrays, for which Numba compiles everything again."""
        try:
            return None, cloudpickle.dumps(self._answer(cloudpickle.loads(question)))
        except Exception as error:
            return str(error) if isinstance(error, InputError) else f"ray: in a worker: {cause(error)}", None

    def close(self) -> None:
        self._held.close()


class Lost(NamedTuple):
    """In place of the answer to a question that every worker died on."""

    cause: str


class _Question(NamedTuple):
    number: int
    pickled: bytes
    deaths: int = 0


@dataclass
class _Member:
    actor: Any
    false_starts: int
    """Its predecessors that died before they were up."""
    is_up: bool = False
    question: _Question | None = None


class RayPool:
    def __init__(self, address: str, workers: int | None, service: Service) -> None:
        """Each worker starts when there is work for it."""
        equipment = Equipment(own_digest(), working_files(), cloudpickle.dumps(service))
        with ExitStack() as on_error:
            self._ray = ray = on_error.enter_context(connected(address))
            self._workers, self.size = workers, 0
            self._resize()
            self._equipment, self._actors = ray.put(equipment), ray.remote(num_cpus=1)(Worker)
            self._connection = on_error.pop_all()
        self._idle: list[_Member] = []
        self._busy: dict[Any, _Member] = {}

    def _resize(self) -> None:
        """By default it asks for twice the CPUs that there are, as only waiting workers make an autoscaler add any."""
        self.size = self._workers or max(2 * int(self._ray.cluster_resources().get("CPU", 0)), 2, self.size)

    def answers(self, questions: Iterable[Any]) -> Iterator[tuple[int, Any]]:
        """Each question's index and answer, as they come."""
        for member in self._busy.values():  # of a caller that did not wait
            member.question = None
        fresh = (_Question(number, cloudpickle.dumps(each)) for number, each in enumerate(questions))
        waiting, running = deque[_Question](), 0
        while True:
            waiting += islice(fresh, self.size - running - len(waiting))
            if not waiting and not running:
                return
            while len(self._idle) + len(self._busy) < running + len(waiting):
                self._hire(0)
            while waiting and self._idle:
                member, running = self._idle.pop(), running + 1
                member.question = waiting.popleft()
                self._busy[member.actor.call.remote(member.question.pickled)] = member
            question, answer = self._next_reply()
            if question:
                running -= 1
                if not isinstance(answer, Lost):
                    yield question.number, cloudpickle.loads(answer)
                elif question.deaths + 1 < _ATTEMPTS:
                    waiting.appendleft(question._replace(deaths=question.deaths + 1))
                else:
                    yield question.number, Lost(f"its Ray worker died {_ATTEMPTS} times: {answer.cause}")

    def _hire(self, false_starts: int) -> None:
        actor = self._actors.remote()
        self._busy[actor.start.remote(self._equipment)] = _Member(actor, false_starts)

    def _next_reply(self) -> tuple[_Question | None, Any]:
        while not (ready := self._ray.wait(list(self._busy), timeout=_PATIENCE_SECONDS)[0]):
            if not any(member.is_up for member in self._busy.values()):
                _log.warning("waiting for a worker to start on the Ray cluster; it needs a free CPU")
        member = self._busy.pop(ready[0])
        question, member.question = member.question, None
        try:
            error, answer = self._ray.get(ready[0])
        except self._ray.exceptions.RayError as death:
            return question, self._replace(member, str(death).strip().rpartition("\n")[2][:200])
        if not member.is_up:  # it may be on a new node
            self._resize()
        member.is_up = True
        self._idle.append(member)
        if error:
            raise InputError(error)
        return question, answer

    def _replace(self, member: _Member, cause: str) -> Lost:
        self._ray.kill(member.actor)
        false_starts = 0 if member.is_up else member.false_starts + 1
        if false_starts == _ATTEMPTS:
            raise AgentFailure(f"ray: workers die as they start; is medianrl installed on every node? {cause}")
        _log.warning("lost a Ray worker; the others take over its work")
        self._hire(false_starts)
        while self._idle:  # they may have gone with the same node, and must not use up a question's attempts
            other = self._idle.pop()
            self._busy[other.actor.ping.remote()] = other
        return Lost(cause)

    def close(self) -> None:
        members, self._idle, self._busy = [*self._idle, *self._busy.values()], [], {}
        with self._connection:
            if closing := [member.actor.close.remote() for member in members if member.is_up]:
                self._ray.wait(closing, num_returns=len(closing), timeout=_GRACE_SECONDS)
            for member in members:
                self._ray.kill(member.actor)


class RaySimulator:
    def __init__(self, task: Task, address: str, options: Options) -> None:
        # The server's pieces stay here, and need not pickle.
        parcel = Packer()(options.model_copy(update=dict.fromkeys(("aggregator", "attack", "init"))), task)
        self._pool = RayPool(address, options.workers, partial(_playing, parcel))

    def play(self, job: Job) -> Iterator[Played]:
        blocks = Blocks(job.agents, job.episodes, lane_bytes=1, workers=self._pool.size)  # the largest that are even
        early, following = dict[int, list[Played]](), 0
        for index, answer in self._pool.answers(_jobs(job, groups) for groups in blocks):
            if isinstance(answer, Lost):
                raise AgentFailure(f"a share of the episodes could not be played: {answer.cause}")
            early[index] = answer
            while following in early:
                yield from early.pop(following)
                following += 1

    def close(self) -> None:
        self._pool.close()


def _jobs(job: Job, groups: Ints) -> list[Job]:
    """Jobs that a simulator cuts into just these groups."""
    if len(job.episodes) <= GROUP_LIMIT:
        return [_part(job, groups[:, 0].copy(), job.episodes)]
    return [_part(job, row[:1], range(row[1], row[1] + row[2])) for row in groups]


def _part(job: Job, agents: Ints, episodes: range) -> Job:
    """What a job holds for each agent goes with that agent."""
    critics = job.critics and job.critics._replace(weights=job.critics.weights[job.agents.searchsorted(agents)])
    return job._replace(agents=agents, episodes=episodes, critics=critics)


@contextmanager
def _playing(parcel: Parcel) -> Iterator[Callable[[list[Job]], list[Played]]]:
    with closing(open_task(parcel.unpack())) as task, closing(open_simulator(task, 1)) as simulator:
        yield lambda jobs: [played for job in jobs for played in simulator.play(job)]
