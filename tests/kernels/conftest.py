import platform

import pytest
import torch

from localmla.engine.kernels.cpu.backend import CpuKernels, instruction_sets
from tests.support.backends import Backend, triton_backend

DESKTOP = pytest.param("triton desktop", marks=pytest.mark.gpu)
LEAVES = ["neon_dot"] if platform.machine() == "aarch64" else ["avx512_vnni", "avx_vnni", "avx2"]


@pytest.fixture(params=[*LEAVES, "portable", "triton", DESKTOP])
def backend(request):
    if request.param.startswith("triton"):
        return triton_backend(desktop=request.param != "triton")
    if request.param not in instruction_sets():
        pytest.skip(f"this processor has no {request.param}")
    return Backend(CpuKernels(3, request.param), torch.device("cpu"), False)
