"""Who is connected, and when a call is over. All of it runs on the server's event loop."""

import asyncio
import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

from medianrl.core.errors import NoQuorum
from medianrl.transport.grpc import wire

_TICK, _FIRST_NOTICE, _NOTICE_INTERVAL = 0.25, 1.0, 30.0
# Seconds for which late agents are not waited for, per second that they made a call wait. One deadline is free.
_PENALTY = 10
# Once a quorum of devices has answered, the others get this multiple of the time that took, and at least so long.
_GRACE, _LEAST_GRACE = 3, 2.0
_log = logging.getLogger("medianrl")


@dataclass
class Call:
    """A request to all agents, and the answers that it has had so far."""

    title: str
    body: bytes
    read: Callable[[int, bytes], bool]
    """Takes an agent's answer, at most once, and says whether it is valid. It may raise Malformed."""
    quorum: int
    deadline: float
    final: bool = False
    """Whether it is the last call, which need not wait out its deadline when too many answers were invalid."""
    body_for: Callable[[int], bytes | None] = lambda agent: None
    """What an agent gets in place of `body`."""
    hurry_after: int = 0
    """In a fleet of devices, which answer at once: after so many answers, the others have little time left."""
    unasked: set[int] = field(default_factory=set)
    company: int = 0
    """It waits until so many agents are connected, whether they are asked or not."""
    id: int = 0
    answered: set[int] = field(default_factory=set)
    valid: int = 0


