"""The cores and RAM that this process may really use, a container's limits included."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

CGROUPS = Path("/sys/fs/cgroup")


def usable_cores(cgroups: Path = CGROUPS) -> int:
    """A core's second thread adds nothing to kernels that wait on memory."""
    counts = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        counts.append(len(os.sched_getaffinity(0)))
    for group in _own_groups(cgroups):
        quota = _numbers(group / "cpu.max") or [
            *_numbers(group / "cpu/cpu.cfs_quota_us"),
            *_numbers(group / "cpu/cpu.cfs_period_us"),
        ]
        if len(quota) == 2:
            counts.append(math.ceil(quota[0] / quota[1]))
    return min(counts)


def available_ram(cgroups: Path = CGROUPS) -> int:
    sizes = [psutil.virtual_memory().available]
    for group in _own_groups(cgroups):
        limits = _numbers(group / "memory.max") + _numbers(group / "memory/memory.limit_in_bytes")
        sizes += [limit - psutil.Process().memory_info().rss for limit in limits]
    return max(0, min(sizes))


def _own_groups(root: Path) -> Iterator[Path]:
    """The root, which is a container's own group, and those below it that hold this process."""
    yield root
    for line in _words(Path("/proc/self/cgroup")):
        if line.startswith("0::/"):
            group = Path(line.removeprefix("0::/"))
            yield from (root / part for part in (group, *group.parents))


def _numbers(path: Path) -> list[int]:
    """Those in a cgroup's file, where `max` and `-1` mean no limit."""
    return [int(word) for word in _words(path) if word.isdigit()]


def _words(path: Path) -> list[str]:
    return path.read_text().split() if os.access(path, os.R_OK) else []
