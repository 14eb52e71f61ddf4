"""Who is connected, and when a call is over. It all runs on the hub's event loop."""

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
# For each second spent waiting in vain, those who missed a deadline go unawaited for so many. One deadline is free.
_PENALTY = 10
_log = logging.getLogger("medianrl")


@dataclass
class Call:
    title: str
    body: bytes
    read: Callable[[int, bytes], bool]
    """Takes an agent's answer, at most once, and says whether it is valid. It may raise Malformed."""
    quorum: int
    deadline: float
    final: bool = False
    """No call follows, so it need not wait out its deadline when too many answers were invalid."""
    id: int = 0
    answered: set[int] = field(default_factory=set)
    valid: int = 0


class Attendance:
    """A call waits for the awaited agents. One that misses a deadline is not awaited until it is prompt or reconnects.

    Even then it must wait out the penalty, which all share, so that taking turns at being late gains nothing.
    """

    def __init__(self, awaited: Collection[int], patience: float, longest: int) -> None:
        self.present: dict[int, Any] = {}
        """Each connected agent's one stream."""
        self._awaited, self._waiting_for = set(awaited), set[int]()
        self._missed: dict[int, bool] = {}
        """Those that are not awaited for having missed a deadline, and whether each has since shown itself fit."""
        self._asked_at, self._resting, self._penalty_ends, self._last_awaited = (
            dict[int, float](),
            set[int](),
            -math.inf,
            0.0,
        )
        self._patience, self._longest = patience, longest
        self._call: Call | None = None
        self._last_id, self._opened, self._complete = 0, asyncio.Event(), asyncio.Event()
        self._short_for, self._next_notice = 0.0, min(_FIRST_NOTICE, patience / 2)
        self._told, self._discarded = Counter[tuple[int, str, str]](), Counter[str]()

    def log(self, agent: int, event: str, detail: str = "", level: int = logging.WARNING, kind: str = "") -> None:
        """The first of its `kind`, the tenth, the hundredth and so on, so that no agent can fill the log."""
        self._told[agent, event, kind] = count = self._told[agent, event, kind] + 1
        if str(count).rstrip("0") == "1":
            who = f"agent {agent}" if agent >= 0 else "a stranger"
            _log.log(level, "%s %s%s%s", who, event, detail and f": {detail}", f" ({count:,} times)" * (count > 1))

    def discard(self, agent: int, reason: str) -> None:
        self._discarded[reason] += 1
        self.log(agent, f"had a message dropped as {reason}")

    def expect(self, agent: int) -> None:
        """It has connected, or is otherwise ready for a call."""
        self._resting.discard(agent)
        self._asked_at.pop(agent, None)
        if agent in self._missed and time.monotonic() < self._penalty_ends:
            self._missed[agent] = True
            return
        self._missed.pop(agent, None)
        self._awaited.add(agent)
        if self._call and agent not in self._call.answered:
            self._waiting_for.add(agent)

    def excuse(self, agent: int) -> None:
        self._missed.pop(agent, None)
        self._awaited.discard(agent)
        self._waiting_for.discard(agent)

    async def next_call(self, agent: int) -> Call:
        while not self._call or agent in self._call.answered or agent in self._resting:
            await self._opened.wait()
        self._asked_at[agent] = time.monotonic()
        return self._call

    def _open(self) -> None:
        """To all who have yet to answer."""
        self._resting.clear()
        self._opened.set()
        self._opened = asyncio.Event()

    def receive(self, agent: int, call: Call, body: bytes) -> None:
        """Its answer to `call`, which may be over."""
        took = time.monotonic() - self._asked_at.pop(agent)
        if agent in self._missed:
            self._missed[agent] = took <= call.deadline
        if call is not self._call or agent in call.answered:
            self._resting.add(agent)  # if it began the open call now, it would stay behind the others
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
            self._complete.set()

    async def broadcast(self, call: Call, patrol: Callable[[], None]) -> Counter[str]:
        """Returns the messages discarded since the last call. `patrol` runs a few times a second."""
        self._last_id = call.id = self._last_id + 1
        patrol()
        for agent in [agent for agent, fit in self._missed.items() if fit and agent not in self._asked_at]:
            self.expect(agent)
        self._call, self._waiting_for, self._last_awaited = call, set(self._awaited), time.monotonic()
        self._open()
        try:
            await self._wait(call, patrol)
        finally:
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

    async def _wait(self, call: Call, patrol: Callable[[], None]) -> None:
        """The clock starts once a quorum is connected, and again if a quorum answers only after the deadline.

        Without that, the first to arrive would close the round on the rest. Invalid answers stand in for valid ones
        only if too few agents are left or half the patience is spent, or liars could close it on the slow and honest.
        """
        closes, overdue, quorate, now = None, False, False, time.monotonic()
        while call.valid < call.quorum or self._waiting_for:
            possible = call.valid + len(self.present.keys() - call.answered)
            hopeless = possible < call.quorum or self._short_for >= self._patience / 2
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
            self._complete.clear()
            alarm = asyncio.get_running_loop().call_later(
                _TICK if closes is None or overdue else min(_TICK, closes - now), self._complete.set
            )
            await self._complete.wait()
            alarm.cancel()
            before, now = now, time.monotonic()
            if call.valid < call.quorum and (overdue or possible < call.quorum):
                self._fall_short(call, now - before)
            if now - before > _TICK / 2:
                patrol()
        if call.valid >= call.quorum:
            self._short_for, self._next_notice = 0.0, min(_FIRST_NOTICE, self._patience / 2)

    def _fall_short(self, call: Call, seconds: float) -> None:
        self._short_for += seconds
        state = f"{call.valid} valid reports of the {call.quorum} needed, and {len(self.present)} agents connected"
        if self._short_for >= self._patience:
            raise NoQuorum(f"no quorum for {self._patience:g} s, in {call.title}: {state}")
        if self._short_for >= self._next_notice:
            self._next_notice += _NOTICE_INTERVAL
            _log.warning(
                "%s waits for a quorum, up to %.0f s more: %s", call.title, self._patience - self._short_for, state
            )
