"""The RAM that this process may use and pin, within a container's limits."""

import math
import os
import platform
from pathlib import Path
from typing import NamedTuple

from localmla.platform.limits import CGROUPS, control_groups, read_limits
from localmla.sizes import parse_size


class SystemRam(NamedTuple):
    available_bytes: int
    total_bytes: int


def system_ram() -> SystemRam:
    """Of the whole computer, whatever a container allows."""
    import psutil  # here, since it takes a tenth of the time of `--help`

    memory = psutil.virtual_memory()
    return SystemRam(memory.available, memory.total)


def available_ram(cgroups: Path = CGROUPS) -> int:
    import psutil

    sizes = [system_ram().available_bytes]
    for group in control_groups(cgroups):
        for name in ("memory.max", "memory/memory.limit_in_bytes"):
            limits = read_limits(group / name)
            sizes += [limit - psutil.Process().memory_info().rss for limit in limits]
    return max(0, min(sizes))


def pin_limit() -> float:
    """The bytes that may be pinned for the GPU. Windows lends WSL 2 only a part of its RAM."""
    total = system_ram().total_bytes
    if limit := os.environ.get("LOCALMLA_PIN_LIMIT"):
        return parse_size(limit, total)
    return total // 4 if "microsoft" in platform.release().lower() else math.inf
