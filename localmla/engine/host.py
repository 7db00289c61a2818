"""The cores and memory that this process may really use, a container's limits included."""

import contextlib
import functools
import math
import os
import platform
import subprocess
from collections.abc import Iterator
from pathlib import Path

import psutil

from localmla.engine.options import Options
from localmla.engine.plan import Budget
from localmla.errors import InputError
from localmla.files import home
from localmla.sizes import GIB, MIB, parse_size

CGROUPS, DEVICES = Path("/sys/fs/cgroup"), Path("/sys/devices")
_DESKTOP_VRAM_BYTES, _DESKTOP_RAM_SHARE = 1 * GIB, 0.1  # left to other programs by default


def budget(options: Options) -> Budget:
    """Without opening the GPU. Sizes in the options are taken at their word."""
    card = None if options.device == "cpu" else _card_memory()
    if card is None and isinstance(options.vram, str) and "%" in options.vram:
        raise InputError(f"There is no card to take {options.vram} of. Give a size, like 8GiB.")
    planned = card or (options.vram and options.device != "cpu")
    vram_bytes = vram_budget(options, *(card or (0, 0))) if planned else None
    return Budget(vram_bytes, ram_budget(options), pin_budget())


def vram_budget(options: Options, free_bytes: int, total_bytes: int) -> int:
    return options.size("vram", total_bytes) or free_bytes - _DESKTOP_VRAM_BYTES


def ram_budget(options: Options) -> int:
    memory = psutil.virtual_memory()
    spare = min(available_ram(), memory.available - int(_DESKTOP_RAM_SHARE * memory.total))
    return options.size("ram", memory.total) or spare


def pin_budget() -> float:
    """Windows lends WSL 2 only so much pinned memory."""
    total = psutil.virtual_memory().total
    if limit := os.environ.get("LOCALMLA_PIN_LIMIT"):
        return parse_size(limit, total)
    return total // 4 if "microsoft" in platform.release().lower() else math.inf


@functools.cache
def other_gpu_user() -> int | None:
    """Another localmla's process id. Asking also marks this process as a user, until it ends."""
    own, folder = psutil.Process(), home() / "locks" / "gpu"
    other = None
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        for mark in folder.iterdir():
            try:
                process = psutil.Process(int(mark.name.partition("-")[0]))
                alive = mark.name == _mark(process)
            except (psutil.Error, ValueError):
                alive = False
            if not alive:
                mark.unlink(missing_ok=True)
            elif process != own:
                other = process.pid
        (folder / _mark(own)).touch()
    return other


def _mark(process: psutil.Process) -> str:
    return f"{process.pid}-{process.create_time():.0f}"  # process ids are used again


def ask_card(*fields: str) -> list[str] | None:
    """What nvidia-smi says of the first card that CUDA_VISIBLE_DEVICES leaves."""
    if (card := os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]) in ("", "-1"):
        return None
    asked = f"--query-gpu={','.join(fields)}"
    query = ["nvidia-smi", f"--id={card}", asked, "--format=csv,noheader,nounits"]
    with contextlib.suppress(OSError, ValueError, IndexError, subprocess.SubprocessError):
        lines = subprocess.run(query, capture_output=True, text=True, check=True, timeout=10).stdout
        answers = [answer.strip() for answer in lines.splitlines()[0].split(",")]
        return answers if len(answers) == len(fields) else None
    return None


def _card_memory() -> tuple[int, int] | None:
    """The card's free and total bytes."""
    with contextlib.suppress(ValueError):
        free, total = map(int, ask_card("memory.free", "memory.total") or ())
        return free * MIB, total * MIB
    return None


def default_threads(beside_gpu: bool, devices: Path = DEVICES) -> int:
    """One for each performance core. With many, one is left to the thread that feeds a GPU."""
    cores = usable_cores()
    if fast := _words(devices / "cpu_core/cpus"):  # only where there are slow ones too
        bounds = (part.split("-") for part in fast[0].split(","))
        numbers = (n for ends in bounds for n in range(int(ends[0]), int(ends[-1]) + 1))
        ids = {tuple(_words(devices / f"system/cpu/cpu{n}/topology/core_id")) for n in numbers}
        if len(ids) < cores:
            return len(ids)
    return cores - (beside_gpu and cores > 8)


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
