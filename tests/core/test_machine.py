import os

import pytest

from medianrl.core import machine

V1 = "4:memory:{0}\n3:cpu,cpuacct:{0}\n0::/\n"
V1_MOUNTS = "1 0 0:1 {0} @/cpu rw - cgroup cgroup rw,cpu,cpuacct\n2 0 0:2 {0} @/memory rw - cgroup cgroup rw,memory\n"
V2_MOUNT = "1 0 0:1 / @/v2 rw shared:4 - cgroup2 cgroup2 rw\n"


def v1(group, quota, limit):
    cpu = {"cpu.cfs_quota_us": quota, "cpu.cfs_period_us": 100_000}
    stat = "inactive_file 1\ntotal_inactive_file 60\ntotal_active_file 40"
    memory = {"memory.limit_in_bytes": limit, "memory.usage_in_bytes": 300, "memory.stat": stat}
    return {f"{name.split('.')[0]}/{group}/{name}": text for name, text in (cpu | memory).items()}


def v2(group, quota, limit):
    stat = "anon 200\ninactive_file 60\nactive_file 40"
    files = {"cpu.max": f"{quota} 100000", "memory.max": limit, "memory.current": 300, "memory.stat": stat}
    return {f"v2/{group}/{name}": text for name, text in files.items()}


@pytest.fixture
def inside(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "_PROCESS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(64), raising=False)

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(str(text).replace("@", str(tmp_path)))

    return write


@pytest.mark.parametrize(
    ("groups", "mounts", "files"),
    [
        ("0::/\n", V2_MOUNT, v2(".", 250_000, 1000)),
        ("0::/pod/job\n", V2_MOUNT, v2("pod", 250_000, 1000) | v2("pod/job", "max", "max")),
        ("0::/pod/job\n", V2_MOUNT, v2("pod", 800_000, 9000) | v2("pod/job", 250_000, 1000)),
        (V1.format("/docker/abc"), V1_MOUNTS.format("/docker/abc"), v1(".", 250_000, 1000)),
        (V1.format("/a/b"), V1_MOUNTS.format("/") + V2_MOUNT, v1("a", 250_000, 1000) | v1("a/b", -1, 2**63 - 4096)),
    ],
    ids=["v2", "v2 parent", "v2 child", "v1", "v1 parent"],
)
def test_a_containers_limits_are_used(inside, groups, mounts, files):
    inside({"cgroup": groups, "mountinfo": mounts} | files)
    assert (machine.cores(), machine.free_memory()) == (3, 800)


@pytest.mark.parametrize("files", [{}, {"cgroup": "0::/\n", "mountinfo": V2_MOUNT} | v2(".", "max", "max")])
def test_without_limits_the_machine_counts(inside, files):
    inside(files)
    assert (machine.cores(), machine.free_memory() > 10**6) == (64, True)
