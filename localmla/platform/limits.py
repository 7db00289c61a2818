"""This process's limits, most of which stand in the small text files of its control groups."""

import os
import resource
from collections.abc import Iterator
from pathlib import Path

CGROUPS = Path("/sys/fs/cgroup")


def control_groups(root: Path) -> Iterator[Path]:
    """The root, which is a container's own group, and the groups below it that hold us."""
    yield root
    for line in read_words(Path("/proc/self/cgroup")):
        if line.startswith("0::/"):
            group = Path(line.removeprefix("0::/"))
            yield from (root / part for part in (group, *group.parents))


def read_limits(path: Path) -> list[int]:
    """The numbers in a control group's file, where `max` and `-1` mean no limit."""
    return [int(word) for word in read_words(path) if word.isdigit()]


def read_words(path: Path) -> list[str]:
    """None, if this system lacks the file."""
    return path.read_text().split() if os.access(path, os.R_OK) else []


def allow_open_files(count: int) -> None:
    """As far as the hard limit goes. The usual soft one is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:  # no limit is -1
        resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))
