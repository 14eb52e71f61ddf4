"""The folder `versions`: a run's earlier policies, fewer the older they are."""

import re
from pathlib import Path

from medianrl.core.errors import InputError
from medianrl.core.files import write_whole
from medianrl.models.model import Policy
from medianrl.storage.layout import VERSIONS
from medianrl.storage.policy_file import read_policy

# So many are kept of each doubling of age, and twice as many of the newest.
_PER_DOUBLING = 10


def _is_kept(version: int, newest: int) -> bool:
    age = newest - version
    return age >= 0 and not version % 2 ** (max(age // _PER_DOUBLING, 1).bit_length() - 1)


def _path(folder: Path, version: int) -> Path:
    return folder / VERSIONS / f"{version}.safetensors"


def stored_versions(folder: Path) -> list[int]:
    names = (re.fullmatch(r"(0|[1-9][0-9]*)\.safetensors", path.name) for path in (folder / VERSIONS).glob("*"))
    return sorted(int(name[1]) for name in names if name)


def read_version(folder: Path, version: int) -> Policy:
    if version not in (kept := stored_versions(folder)):
        if not kept:
            raise InputError(f"{folder}: has no earlier policies; only served runs and runs with a guard keep them")
        nearest = sorted(sorted(kept, key=lambda other: abs(other - version))[:4])
        raise InputError(
            f"to: the policy of round {version} is not kept; the nearest are {', '.join(map(str, nearest))}"
        )
    return read_policy(_path(folder, version))[0]


class Versions:
    """Policies wait here for the next checkpoint, by when most of a fast run's are no longer wanted."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._waiting = folder, dict[int, Policy]()

    def add(self, version: int, policy: Policy) -> None:
        self._waiting = {old: each for old, each in self._waiting.items() if _is_kept(old, version)} | {version: policy}

    def save(self, newest: int) -> None:
        (self._folder / VERSIONS).mkdir(exist_ok=True)
        for version, policy in self._waiting.items():
            write_whole(_path(self._folder, version), policy.encode(version))
        self._waiting = {}
        for version in stored_versions(self._folder):
            if not _is_kept(version, newest):
                _path(self._folder, version).unlink()
