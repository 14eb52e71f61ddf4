"""What a server sees to beside its rounds: its status, requests to roll back, and changes of its members."""

import logging
import math
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from medianrl.algorithms.defence import build_defence
from medianrl.algorithms.guard import is_holding, rollbacks_of, rolled_back, version_of
from medianrl.core.errors import InputError, printable
from medianrl.core.messages import EXCUSES
from medianrl.models.model import Model
from medianrl.storage import layout
from medianrl.storage.agent_log import AgentRows
from medianrl.storage.checkpoint import Progress
from medianrl.storage.history import History
from medianrl.storage.status_file import AgentStatus, Process, ServerStatus, read_rollback, read_status, write_status
from medianrl.storage.versions import read_version
from medianrl.storage.writer import RunWriter
from medianrl.training.plan import Plan
from medianrl.transport.base import Roll, Transport

_LOOK_SECONDS, _STATUS_SECONDS = 0.1, 1.0
_log = logging.getLogger("medianrl")


class Overtaken(Exception):
    """The open round is given up, since the policy or the members are about to change."""


def with_version(folder: Path, model: Model, progress: Progress, version: int) -> Progress:
    policy = read_version(folder, version)
    if policy.model.shapes != model.shapes:
        raise InputError(f"to: the stored policy of round {version} has other layers than the run's")
    return progress._replace(server=rolled_back(progress.server, policy.params, policy.scaling, version))


class Oversight:
    """It does nothing for simulated agents."""

    def __init__(self, plan: Plan, transport: Transport, progress: Progress, writer: RunWriter | None) -> None:
        self._plan, self._transport, self._progress, self._writer = plan, transport, progress, writer
        self._is_served = transport.roll() is not None
        self._folder = writer.folder if writer and self._is_served else None
        self._members: tuple[int, frozenset[int]] | None = None
        self._next_look = self._next_status = 0.0
        self._status, self._strays = ServerStatus(), dict[int, int]()
        if self._folder:
            with suppress(InputError):  # only some counts are lost
                self._status = read_status(self._folder)
            self._status.process = Process.of()
        transport.meanwhile = self._meanwhile

    def _meanwhile(self) -> None:
        if roll := self._look():
            if self._writer:  # the next round may be long in coming
                self._writer.save(self._progress)
            self._report(roll)
            if self._has_changed(roll) or self._is_asked():
                self._next_look = 0.0
                raise Overtaken

    def _look(self) -> Roll | None:
        if not self._is_served or time.monotonic() < self._next_look:
            return None
        self._next_look = time.monotonic() + _LOOK_SECONDS
        return self._transport.roll()

    def _has_changed(self, roll: Roll) -> bool:
        return self._plan.options.forever and (roll.size, roll.shut_out) != self._members

    def _is_asked(self) -> bool:
        return bool(self._folder and (self._folder / layout.ROLLBACK).exists())

    def between_rounds(self, progress: Progress, history: History) -> tuple[Plan, Progress]:
        if roll := self._look():
            if self._has_changed(roll):
                progress = self._admit(roll, progress, history)
            self._progress = progress
            if self._is_asked():
                progress = self._roll_back(roll)
            self._report(roll)
        if history.is_overlong:
            self._refit(progress, history)
        self._progress = progress
        return self._plan, progress

    def _refit(self, progress: Progress, history: History) -> None:
        history.refit(self._plan.options)
        if self._writer:
            self._writer.refit(self._plan.options.agents, progress, history)

    def _admit(self, roll: Roll, progress: Progress, history: History) -> Progress:
        """The quorum and the liars to prepare for follow the number of members."""
        plan, is_news, self._members = self._plan, self._members is not None, (roll.size, roll.shut_out)
        size = max(plan.options.agents, roll.size)
        out, options = roll.shut_out.union(range(roll.size, size)), plan.options.model_copy(update={"agents": size})
        try:
            defence = build_defence(options, size - len(out), shut_out=len(out))
        except InputError as error:
            _log.warning("%s; so the agents that are shut out still count as absent", error)
            defence = build_defence(options, size)
        plan.algorithm.defence, self._plan = defence, replace(plan, options=options, shut_out=out)
        progress = progress._replace(server=progress.server._replace(rule=defence.refitted(progress.server.rule, out)))
        if size > plan.options.agents:
            self._refit(progress, history)
        if is_news:
            _log.info("the fleet now has %d agents, and a quorum of %d", size - len(out), defence.quorum)
        return progress

    def _roll_back(self, roll: Roll) -> Progress:
        """Whoever asked sees the file go once the result is stored."""
        assert self._folder
        assert self._writer
        try:
            version = read_rollback(self._folder)
            self._progress = with_version(self._folder, self._plan.policy.model, self._progress, version)
            self._writer.save(self._progress, now=True)
            _log.warning("back to version %d, as asked", version)
        except InputError as error:
            _log.warning("no rollback: %s", error)
        self._report(roll, now=True)
        (self._folder / layout.ROLLBACK).unlink(missing_ok=True)
        return self._progress

    def _agents(self, count: int) -> list[AgentStatus]:
        agents = self._status.agents
        agents += [AgentStatus(agent=agent) for agent in range(len(agents), count)]
        return agents[:count]

    def see(self, progress: Progress, median_return: float, rows: AgentRows) -> None:
        if not self._folder:
            return
        self._progress, keys = progress, self._plan.options.log_info
        if math.isfinite(median_return):
            self._status.mean_return = median_return
        for own, (claimed, _, _, *info) in zip(self._agents(len(rows.figures)), rows.figures.tolist(), strict=True):
            reason, own.verdict = rows.dropped.get(own.agent), rows.verdicts.get(own.agent, "")
            if reason is None:
                own.reports += 1
                own.mean_return = claimed if math.isfinite(claimed) else own.mean_return
                own.info = {key: value for key, value in zip(keys, info, strict=True) if math.isfinite(value)}
            elif reason not in ("missing", *EXCUSES):
                own.dropped, own.last_fault = own.dropped + 1, printable(reason)

    def _report(self, roll: Roll, now: bool = False) -> None:
        if not self._folder or not (now or time.monotonic() > self._next_status):
            return
        status, server = self._status, self._progress.server
        status.updated, status.round, status.version = time.time(), self._progress.rounds_done, version_of(server)
        status.rollbacks, status.holding, status.pace = rollbacks_of(server), is_holding(server), server.pace
        status.quorum, status.lacks_quorum = self._plan.algorithm.defence.quorum, roll.lacks_quorum
        for own in self._agents(self._plan.options.agents):
            agent = own.agent
            own.connected, own.shut_out = agent in roll.connected, agent in roll.shut_out or agent >= roll.size
            own.last_contact = roll.last_heard.get(agent, own.last_contact)
            own.version = roll.versions.get(agent, own.version)
            own.dropped += roll.strays.get(agent, 0) - self._strays.get(agent, 0)
        self._strays, self._next_status = (
            roll.strays,
            time.monotonic() + _STATUS_SECONDS * (1 + len(status.agents) / 1000),
        )
        with suppress(OSError):  # the next checkpoint will say what is wrong
            write_status(self._folder, status)

    def close(self, progress: Progress) -> None:
        if roll := self._transport.roll():
            self._progress, self._status.process = progress, None
            self._report(roll._replace(connected=frozenset()), now=True)
