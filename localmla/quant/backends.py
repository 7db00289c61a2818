"""Where, and on which kernels, calibration and `eval` run a model."""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from localmla.checkpoint.cache_specs import CacheType
from localmla.checkpoint.reader import WeightSource
from localmla.engine.kernels.interface import Kernels
from localmla.engine.kernels.reference import ReferenceKernels
from localmla.engine.planning.footprint import Footprint
from localmla.engine.startup import cpu_kernels, gpu_kernels, uses_gpu
from localmla.errors import ResourceError
from localmla.platform.cpu import default_threads
from localmla.reporting import Reporter


class Backend(NamedTuple):
    device: torch.device
    kernels: Callable[[], Kernels]  # made anew for each load, as they may keep what they have seen
    cache_type: CacheType


def choose_device(wish: str, reporter: Reporter) -> torch.device:
    return torch.device("cuda" if uses_gpu(wish, reporter) else "cpu")


def real_backend(source: WeightSource, device: torch.device, threads: int | None = None) -> Backend:
    """The kernels and the cache that `run` would use."""
    footprint = Footprint.of(source.architecture, source.format)
    if device.type == "cuda":
        return Backend(device, lambda: gpu_kernels(footprint), footprint.cache_type())
    count = threads or default_threads(beside_gpu=False)
    return Backend(device, lambda: cpu_kernels(count), footprint.cache_type())


def exact_backend(device: torch.device) -> Backend:
    return Backend(device, ReferenceKernels, "float32")


def walking_backend(source: WeightSource, device: torch.device, threads: int | None) -> Backend:
    """On a GPU the reference kernels are fast enough, compile nothing and add in a fixed order."""
    on_gpu = device.type == "cuda"
    return exact_backend(device) if on_gpu else real_backend(source, device, threads)


@contextlib.contextmanager
def torch_threads(threads: int | None) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(threads or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextlib.contextmanager
def explained_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise ResourceError(
            "The GPU ran out of memory. Close other programs that use it, or run on the CPU by "
            "setting CUDA_VISIBLE_DEVICES to nothing."
        ) from None
