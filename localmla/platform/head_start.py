"""Shortens a process's start, of which much goes into waiting for torch, CUDA and Triton."""

import contextlib
import gc
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from localmla.platform.gpu_check import GpuFacts

# The helpers often need the GIL for a moment, and would wait 5 ms for it each time.
_SWITCH_INTERVAL_S = 1e-4


@contextlib.contextmanager
def head_start(device: str) -> Iterator[None]:
    """Around the start of a process's one model: threads get the GPU ready meanwhile.

    Their errors are dropped, since the start meets them again, and explains them.
    """
    is_fresh = "torch" not in sys.modules
    if is_fresh:
        gc.disable()  # imports make many objects and no garbage
    try:
        import torch
    finally:
        if is_fresh:
            gc.freeze()
            gc.enable()
    with _quick_switches(), ThreadPoolExecutor(2) as helpers:
        if device != "cpu" and GpuFacts.gather().problem is None:
            helpers.submit(torch.cuda.mem_get_info)  # makes the CUDA context
            from triton.runtime import cache

            helpers.submit(lambda: cache.triton_key())  # hashes Triton's 400 MB
        yield
    if is_fresh:
        gc.freeze()  # or each full collection would hold up a reply


@contextlib.contextmanager
def _quick_switches() -> Iterator[None]:
    usual_s = sys.getswitchinterval()
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    try:
        yield
    finally:
        sys.setswitchinterval(usual_s)
