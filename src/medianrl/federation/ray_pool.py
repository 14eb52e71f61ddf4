"""Workers on a Ray cluster that are replaced when they are lost.

Work goes only to a worker that is up. Ray's own restarts would hold it back for as long as the cluster has no room.
"""

import logging
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import cloudpickle

from medianrl.errors import AgentFailure, InputError
from medianrl.federation.ray_connection import connected
from medianrl.federation.ray_worker import Equipment, Service, Worker
from medianrl.source_files import own_digest, working_files

_ATTEMPTS, _PATIENCE_SECONDS, _GRACE_SECONDS = 3, 30, 3
_log = logging.getLogger("medianrl")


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
