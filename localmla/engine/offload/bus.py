"""The road from RAM to VRAM: pinned memory, and copies that run beside the kernels."""

import ctypes
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from localmla.errors import ResourceError

_PORTABLE_AND_MAPPED = 3


class Run(NamedTuple):
    """Bytes that outlive their copy. torch would take several times as long to queue it."""

    target: int
    source: int
    nbytes: int


class Bus:
    """With the CPU standing in for a GPU, everything counts as pinned and happens at once."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._real = device.type == "cuda"
        self._stream = torch.cuda.Stream() if self._real else None
        self._driver = ctypes.CDLL("libcuda.so.1") if self._real else None
        self._pinned: list[Tensor] = []
        # Freed while pinned, an address would lead the driver to the old pages when reused.
        weakref.finalize(self, _unpin, self._driver, self._pinned).atexit = False

    def pin(self, memory: Tensor) -> int | None:
        """Its address for a kernel, or None if the system refuses.

        This asks the driver: a refusal through torch would surface again at its next launch.
        """
        if not self._driver:
            return memory.data_ptr()
        start, address = ctypes.c_void_p(memory.data_ptr()), ctypes.c_uint64()
        size = ctypes.c_size_t(memory.numel())
        if self._driver.cuMemHostRegister_v2(start, size, _PORTABLE_AND_MAPPED):
            return None
        self._pinned.append(memory)
        failed = self._driver.cuMemHostGetDevicePointer_v2(ctypes.byref(address), start, 0)
        return None if failed else address.value

    def pinned(self, *shape: int, dtype: torch.dtype) -> Tensor:
        return torch.zeros(shape, dtype=dtype, pin_memory=self._real)

    def staged(self, values: Any, dtype: torch.dtype) -> Tensor:
        """A small array as a source that a copy may read later."""
        source = torch.as_tensor(values, dtype=dtype)
        return source.pin_memory() if self._real else source

    def write(self, target: Tensor, values: Any) -> None:
        """In order with the kernels."""
        target.copy_(self.staged(values, target.dtype), non_blocking=True)

    def mark(self) -> Any:
        """An event after the kernels that are queued."""
        return _stamp(torch.cuda.current_stream()) if self._real else None

    def upload(
        self, pairs: Sequence[tuple[Tensor, Tensor]], after: Any, runs: Sequence[Run] = ()
    ) -> "Upload":
        """Copies each `(target, source)`, and each run, once the event `after` has come."""
        if self._stream and after:
            self._stream.wait_event(after)
        start = _stamp(self._stream)
        with torch.cuda.stream(self._stream):
            for target, source in pairs:
                target.copy_(source, non_blocking=True)
        for run in runs:
            self._copy(run)
        return Upload(start, _stamp(self._stream))

    def _copy(self, run: Run) -> None:
        if not (self._driver and self._stream):
            ctypes.memmove(*run)
        elif code := self._driver.cuMemcpyHtoDAsync_v2(
            *map(ctypes.c_uint64, (*run, self._stream.cuda_stream))
        ):
            raise ResourceError(f"A copy to the GPU failed with CUDA error {code}. Start again.")

    def drain(self) -> None:
        if self._real:
            torch.cuda.synchronize()

    def close(self) -> None:
        self.drain()
        _unpin(self._driver, self._pinned)


def _stamp(stream: Any) -> Any:
    return stream and stream.record_event(torch.cuda.Event(enable_timing=True))


def _unpin(driver: Any, pinned: list[Tensor]) -> None:
    if pinned:
        torch.cuda.synchronize()
    while pinned:
        memory = pinned.pop()
        driver.cuMemHostUnregister(ctypes.c_void_p(memory.data_ptr()))


class Upload:
    def __init__(self, start: Any, end: Any) -> None:
        self._start, self._end = start, end

    @property
    def done(self) -> bool:
        return not self._end or bool(self._end.query())

    def hold_kernels(self) -> None:
        """Those queued from now on wait for it."""
        if self._end:
            self._end.wait()

    def lead_s(self, mark: Any) -> float:
        """For how long it had run at an event that has come."""
        if not self._start or not self._start.query():
            return 0.0
        return max(0.0, float(self._start.elapsed_time(mark)) / 1e3)

    def seconds(self) -> float:
        """Waits for it."""
        if not self._end:
            return 0.0
        self._end.synchronize()
        return float(self._start.elapsed_time(self._end)) / 1e3