class Attendance:
    """Tracks which agents are connected, and which of them a call waits for.

    An agent that misses a deadline is not waited for until it answers in time or reconnects. Even then it must wait
    out a penalty, which all late agents share, so that taking turns at being late gains nothing.
    """

    def __init__(self, awaited: Collection[int], patience: float, longest: int) -> None:
        self.present: dict[int, Any] = {}
        """Each connected agent's one stream."""
        self._awaited, self._waiting_for = set(awaited), set[int]()
        self._missed: dict[int, bool] = {}
        """The agents that missed a deadline, and whether each has since answered in time or reconnected."""
        self._resting: set[int] = set()
        """The agents that answered late, and sit out the open call unless the quorum needs them."""
        self._asked_at: dict[int, float] = {}
        self._penalty_ends, self._last_awaited = -math.inf, 0.0
        self._patience, self._longest = patience, longest
        self._call: Call | None = None
        self._last_id, self._opened, self._wake = 0, asyncio.Event(), asyncio.Event()
        self._without_quorum, self._next_notice = 0.0, min(_FIRST_NOTICE, patience / 2)
        self._log_counts, self._discarded = Counter[tuple[int, str, str]](), Counter[str]()
        self.last_heard: dict[int, float] = {}
        """When each agent last joined or answered, by the wall clock."""
        self.strays = Counter[int]()
        """Each agent's discarded messages."""

    @property
    def lacks_quorum(self) -> bool:
        return self._without_quorum > 0

    def devices(self) -> int:
        """How many of the connected agents are always on."""
        return sum(stream.always_on for stream in list(self.present.values()))

    def log(self, agent: int, event: str, detail: str = "", level: int = logging.WARNING, kind: str = "") -> None:
        """Log the 1st, 10th, 100th, ... event of each `kind`, so that no agent can fill the log."""
        self._log_counts[agent, event, kind] = count = self._log_counts[agent, event, kind] + 1
        if str(count).rstrip("0") == "1":
            who = f"agent {agent}" if agent >= 0 else "a stranger"
            _log.log(level, "%s %s%s%s", who, event, detail and f": {detail}", f" ({count:,} times)" * (count > 1))

    def discard(self, agent: int, reason: str) -> None:
        self._discarded[reason] += 1
        self.strays[agent] += 1
        self.log(agent, f"had a message dropped as {reason}")

    def expect(self, agent: int) -> None:
        """Wait for this agent from now on, or once the penalty is over if it has missed a deadline."""
        self._resting.discard(agent)
        self._asked_at.pop(agent, None)
        if agent in self._missed and time.monotonic() < self._penalty_ends:
            self._missed[agent] = True
            return
        self._missed.pop(agent, None)
        self._awaited.add(agent)
        if self._call and agent not in self._call.answered and agent not in self._call.unasked:
            self._waiting_for.add(agent)

    def excuse(self, agent: int) -> None:
        """Stop waiting for this agent."""
        self._missed.pop(agent, None)
        self._awaited.discard(agent)
        self._waiting_for.discard(agent)

    async def next_call(self, agent: int) -> Call:
        while not self._call or agent in self._call.answered or agent in self._call.unasked or agent in self._resting:
            await self._opened.wait()
        self._asked_at[agent] = time.monotonic()
        return self._call

    def _open(self) -> None:
        """Offer the call to every agent that has yet to answer it."""
        self._resting.clear()
        self._opened.set()
        self._opened = asyncio.Event()

    def receive(self, agent: int, call: Call, body: bytes) -> None:
        """Take an agent's answer to `call`, which may be over by now."""
        took, self.last_heard[agent] = time.monotonic() - self._asked_at.pop(agent), time.time()
        if agent in self._missed:
            self._missed[agent] = took <= call.deadline
        if call is not self._call or agent in call.answered:
            if agent not in self._waiting_for:  # if it began the open call now, it would stay behind the others
                self._resting.add(agent)
            return self.discard(agent, "repeated" if agent in call.answered else "late")
        call.answered.add(agent)
        if agent in self._waiting_for:
            self._waiting_for.remove(agent)
            self._last_awaited = time.monotonic()
        if len(body) > self._longest:
            self.discard(agent, "oversized")
        else:
            try:
                call.valid += call.read(agent, body)
            except wire.Malformed:
                self.discard(agent, "malformed")
        if not self._waiting_for:
            self._wake.set()

    async def broadcast(self, call: Call, on_tick: Callable[[], None]) -> Counter[str]:
        """Offer the call to every agent, and wait until it is over. `on_tick` runs a few times a second.

        Returns the number of messages discarded since the last call, by reason.
        """
        self._last_id = call.id = self._last_id + 1
        on_tick()
        while len(self.present) < call.company:
            await asyncio.sleep(_TICK / 5)
            self._lack_quorum(call, _TICK / 5)
            on_tick()
        for agent in [agent for agent, recovered in self._missed.items() if recovered and agent not in self._asked_at]:
            self.expect(agent)
        self._call, self._waiting_for, self._last_awaited = call, self._awaited - call.unasked, time.monotonic()
        self._open()
        try:
            await self._wait(call, on_tick)
        finally:
            if self._call is call:  # the next may have begun, if this one was given up
                self._call = None
        if self._waiting_for:
            now = time.monotonic()
            in_vain = min(now - self._last_awaited, call.deadline)
            self._penalty_ends = max(self._penalty_ends, now - _PENALTY * call.deadline) + _PENALTY * in_vain
        for agent in sorted(self._waiting_for):
            self.log(agent, "missed a deadline", call.title)
            self.excuse(agent)
            self._missed[agent] = False
        discarded, self._discarded = self._discarded, Counter()
        return discarded

    async def _wait(self, call: Call, on_tick: Callable[[], None]) -> None:
        """Wait until there is a quorum, and every awaited agent has answered or the deadline has passed.

        The deadline starts once a quorum is connected, and again if a quorum answers only after it. Otherwise the
        first agents to arrive would shut out the rest. Invalid answers count towards the quorum only if too few agents
        are left or half the patience is spent. Otherwise liars could shut out slow honest agents.
        """
        closes, overdue, quorate, now, hurried = None, False, False, time.monotonic(), False
        while call.valid < call.quorum or self._waiting_for:
            if call.hurry_after and 2 * self.devices() > len(self.present):  # no device waits for another
                for agent in self._waiting_for - self.present.keys():
                    self.excuse(agent)
                if call.valid >= call.quorum and not self._waiting_for:
                    break
                if closes is not None and not hurried and len(call.answered) >= call.hurry_after:
                    took = now - (closes - call.deadline)
                    closes, hurried = min(closes, now + max(_GRACE * took, _LEAST_GRACE)), True
            possible = call.valid + len(self.present.keys() - call.answered)
            hopeless = possible < call.quorum or self._without_quorum >= self._patience / 2
            quorate = quorate or (len(call.answered) if hopeless else call.valid) >= call.quorum
            if quorate and call.final and not self._waiting_for:
                break
            if (closes is None and (quorate or possible >= call.quorum)) or (overdue and quorate):
                closes, overdue = now + call.deadline, False
            if closes is not None and now >= closes:
                if quorate:
                    break
                overdue = True
            if self._resting and (overdue or not self._waiting_for):  # the quorum needs them
                self._open()
            self._wake.clear()
            alarm = asyncio.get_running_loop().call_later(
                _TICK if closes is None or overdue else min(_TICK, closes - now), self._wake.set
            )
            await self._wake.wait()
            alarm.cancel()
            before, now = now, time.monotonic()
            if call.valid < call.quorum and (overdue or possible < call.quorum):
                self._lack_quorum(call, now - before)
            if now - before > _TICK / 2:
                on_tick()
        if call.valid >= call.quorum:
            self._without_quorum, self._next_notice = 0.0, min(_FIRST_NOTICE, self._patience / 2)

    def _lack_quorum(self, call: Call, seconds: float) -> None:
        """Count `seconds` without a quorum: warn now and then, and raise NoQuorum when the patience is spent."""
        self._without_quorum += seconds
        needed = call.quorum or call.company
        state = f"{call.valid} valid reports of the {needed} needed, and {len(self.present)} agents connected"
        if self._without_quorum >= self._patience:
            raise NoQuorum(f"no quorum for {self._patience:g} s, in {call.title}: {state}")
        if self._without_quorum >= self._next_notice:
            self._next_notice += _NOTICE_INTERVAL
            limit = f", up to {self._patience - self._without_quorum:.0f} s more" * (self._patience < math.inf)
            _log.warning("%s waits for a quorum%s: %s", call.title, limit, state)
