"""Pins the experts in RAM, as far as the system allows, so that the GPU can read them."""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from localmla.engine.kernels.weights import Mlps
from localmla.platform.allocation import allocate
from localmla.platform.cuda import Cuda
from localmla.reporting import Reporter
from localmla.sizes import MIB, show_memory

STEP_BUFFER_BYTES = 64 * MIB  # torch pins a step's inputs and outputs as they are first needed


@contextlib.contextmanager
def keeping_headroom(cuda: Cuda, nbytes: int) -> Iterator[None]:
    """Whatever is pinned inside leaves so much of the system's quota for what is pinned later."""
    headroom = allocate(nbytes, torch.device("cpu"))
    cuda.pin(headroom)
    try:
        yield
    finally:
        cuda.unpin(headroom)


def pin_experts(
    layers: Sequence[Mlps], cuda: Cuda, budget_bytes: float, reporter: Reporter
) -> np.ndarray:
    """`[layers, experts]`: each one's address for a kernel, or 0. Layers are pinned whole."""
    addresses, pinned_bytes = np.zeros((len(layers), len(layers[0].slots)), np.int64), 0
    for index, experts in enumerate(layers):
        if pinned_bytes + experts.memory.numel() > budget_bytes:
            break
        if (start := cuda.pin(experts.memory.flatten())) is None:
            reporter.notice(
                f"The system refused to pin more than {show_memory(pinned_bytes)} of RAM. "
                "The model runs, but reads long prompts more slowly."
            )
            break
        pinned_bytes += experts.memory.numel()
        on_host = experts.addresses.numpy()
        addresses[index] = np.where(on_host == 0, 0, on_host - experts.memory.data_ptr() + start)
    return addresses
