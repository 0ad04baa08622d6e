"""The cores and memory that this process may use, within its affinity, cgroups and ulimits."""

import math
import os
import resource
from collections.abc import Iterator
from pathlib import Path

import psutil

ROOT = Path("/")
# Address space that is still to be mapped and hardly used: each thread's stack and malloc arena.
THREAD_MAPPING_BYTES = 72 << 20
SERVICE_THREADS = 7  # beside one for each core


def usable_cores(root: Path = ROOT) -> int:
    """Physical cores: a second thread on a core adds no multipliers and no bandwidth."""
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
    if cpus is None:
        return psutil.cpu_count(logical=False) or 1
    topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = len({_read(root / topology.format(cpu)) or cpu for cpu in cpus})
    for group in _cgroups("cpu", root):
        quota = _read(group / "cpu.max").split() or [
            _read(group / "cpu.cfs_quota_us"),
            _read(group / "cpu.cfs_period_us"),
        ]
        if quota[0].isdigit():
            # Rounded down: threads beyond the quota get the whole group throttled.
            cores = min(cores, max(1, math.floor(int(quota[0]) / int(quota[1]))))
    return cores


def available_memory(root: Path = ROOT) -> int:
    available: int = psutil.virtual_memory().available
    for group in _cgroups("memory", root):
        limit = _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")
        if limit.isdigit():
            stats = dict(line.split() for line in _read(group / "memory.stat").splitlines())
            # File pages are charged to the group too, but give way when it needs room.
            used = int(stats.get("anon") or stats.get("total_rss") or 0)
            available = min(available, max(0, int(limit) - used))
    if (addresses := address_limit()) is not None:
        unmapped = max(0, addresses - psutil.Process().memory_info().vms)
        for_threads = (SERVICE_THREADS + usable_cores(root)) * THREAD_MAPPING_BYTES
        # Where space is short, threads share their arenas.
        available = min(available, unmapped - min(for_threads, unmapped // 2))
    return available


def address_limit() -> int | None:
    """The bytes that `ulimit -v` lets this process map, whether it uses them or not."""
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    return None if limit == resource.RLIM_INFINITY else limit


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """This process's group and its ancestors, in version 1 and 2 hierarchies."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            for level in (group, *group.parents):
                yield root / "sys/fs/cgroup" / controllers / level


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
