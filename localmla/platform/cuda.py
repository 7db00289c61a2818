"""CUDA beyond torch's tensors: pinned memory, a stream for copies, events and graphs."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar

import torch
from cuda.bindings import driver
from torch import Tensor

from localmla.errors import ResourceError

_Result = TypeVar("_Result")
_PORTABLE_AND_MAPPED = driver.CU_MEMHOSTREGISTER_PORTABLE | driver.CU_MEMHOSTREGISTER_DEVICEMAP


class RawCopy(NamedTuple):
    """By addresses, which must outlive the copy. torch takes several times as long to queue one."""

    target: int
    source: int
    nbytes: int


class Upload(NamedTuple):
    """Copies to the GPU that run beside the kernels, between two events."""

    start: Any
    end: Any

    @property
    def done(self) -> bool:
        return bool(self.end.query())

    def hold_kernels(self) -> None:
        """Makes the kernels that are queued from now on wait for the copies."""
        self.end.wait()

    def lead_s(self, event: Any) -> float:
        """For how long the copies had run at an event that has happened."""
        return max(0.0, float(self.start.elapsed_time(event)) / 1e3) if self.start.query() else 0.0

    def seconds(self) -> float:
        """Waits for the copies, and returns how long they took."""
        self.end.synchronize()
        return float(self.start.elapsed_time(self.end)) / 1e3


class Cuda:
    """Kernels run on torch's current stream. Unless a method says otherwise, it does not wait."""

    def __init__(self) -> None:
        self.device = torch.device("cuda")
        self._copy_stream = torch.cuda.Stream()
        self._graph_pool = torch.cuda.graph_pool_handle()
        self._pinned: dict[int, Tensor] = {}  # by address
        # If memory were freed while pinned, its address would lead the driver to the old pages.
        weakref.finalize(self, _unpin_all, self._pinned).atexit = False

    def pin(self, memory: Tensor) -> int | None:
        """Pins bytes where they lie. Returns their address for a kernel, or None if refused.

        This asks the driver, since a refusal through torch would surface again at its next launch.
        """
        [failed] = driver.cuMemHostRegister(memory.data_ptr(), memory.numel(), _PORTABLE_AND_MAPPED)
        if failed:
            return None
        self._pinned[memory.data_ptr()] = memory
        failed, address = driver.cuMemHostGetDevicePointer(memory.data_ptr(), 0)
        return None if failed else int(address)

    @property
    def pinned_bytes(self) -> int:
        """Of all that `pin` has pinned."""
        return sum(memory.numel() for memory in self._pinned.values())

    def unpin(self, memory: Tensor) -> None:
        """For memory that nothing queued uses."""
        if self._pinned.pop(memory.data_ptr(), None) is not None:
            driver.cuMemHostUnregister(memory.data_ptr())

    def pinned_zeros(self, *shape: int, dtype: torch.dtype) -> Tensor:
        """A buffer that the engine cannot run without."""
        try:
            return torch.zeros(shape, dtype=dtype, pin_memory=True)
        except RuntimeError:
            raise ResourceError(
                "The system refused to pin the few megabytes of RAM through which the CPU and the "
                "GPU talk. Close other programs that use the GPU, or use --device cpu."
            ) from None

    def mapped(self, pinned: Tensor) -> Tensor:
        """The same memory as a tensor on the GPU, whose kernels reach it over PCIe."""
        layout = {**pinned.numpy().__array_interface__, "version": 2}
        return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=layout), device=self.device)

    def staged(self, values: Any, dtype: torch.dtype | None = None) -> Tensor:
        """A pinned copy of a small array, for a queued copy to read later."""
        return torch.as_tensor(values, dtype=dtype).pin_memory()

    def write(self, target: Tensor, values: Any) -> None:
        """In order with the kernels."""
        target.copy_(self.staged(values, target.dtype), non_blocking=True)

    def copy_in(self, target: Tensor, source: Tensor) -> None:
        """From RAM that outlives the copy, in order with the kernels.

        torch would refuse it in a graph, since it does not see that `pin` has pinned a view.
        """
        assert target.is_contiguous() and source.is_contiguous() and target.nbytes == source.nbytes
        copy = RawCopy(target.data_ptr(), source.data_ptr(), source.nbytes)
        _queue_copy(copy, torch.cuda.current_stream())

    def read(self, source: Tensor) -> Tensor:
        """A copy in RAM, in order with the kernels. It is valid once a later event has happened."""
        return source.to("cpu", non_blocking=True)

    def signal(self, flag: Tensor, value: int) -> None:
        """Sets an int32 of `pinned_zeros`, once the CPU can see all that was queued before."""
        _queue(driver.cuStreamWriteValue32, flag, value, 0)

    def wait_for(self, flag: Tensor, value: int) -> None:
        """Holds back what is queued from now on, until an int32 of `pinned_zeros` has this value.

        No kernel runs meanwhile, so the wait may outlast a display's watchdog.
        """
        equal = driver.CUstreamWaitValue_flags.CU_STREAM_WAIT_VALUE_EQ
        _queue(driver.cuStreamWaitValue32, flag, value, equal.value)

    def record_event(self, sleeps: bool = False) -> Any:
        """After the kernels that are queued. A wait for it spins, unless it `sleeps`."""
        event = torch.cuda.Event(blocking=sleeps)
        event.record()
        return event

    def record_timed_event(self) -> Any:
        return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))

    def upload(
        self, pairs: Sequence[tuple[Tensor, Tensor]], after: Any, raw: Sequence[RawCopy] = ()
    ) -> Upload:
        """Makes each `(target, source)` copy and each raw one, once the event `after` happens."""
        stream = self._copy_stream
        if after:
            stream.wait_event(after)
        start = stream.record_event(torch.cuda.Event(enable_timing=True))
        with torch.cuda.stream(stream):
            for target, source in pairs:
                target.copy_(source, non_blocking=True)
        for copy in raw:
            _queue_copy(copy, stream)
        return Upload(start, stream.record_event(torch.cuda.Event(enable_timing=True)))

    def capture(self, launch: Callable[[], _Result]) -> tuple[Callable[[], None], _Result]:
        """Returns a function that launches the same kernels again, and the tensors they fill."""
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), self._graph_pool):
            return graph.replay, launch()

    def synchronize(self) -> None:
        """Waits for all streams."""
        torch.cuda.synchronize()

    def close(self) -> None:
        self.synchronize()
        _unpin_all(self._pinned)


def _queue_copy(copy: RawCopy, stream: Any) -> None:
    [failed] = driver.cuMemcpyHtoDAsync(*copy, stream.cuda_stream)
    if failed:
        raise ResourceError(f"A copy to the GPU failed with {failed.name}. Start again.")


def _queue(operation: Callable[..., Any], flag: Tensor, value: int, options: int) -> None:
    [failed] = operation(torch.cuda.current_stream().cuda_stream, flag.data_ptr(), value, options)
    if failed:
        raise ResourceError(
            f"The driver does not let the GPU wait for the CPU ({failed.name}). Update it, or use "
            "--device cpu."
        )


@contextlib.contextmanager
def briefly_pinned(memory: Tensor) -> Iterator[None]:
    """For quick copies that end inside the block. A refusal only makes them slower."""
    [failed] = driver.cuMemHostRegister(memory.data_ptr(), memory.numel(), 0)
    try:
        yield
    finally:
        if not failed:
            driver.cuMemHostUnregister(memory.data_ptr())


def _unpin_all(pinned: dict[int, Tensor]) -> None:
    if pinned:
        torch.cuda.synchronize()
    while pinned:
        address, _memory = pinned.popitem()  # the tensor lives until it is unpinned
        driver.cuMemHostUnregister(address)
