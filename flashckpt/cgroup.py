"""The processor and memory limits of this process's container."""

import math
import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path

ROOT = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")
_UNLIMITED = 1 << 62  # version 1 writes no limit as a number above this


def _groups(membership: str, controller: str) -> Iterator[Path]:
    """This process's cgroup and its ancestors, under both cgroup versions."""
    for line in membership.splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (ROOT / controllers / group for group in (own, *own.parents))


@cache
def _present(membership: str, controller: str, *names: str) -> list[list[str]]:
    """The paths of these files, for each group that has any. Looking for them is the slow part."""
    groups = _groups(membership, controller)
    found = ([str(group / name) for name in names if (group / name).exists()] for group in groups)
    return list(filter(None, found))


def _words(*files: str) -> list[str]:
    words = []
    for file in files:
        with open(file) as text:
            words += text.read().split()
    return words


@cache
def cores_per_rank(local_ranks: int = 1) -> int:
    """The cores that one of a node's ranks can really use, whatever OMP_NUM_THREADS says."""
    node_cores = os.cpu_count() or 1
    for files in _present(MEMBERSHIP.read_text(), "cpu", "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
        if (quota := _words(*files))[0].isdigit():
            node_cores = min(node_cores, math.ceil(int(quota[0]) / int(quota[1])))
    return max(1, min(len(os.sched_getaffinity(0)), node_cores // local_ranks))


def memory_headroom() -> float:
    """Bytes that can be allocated before the OOM killer acts. Page cache counts as free."""
    meminfo = _words("/proc/meminfo")
    headroom = int(meminfo[meminfo.index("MemAvailable:") + 1]) * 1024
    # A group has the limit and the use under one version's names, and then the statistics.
    names = ("memory.max", "memory.limit_in_bytes", "memory.current", "memory.usage_in_bytes", "memory.stat")
    for files in _present(MEMBERSHIP.read_text(), "memory", *names):
        if len(files) == 3 and (limit := _words(files[0]))[0].isdigit() and int(limit[0]) < _UNLIMITED:
            used = int(_words(files[1])[0])
            words = _words(files[2])
            stat = dict(zip(words[::2], map(int, words[1::2]), strict=True))
            cached = sum(
                stat.get(f"total_{key}", stat.get(key, 0)) for key in ("active_file", "inactive_file")
            )
            headroom = min(headroom, int(limit[0]) - used + cached)
    return headroom
