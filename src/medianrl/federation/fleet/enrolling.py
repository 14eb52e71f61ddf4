"""Making a fleet's keys, adding agents and shutting them out."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from medianrl.config import Options
from medianrl.errors import InputError
from medianrl.extras import require
from medianrl.federation.fleet.options import Enrolment
from medianrl.federation.fleet.roster import ROSTER, Fingerprints, read_roster, write_roster
from medianrl.runs.files import locking


@dataclass(frozen=True)
class Credentials:
    folder: Path
    agents: int
    """In all, with those shut out."""
    shut_out: tuple[int, ...]
    written: tuple[str, ...]
    """The folders that got new keys."""

    def __str__(self) -> str:
        shut_out = f", of which shut out: {' '.join(map(str, self.shut_out))}" if self.shut_out else ""
        names = self.written if len(self.written) <= 6 else (*self.written[:3], "...", self.written[-1])
        lines = [f"{self.folder} has keys for a server and {self.agents} agent{'s' * (self.agents > 1)}{shut_out}"]
        lines += [f"new: {', '.join(names)}"] * bool(names)
        if "authority" in self.written:
            return "\n".join([*lines, "copy each machine its own folder, and keep authority to yourself"])
        return "\n".join([*lines, f"a server elsewhere needs a copy of {self.folder / 'server' / ROSTER}"])


def credentials(folder: str | os.PathLike[str], **options: Any) -> Credentials:
    """Make a folder of keys, or change one. docs/fleet.md has the options."""
    require("cryptography", "grpc")
    asked, path = Enrolment.check(options), Path(folder).expanduser()
    try:
        if not (path / "authority").is_dir():
            if path.exists() and any(path.iterdir()):
                raise InputError(f"{folder}: is not empty, and holds no authority; choose a new folder")
            _check(asked, [])
            path.mkdir(parents=True, exist_ok=True)
        with locking(path, "folder of keys", wait=30):
            return _enrol(path, asked)
    except OSError as error:
        raise InputError(f"{folder}: cannot write to it: {error.strerror}") from None


def _check(asked: Enrolment, roster: Fingerprints) -> None:
    if asked.agents and asked.agents < len(roster):
        raise InputError(f"agents: there are {len(roster)} already; use shut_out to be rid of some")
    for name in ("shut_out", "renew"):
        if (last := max(getattr(asked, name), default=-1)) >= len(roster):
            raise InputError(f"{name}: there is no agent {last}; the folder has {len(roster)}, counted from 0")
    for agent in set(asked.shut_out) & set(asked.renew):
        raise InputError(f"renew: agent {agent} cannot also be shut out; renewing shuts out its old key")


def _enrol(path: Path, asked: Enrolment) -> Credentials:
    from medianrl.federation.fleet.authority import Authority

    first = not (path / "authority").is_dir()
    roster = [] if first else read_roster(path / "server")
    _check(asked, roster)
    authority = (Authority.create if first else Authority.load)(path / "authority")
    written = ["authority"] * first
    if first or asked.renew_server:
        authority.issue(path / "server", asked.days)
        written.append("server")

    added = range(len(roster), asked.agents or len(roster) or Options().agents)
    roster += [None] * len(added)
    for agent in sorted({*asked.renew, *added}):
        roster[agent] = authority.issue(path / f"agent-{agent}", asked.days)
        written.append(f"agent-{agent}")
    for agent in asked.shut_out:
        roster[agent] = None
    write_roster(path / "server", roster)
    return Credentials(path, len(roster), tuple(agent for agent, key in enumerate(roster) if not key), tuple(written))
