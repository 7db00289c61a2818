"""Facts about the card that CUDA will use, from the driver and without torch or any VRAM."""

import contextlib
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from localmla.files import home

_Answer = TypeVar("_Answer")
_BUS_ID_BYTES = 32


class VideoMemory(NamedTuple):
    free_bytes: int
    total_bytes: int


class PcieLink(NamedTuple):
    generation: int
    lanes: int


def video_memory() -> VideoMemory | None:
    memory = _ask(lambda nvml, card: nvml.nvmlDeviceGetMemoryInfo(card))
    return None if memory is None else VideoMemory(memory.free, memory.total)


def card_name() -> str | None:
    return _ask(lambda nvml, card: str(nvml.nvmlDeviceGetName(card)))


def driver_version() -> str | None:
    return _ask(lambda nvml, _: str(nvml.nvmlSystemGetDriverVersion()))


def pcie_link() -> PcieLink | None:
    return _ask(
        lambda nvml, card: PcieLink(
            nvml.nvmlDeviceGetCurrPcieLinkGeneration(card),
            nvml.nvmlDeviceGetCurrPcieLinkWidth(card),
        )
    )


def _ask(question: Callable[[Any, Any], _Answer]) -> _Answer | None:
    """None if there is no driver, no visible card, or no answer for this card."""
    import pynvml

    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        try:
            if bus_id := _first_cuda_device():
                return question(pynvml, pynvml.nvmlDeviceGetHandleByPciBusId(bus_id))
        finally:
            pynvml.nvmlShutdown()
    return None


def _first_cuda_device() -> str | None:
    """Its PCI address. CUDA puts the fastest visible card first; NVML counts all, by address."""
    from cuda.bindings import driver

    with contextlib.suppress(RuntimeError):  # which says that there is no CUDA driver
        [failed] = driver.cuInit(0)
        if not failed:
            failed, device = driver.cuDeviceGet(0)
        if not failed:
            failed, bus_id = driver.cuDeviceGetPCIBusId(_BUS_ID_BYTES, device)
        if not failed:
            return str(bus_id.partition(b"\0")[0].decode())
    return None


def other_gpu_user() -> int | None:
    """The process id of another localmla on the GPU. Asking marks this process as a user too."""
    from filelock import FileLock, Timeout

    folder, other = home() / "locks" / "gpu", None
    with contextlib.suppress(OSError):
        _hold_until_exit(folder / f"{os.getpid()}.lock")
        for mark in folder.glob("*.lock"):
            if mark.stem.isdecimal() and int(mark.stem) != os.getpid() and not mark.is_symlink():
                try:
                    with FileLock(mark, timeout=0):
                        mark.unlink(missing_ok=True)  # its process has ended
                except Timeout:
                    other = int(mark.stem)
    return other


@functools.cache
def _hold_until_exit(path: Path) -> object:
    from filelock import FileLock

    path.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(path, thread_local=False).acquire()
