"""Finds the cores and memory that this process may use within its affinity, cgroups and ulimits."""

import ctypes
import os
import platform
import resource
from collections.abc import Iterator
from pathlib import Path

import psutil

ROOT = Path("/")
# Each thread maps a stack (8 MiB) and a malloc arena (64 MiB), and touches little of either.
THREAD_MAPPING_BYTES = 72 << 20
SERVICE_THREADS = 7  # the server's own, beside the engine's one for each core
M_ARENA_MAX = -8  # from glibc's malloc.h


def usable_cores(root: Path = ROOT) -> int:
    """Counts physical cores: a second thread on a core adds no multipliers and no bandwidth."""
    if not hasattr(os, "sched_getaffinity"):
        return psutil.cpu_count(logical=False) or 1
    siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = len({_read(root / siblings.format(cpu)) or cpu for cpu in os.sched_getaffinity(0)})
    for group in _cgroups("cpu", root):
        # Version 2 has both numbers in one file, and version 1 a file for each.
        quota, _, period = _read(group / "cpu.max").partition(" ")
        quota = quota or _read(group / "cpu.cfs_quota_us")
        period = period or _read(group / "cpu.cfs_period_us")
        if quota.isdigit():
            # The quota is rounded down, since threads beyond it get the whole group throttled.
            cores = min(cores, max(1, int(quota) // int(period)))
    return cores


def available_memory(root: Path = ROOT) -> int:
    ram = _available_ram(root)
    addresses = _available_addresses(root)
    return ram if addresses is None else min(ram, addresses)


def is_short_of_addresses() -> bool:
    """Tells whether `ulimit -v` is the tighter limit. Memory then counts once it is mapped."""
    addresses = _available_addresses(ROOT)
    return addresses is not None and addresses < _available_ram(ROOT)


def _available_ram(root: Path) -> int:
    available: int = psutil.virtual_memory().available
    for group, limit in _memory_limits(root).items():
        stats = dict(line.split() for line in _read(group / "memory.stat").splitlines())
        # The page cache is charged to the group too, but is evicted when memory is needed.
        used = int(stats.get("anon") or stats.get("total_rss") or 0)
        available = min(available, max(0, limit - used))
    return available


def _available_addresses(root: Path) -> int | None:
    address_space = address_limit()
    if address_space is None:
        return None
    unmapped: int = max(0, address_space - psutil.Process().memory_info().vms)
    for_threads = (SERVICE_THREADS + usable_cores(root)) * THREAD_MAPPING_BYTES
    # Where address space is short, threads share their arenas.
    return unmapped - min(for_threads, unmapped // 2)


def memory_limit(root: Path = ROOT) -> int | None:
    """Returns the bytes to which a container or a systemd unit limits this process."""
    return min(_memory_limits(root).values(), default=None)


def address_limit() -> int | None:
    """Returns the bytes that `ulimit -v` lets this process map, whether it uses them or not."""
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    return None if limit == resource.RLIM_INFINITY else limit


def share_malloc_arena() -> None:
    """glibc gives threads arenas of their own, and each keeps the most that a request needed."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(M_ARENA_MAX, 1)


def trim_heap() -> None:
    """glibc keeps freed memory that lies below anything in use, until it is asked for it."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _memory_limits(root: Path) -> dict[Path, int]:
    limits = {
        group: _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")
        for group in _cgroups("memory", root)
    }
    return {group: int(limit) for group, limit in limits.items() if limit.isdigit()}


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """Yields this process's group and its ancestors, in version 1 and 2 hierarchies."""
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
