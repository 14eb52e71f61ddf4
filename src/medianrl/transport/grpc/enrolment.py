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
from medianrl.options.commands import MOST_AGENTS, Enrolment
from medianrl.options.schema import Options

ROSTER = "agents.json"
Fingerprints = list[str | None]


def read_roster(folder: Path) -> Fingerprints:
    if not (folder / ROSTER).exists():
        raise InputError(f"{folder / ROSTER}: missing; enrol an agent with `medianrl credentials FOLDER --enrol FILE`")
    with reading(folder / ROSTER):
        found = json.loads((folder / ROSTER).read_text("utf-8-sig"))["agents"]
        if not isinstance(found, list) or not found or not all(isinstance(each, str | None) for each in found):
            raise ValueError("agents must be a list of fingerprints, with null for those shut out")
        if len(found) > MOST_AGENTS:
            raise ValueError(f"a fleet has at most {MOST_AGENTS:,} agents")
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
        listed = read_roster(self._folder)
        self.numbers = {fingerprint: agent for agent, fingerprint in enumerate(listed) if fingerprint}
        self.members = len(listed), frozenset(agent for agent, fingerprint in enumerate(listed) if not fingerprint)
        """How many agents it lists, and those of them that are shut out."""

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
    """The folders that got new keys or certificates, or a device's request."""
    enrolled: int | None = None
    """The number of the agent whose certificate or request was given."""

    def __str__(self) -> str:
        if not self.agents:
            return f"send {self.folder / self.written[0]} to whoever enrols devices; the key stays in {self.folder}"
        shut_out = f", of which shut out: {' '.join(map(str, self.shut_out))}" if self.shut_out else ""
        names = self.written if len(self.written) <= 6 else (*self.written[:3], "...", self.written[-1])
        lines = [f"{self.folder} has keys for a server and {self.agents} agent{'s' * (self.agents > 1)}{shut_out}"]
        lines += [f"new: {', '.join(names)}"] * bool(names)
        if self.enrolled is not None:
            back = f"; send the device the two files in {self.folder / names[-1]}" if names else ""
            lines.append(f"enrolled as agent {self.enrolled}{back}")
        if "authority" in self.written:
            return "\n".join([*lines, "copy each machine its own folder, and keep authority to yourself"])
        return "\n".join([*lines, f"a server elsewhere needs a copy of {self.folder / 'server' / ROSTER}"])


def credentials(folder: str | os.PathLike[str], **options: Any) -> Credentials:
    """Make a folder of keys, or change one. docs/reference/fleet.md has the options."""
    require("cryptography", "grpc")
    asked, path = Enrolment.check(options), Path(folder).expanduser()
    try:
        if asked.request:
            return _request(path, asked)
        if not ((path / "authority").is_dir() or (path / "server").is_dir()):
            if path.exists() and any(path.iterdir()):
                raise InputError(f"{folder}: is not empty, and holds no authority and no folder named server")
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
    if asked.enrol and (asked.agents or len(asked.renew) > 1):
        raise InputError("enrol: adds one agent, or replaces the one that renew names")
    if asked.enrol and not asked.renew and len(roster) >= MOST_AGENTS:
        raise InputError(f"enrol: a fleet has at most {MOST_AGENTS:,} agents; use renew to replace one")
    for agent in set(asked.shut_out) & set(asked.renew):
        raise InputError(f"renew: agent {agent} cannot also be shut out; renewing shuts out its old key")


def _request(path: Path, asked: Enrolment) -> Credentials:
    from medianrl.transport.grpc.certificates import write_request

    for name in asked.model_fields_set - {"request"}:
        raise InputError(f"{name}: is for the fleet's folder of keys, and request for a device's own")
    return Credentials(path, 0, (), (write_request(path).name,))


def _enrol(path: Path, asked: Enrolment) -> Credentials:
    from medianrl.transport.grpc.certificates import Authority, checked_agent, read_request

    server, file = path / "server", asked.enrol and asked.enrol.expanduser()
    first, is_ours = not (server.is_dir() or (path / "authority").is_dir()), (path / "authority").is_dir()
    roster = read_roster(server) if is_ours or (server / ROSTER).exists() else []
    _check(asked, roster)
    public_key = read_request(file) if file else None
    certified = checked_agent(file, server) if file and public_key is None else None
    added = range(len(roster), asked.agents or len(roster) or Options().agents)
    if file:
        added = range(len(roster), len(roster) + (not asked.renew and certified not in [*filter(None, roster)]))
    chosen, written = sorted({*asked.renew, *added}), ["authority"] * first
    roster += [None] * len(added)

    if asked.renew_server or (chosen and not certified):
        if not (first or is_ours):
            raise InputError(f"{path}: holds no authority that could issue certificates; enrol those of your own")
        authority = (Authority.create if first else Authority.load)(path / "authority")
        if first or asked.renew_server:
            authority.issue(server, asked.days)
            written.append("server")
        for agent in () if certified else chosen:
            roster[agent] = authority.issue(path / f"agent-{agent}", asked.days, public_key)
            written.append(f"agent-{agent}")
    if certified and chosen:
        if certified in roster and roster.index(certified) != chosen[0]:
            raise InputError(f"enrol: {file} is the certificate of agent {roster.index(certified)} already")
        roster[chosen[0]] = certified
    enrolled = (chosen[0] if chosen else roster.index(certified)) if file else None
    for agent in asked.shut_out:
        roster[agent] = None
    write_roster(server, roster)
    shut_out = tuple(agent for agent, key in enumerate(roster) if not key)
    return Credentials(path, len(roster), shut_out, tuple(written), enrolled)
