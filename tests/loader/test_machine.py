import os

import pytest

from lucebox import machine


@pytest.fixture
def system(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2, 3, 8, 9}, raising=False)

    def write(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(content)
        return tmp_path

    return write


V2 = {"proc/self/cgroup": "0::/user/app\n"}
V1 = {"proc/self/cgroup": "4:memory:/box\n3:cpu,cpuacct:/box\n0::/\n"}
SIBLINGS = {
    f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n % 8},{n % 8 + 8}"
    for n in range(16)
}


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 6),
        (SIBLINGS, 4),
        (V2 | {"sys/fs/cgroup/user/app/cpu.max": "max 100000"}, 6),
        (V2 | {"sys/fs/cgroup/user/cpu.max": "250000 100000"}, 2),
        (V2 | {"sys/fs/cgroup/cpu.max": "50000 100000"}, 1),
        (
            V1
            | {
                f"sys/fs/cgroup/cpu,cpuacct/box/cpu.cfs_{k}_us": v
                for k, v in [("quota", "300"), ("period", "100")]
            },
            3,
        ),
        (V1 | {"sys/fs/cgroup/cpu,cpuacct/box/cpu.cfs_quota_us": "-1"}, 6),
    ],
)
def test_usable_cores(system, files, cores):
    assert machine.usable_cores(system(files)) == cores


@pytest.mark.parametrize(
    "files",
    [
        V2
        | {
            "sys/fs/cgroup/user/memory.max": "9000",
            "sys/fs/cgroup/user/memory.stat": "anon 2000\nfile 6000",
        },
        V1
        | {
            "sys/fs/cgroup/memory/box/memory.limit_in_bytes": "9000",
            "sys/fs/cgroup/memory/box/memory.stat": "total_rss 2000",
        },
    ],
)
def test_available_memory_respects_the_cgroup(system, files):
    assert machine.available_memory(system(files)) == 7000
