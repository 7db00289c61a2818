"""The RAM that this process may use and pin, within a container's limits."""

import math
import os
import platform
from pathlib import Path

import psutil

from localmla.platform.limits import CGROUPS, control_groups, read_limits
from localmla.sizes import parse_size


def available_ram(cgroups: Path = CGROUPS) -> int:
    sizes = [psutil.virtual_memory().available]
    for group in control_groups(cgroups):
        for name in ("memory.max", "memory/memory.limit_in_bytes"):
            limits = read_limits(group / name)
            sizes += [limit - psutil.Process().memory_info().rss for limit in limits]
    return max(0, min(sizes))


def pin_limit() -> float:
    """The bytes that may be pinned for the GPU. Windows lends WSL 2 only a part of its RAM."""
    total = psutil.virtual_memory().total
    if limit := os.environ.get("LOCALMLA_PIN_LIMIT"):
        return parse_size(limit, total)
    return total // 4 if "microsoft" in platform.release().lower() else math.inf
