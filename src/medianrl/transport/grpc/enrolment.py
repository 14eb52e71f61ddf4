"""Enrolling agents: `credentials` makes their keys, and the roster tells the server which to admit.

The roster, agents.json, lists the one certificate that each agent may connect with. One that is shut out has none.
"""

import json
import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from medianrl.core.errors import InputError, require
from medianrl.core.files import locking, reading, write_whole
from medianrl.options.commands import Enrolment
from medianrl.options.schema import Options

ROSTER = "agents.json"
Fingerprints = list[str | None]


def read_roster(folder: Path) -> Fingerprints:
    with reading(folder / ROSTER):
        found = json.loads((folder / ROSTER).read_text("utf-8-sig"))["agents"]
        if not isinstance(found, list) or not found or not all(isinstance(each, str | None) for each in found):
            raise ValueError("agents must be a list of fingerprints, with null for those shut out")
        if len(set(filter(None, found))) < len([*filter(None, found)]):
            raise ValueError("two agents have the same certificate")
    return found


def write_roster(folder: Path, fingerprints: Fingerprints) -> None:
    write_whole(folder / ROSTER, (json.dumps({"agents": fingerprints}, indent=2) + "\n").encode())


class Roster:
    """The roster of a running server. `refresh` reads the file again if it has changed."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._version = self._stat()
        self._load()

    def _load(self) -> None:
        self.numbers = {
            fingerprint: agent for agent, fingerprint in enumerate(read_roster(self._folder)) if fingerprint
        }

    def _stat(self) -> tuple[int, ...]:
        try:
            status = (self._folder / ROSTER).stat()
        except OSError:
            return ()
        return status.st_mtime_ns, status.st_size, status.st_ino

    def refresh(self) -> None:
        if (version := self._stat()) != self._version:
            self._version = version
            try:
                self._load()
            except InputError as error:  # it may be half copied
                logging.getLogger("medianrl").warning("%s; keeping the agents that it listed before", error)


@dataclass(frozen=True)
class Credentials:
    """What `credentials` returns: a summary of the folder of keys."""

    folder: Path
    agents: int
    """How many there are, counting those shut out."""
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
    from medianrl.transport.grpc.certificates import Authority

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
