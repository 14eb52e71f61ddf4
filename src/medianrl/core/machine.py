"""The cores and memory that this process may use, within the limits of a container's control groups."""

import math
import os
from contextlib import suppress
from pathlib import Path

import psutil

_PROCESS = Path("/proc/self")


def reuse_freed_memory() -> None:
    """glibc gives large arrays back to the system, and each new one then faults page by page.

    It keeps those up to the largest size that it has freed, so free one of the most that counts.
    """
    bytes(31 << 20)


def cores() -> int:
    counts = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for group in _groups("cpu"):
        match _words(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period] if quota.isdigit():  # no limit is "max" or -1
                counts.append(math.ceil(int(quota) / int(period)))
    return min(counts)


def free_memory() -> int:
    sizes = [int(psutil.virtual_memory().available)]
    for group in _groups("memory"):
        match _words(group, "memory.max", "memory.current", "memory.limit_in_bytes", "memory.usage_in_bytes"):
            case [limit, used] if limit.isdigit():
                words = _words(group, "memory.stat")
                stat = dict(zip(words[::2], map(int, words[1::2]), strict=True))
                cached = sum(stat.get(f"total_{name}", stat.get(name, 0)) for name in ("active_file", "inactive_file"))
                sizes.append(min(int(limit), stat.get("hierarchical_memory_limit", int(limit))) - int(used) + cached)
    return max(min(sizes), 0)


def _groups(controller: str) -> list[Path]:
    """The folders of this process's group and of those above it, in cgroup v1 and v2. Each may set a limit."""
    groups: list[Path] = []
    with suppress(OSError):  # not Linux
        lines = (line.split(":", 2) for line in os.fsdecode((_PROCESS / "cgroup").read_bytes()).splitlines())
        own = {name: Path(path) for _, names, path in lines for name in names.split(",")}
        for mount in map(str.split, os.fsdecode((_PROCESS / "mountinfo").read_bytes()).split("\n")[:-1]):
            if "cgroup2" in mount or ("cgroup" in mount and controller in mount[-1].split(",")):
                path = own.get("" if "cgroup2" in mount else controller, Path("/"))
                inner = path.relative_to(mount[3]) if path.is_relative_to(mount[3]) else Path()
                groups += [mount[4] / each for each in (inner, *inner.parents)]
    return groups


def _words(group: Path, *names: str) -> list[str]:
    """The words in these files of a control group. A missing file is skipped."""
    words = []
    for name in names:
        with suppress(OSError):
            words += (group / name).read_text("ascii").split()
    return words
