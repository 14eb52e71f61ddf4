"""`status` and `rollback`, which work on a served run's folder from another process."""

import os
import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from medianrl.core.errors import AgentFailure, InputError, printable
from medianrl.options.commands import Rollback
from medianrl.storage import layout
from medianrl.storage.status_file import AgentStatus, ServerStatus, ask_for_rollback, read_status, write_status

_ANSWER_SECONDS = 60
_FINISHED = ("rounds", "target", "budget", "callback")


@dataclass(frozen=True)
class Status:
    """`str` gives it as a table."""

    state: str
    """serving, waiting for a quorum, finished, or not running."""
    server: ServerStatus

    @property
    def healthy(self) -> bool:
        """Faulty agents do not count against it: the server is there to withstand them."""
        return self.state in ("serving", "finished")

    def as_dict(self) -> dict[str, Any]:
        data = self.server.model_dump(exclude={"process", "lacks_quorum"})
        for each in (data, *data["agents"]):
            each["return"] = each.pop("mean_return")
        return {"healthy": self.healthy, "state": self.state, **data}

    def __str__(self) -> str:
        server, members = self.server, [own for own in self.server.agents if not own.shut_out]
        connected, latest = sum(own.connected for own in members), _number(server.mean_return)
        lines = [
            f"{self.state}: round {server.round}, policy version {server.version}, return {latest}",
            f"{connected} of {len(members)} agents connected; the quorum is {server.quorum}",
        ]
        if server.rollbacks:
            pace = f"; steps are at {server.pace:.3g} of their size" * (server.pace < 1)
            lines.append(
                f"rollbacks: {server.rollbacks}{pace}" + "; learning waits to see if it helped" * server.holding
            )
        keys = list(dict.fromkeys(key for own in server.agents for key in own.info))
        rows = [["agent", "last contact", "return", "version", "reports", "dropped", *keys, "verdict"]]
        rows += [list(map(printable, _row(own, keys))) for own in server.agents]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  ".join([*map(str.rjust, row[:-1], widths[:-1], strict=True), row[-1]]).rstrip() for row in rows]
        return "\n".join([*lines, "", *table] if server.agents else lines[:1])


def _row(own: AgentStatus, keys: list[str]) -> list[str]:
    contact = "never" if own.last_contact is None else _ago(time.time() - own.last_contact)
    contact = "shut out" if own.shut_out else "connected" if own.connected else contact
    counts = map(str, ("-" if own.version is None else own.version, own.reports, own.dropped))
    words = "; ".join(filter(None, [own.verdict, own.last_fault and f"last dropped as {own.last_fault}"]))
    return [
        str(own.agent),
        contact,
        _number(own.mean_return),
        *counts,
        *(_number(own.info.get(k)) for k in keys),
        words,
    ]


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.4g}"


def _ago(seconds: float) -> str:
    unit, size = next((each for each in (("d", 86_400), ("h", 3600), ("min", 60)) if seconds >= 2 * each[1]), ("s", 1))
    return f"{max(seconds, 0) / size:.0f} {unit} ago"


def status(folder: str | os.PathLike[str]) -> Status:
    """How a served run and its agents are."""
    stopped = layout.read_manifest(path := Path(folder).expanduser()).stopped
    if not (path / layout.FLEET).exists():
        raise InputError(f"{folder}: was not served, so it has no fleet to show; see its metrics.csv and agents.csv")
    if not (server := read_status(path)).is_running:
        for own in server.agents:
            own.connected = False
        return Status("finished" if stopped in _FINISHED else "not running", server)
    is_short = server.lacks_quorum or sum(own.connected for own in server.agents) < server.quorum
    return Status("waiting for a quorum" if is_short else "serving", server)


def rollback(folder: str | os.PathLike[str], to: Any) -> None:
    """Go back to the policy that a run had after round `to`. A server that is running hands it out at once."""
    from medianrl.storage.checkpoint import read_checkpoint  # these are slow to import, and `status` needs none
    from medianrl.storage.versions import read_version
    from medianrl.storage.writer import RunWriter
    from medianrl.training.oversight import with_version

    if to is None:
        raise InputError("to: name the round whose policy is to come back")
    path, version = Path(folder).expanduser(), Rollback.check({"to": to}).to
    layout.read_manifest(path)
    read_version(path, version)
    if (before := read_status(path)).is_running and _server_rolls_back(path, version, before.rollbacks):
        return
    with closing(RunWriter.lock(path)) as writer:
        policy, progress = read_checkpoint(path)
        writer.amend(policy.model, with_version(path, policy.model, progress, version))
        if (path / layout.STATUS).exists():
            changes = {"version": version, "rollbacks": before.rollbacks + 1, "holding": False}
            write_status(path, before.model_copy(update=changes))


def _server_rolls_back(path: Path, version: int, rollbacks: int) -> bool:
    """False if it has ended meanwhile."""
    ask_for_rollback(path, version)
    try:
        end = time.monotonic() + _ANSWER_SECONDS
        while (path / layout.ROLLBACK).exists():
            if not read_status(path).is_running:
                return False
            if time.monotonic() > end:
                raise AgentFailure(f"the server did not answer in {_ANSWER_SECONDS} s; stop it, and roll back again")
            time.sleep(0.05)
    finally:
        (path / layout.ROLLBACK).unlink(missing_ok=True)
    if read_status(path).rollbacks == rollbacks:
        raise AgentFailure("the server did not roll back; its log says why")
    return True
