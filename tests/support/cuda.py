"""Stands in for `platform.cuda.Cuda` alone, so that all code above it runs with no GPU."""

import ctypes
import dataclasses
import math
import time

import torch

from localmla.errors import ResourceError


class _Event:
    """Everything has happened by the time that it is queued."""

    def query(self):
        return True

    def elapsed_time(self, other):
        return 0.0

    def wait(self):
        pass

    synchronize = wait


class FakeCuda:
    """The CPU is the device. Pinning is refused beyond `quota_bytes`, as on WSL 2."""

    device = torch.device("cpu")

    def __init__(self, quota_bytes=math.inf):
        self.free_bytes, self._pinned = quota_bytes, {}

    def pin(self, memory):
        if memory.nbytes > self.free_bytes:
            return None
        self.free_bytes -= memory.nbytes
        self._pinned[memory.data_ptr()] = memory.nbytes
        return memory.data_ptr()

    @property
    def pinned_bytes(self):
        return sum(self._pinned.values())

    def unpin(self, memory):
        self.free_bytes += self._pinned.pop(memory.data_ptr(), 0)

    def pinned_zeros(self, *shape, dtype):
        if (zeros := torch.zeros(shape, dtype=dtype)).nbytes > self.free_bytes:
            raise ResourceError("no pinned memory is left")
        self.free_bytes -= zeros.nbytes
        return zeros

    def mapped(self, pinned):
        return pinned

    def staged(self, values, dtype=None):
        return torch.as_tensor(values, dtype=dtype).clone()

    def write(self, target, values):
        target.copy_(self.staged(values, target.dtype))

    def copy_in(self, target, source):
        assert target.is_contiguous() and source.is_contiguous() and target.nbytes == source.nbytes
        ctypes.memmove(target.data_ptr(), source.data_ptr(), source.nbytes)

    def read(self, source):
        return source.clone()

    def signal(self, flag, value):
        flag.fill_(value)

    def wait_for(self, flag, value):
        while int(flag) != value:
            time.sleep(0)

    def record_event(self, sleeps=False):
        return _Event()

    record_timed_event = record_event

    def upload(self, pairs, after, raw=()):
        from localmla.platform.cuda import Upload

        for target, source in pairs:
            target.copy_(source)
        for copy in raw:
            ctypes.memmove(*copy)
        return Upload(_Event(), _Event())

    def capture(self, launch):
        """A replay launches again, and fills the tensors of the first time."""
        results = launch()

        def replay():
            for captured, fresh in zip(_tensors(results), _tensors(launch()), strict=True):
                if captured is not fresh:
                    captured.copy_(fresh)

        return replay, results

    def synchronize(self):
        pass

    close = synchronize


def _tensors(value):
    if isinstance(value, torch.Tensor):
        return [value]
    if dataclasses.is_dataclass(value):
        value = list(vars(value).values())
    return [t for item in value for t in _tensors(item)] if isinstance(value, list | tuple) else []


def skip_kernel(kernel, grid, *arguments, **options):
    """For `Device.launch`. Nothing runs: every token is a 7, and picks the first expert."""
    named = dict(zip(kernel.arg_names, arguments, strict=False)) | options
    for name, value in {"drawn": 7, "experts": 0}.items():
        if named.get(name) is not None:
            named[name].fill_(value)
    return named


def some_cuda():
    """The real one, if there is a GPU."""
    if not torch.cuda.is_available():
        return FakeCuda()
    from localmla.platform.cuda import Cuda

    return Cuda()
