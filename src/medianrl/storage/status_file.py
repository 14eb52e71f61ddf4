"""status.json, in which a server says how it and its fleet are, and rollback.json, in which it is asked to go back."""

import json
import socket
import time
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil
from pydantic import BaseModel, ConfigDict

from medianrl.core.files import reading, write_whole
from medianrl.storage.layout import ROLLBACK, STATUS

# A server writes the file every few seconds. After so many, it has hung or gone.
_STALE_SECONDS = 60


class _Stored(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, defer_build=True)


class AgentStatus(_Stored):
    agent: int
    connected: bool = False
    shut_out: bool = False
    last_contact: float | None = None
    """In seconds since 1970."""
    mean_return: float | None = None
    version: int | None = None
    reports: int = 0
    dropped: int = 0
    """Its reports and other messages that were invalid or late."""
    last_fault: str = ""
    verdict: str = ""
    info: dict[str, float] = {}


class Process(_Stored):
    host: str
    pid: int
    started: float

    @classmethod
    def of(cls, pid: int | None = None) -> Self:
        process = psutil.Process(pid)
        return cls(host=socket.gethostname(), pid=process.pid, started=process.create_time())

    def has_ended(self) -> bool:
        """Only its own machine can tell."""
        with suppress(psutil.Error, ValueError, OverflowError):
            if self.host != socket.gethostname():
                return False
            # Its start moves with the clock, but a reused number is far off.
            is_other = abs(self.of(self.pid).started - self.started) > _STALE_SECONDS
            return is_other or psutil.Process(self.pid).status() == psutil.STATUS_ZOMBIE
        return True


class ServerStatus(_Stored):
    process: Process | None = None
    """None once it has stopped."""
    updated: float = 0.0
    round: int = 0
    """The last that is done."""
    version: int = 0
    mean_return: float | None = None
    quorum: int = 0
    lacks_quorum: bool = False
    rollbacks: int = 0
    holding: bool = False
    pace: float = 1.0
    agents: list[AgentStatus] = []

    @property
    def is_running(self) -> bool:
        return bool(self.process and time.time() < self.updated + _STALE_SECONDS and not self.process.has_ended())


def read_status(folder: Path) -> ServerStatus:
    if not (folder / STATUS).exists():
        return ServerStatus()
    with reading(folder / STATUS):
        return ServerStatus.model_validate_json((folder / STATUS).read_bytes())


def write_status(folder: Path, status: ServerStatus) -> None:
    write_whole(folder / STATUS, status.model_dump_json(indent=1).encode())


def ask_for_rollback(folder: Path, version: int) -> None:
    write_whole(folder / ROLLBACK, json.dumps({"to": version}).encode())


def read_rollback(folder: Path) -> int:
    with reading(folder / ROLLBACK):
        return int(json.loads((folder / ROLLBACK).read_bytes())["to"])
