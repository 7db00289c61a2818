"""Shortens a process's start, of which much goes into waiting for torch, CUDA and Triton."""

import contextlib
import ctypes
import gc
import os
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from localmla.platform.gpu_check import GpuFacts

# The helpers often need the GIL for a moment, and would wait 5 ms for it each time.
_SWITCH_INTERVAL_S = 1e-4
_DRIVER = "libcuda.so.1"


@contextlib.contextmanager
def head_start(device: str) -> Iterator[None]:
    """Around the start of a process's one model: threads get the GPU ready meanwhile.

    Their errors are dropped, since the start meets them again, and explains them.
    """
    is_fresh = "torch" not in sys.modules
    with contextlib.ExitStack() as held, _quick_switches(), ThreadPoolExecutor(3) as helpers:
        if device != "cpu" and is_fresh:
            os.environ.setdefault("CUDA_MODULE_LOADING", "LAZY")  # torch would set it too late
            helpers.submit(held.enter_context, _primary_context())
        if is_fresh:
            gc.disable()  # imports make many objects and no garbage
        try:
            import torch
        finally:
            if is_fresh:
                gc.freeze()
                gc.enable()
        if device != "cpu" and GpuFacts.gather().problem is None:
            helpers.submit(torch.cuda.mem_get_info)  # torch takes the context over
            from triton.runtime import cache

            helpers.submit(lambda: cache.triton_key())  # hashes Triton's 400 MB
        yield
    if is_fresh:
        gc.freeze()  # or each full collection would hold up a reply


@contextlib.contextmanager
def _primary_context() -> Iterator[None]:
    """Starts the driver and makes the CUDA context that torch will use, without waiting for torch.

    The context outlives this only if torch holds it by then.
    """
    driver, card, context = ctypes.CDLL(_DRIVER), ctypes.c_int(), ctypes.c_void_p()
    failed = (
        driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(card), 0)
        or driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), card)
    )
    try:
        yield
    finally:
        if not failed:
            driver.cuDevicePrimaryCtxRelease_v2(card)


@contextlib.contextmanager
def _quick_switches() -> Iterator[None]:
    usual_s = sys.getswitchinterval()
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    try:
        yield
    finally:
        sys.setswitchinterval(usual_s)
