from typing import NamedTuple

import pytest
import torch

from localmla.engine.kernels.cpu.backend import CpuKernels, instruction_sets
from localmla.engine.kernels.reference import ReferenceKernels
from localmla.sizes import KIB
from tests.support.interpreter import mend_interpreter


class Backend(NamedTuple):
    kernels: object
    device: torch.device
    triton: bool

    def twin(self, tokens):
        """The reference, rounding activations to int8 where this back end does."""
        return ReferenceKernels(rounds=not self.triton or tokens <= 4)

    def tolerance(self, tokens):
        """A level may round the other way, and tensor cores take bf16."""
        return 8e-3 if self.triton and tokens > 4 else 2e-3

    def skip_if_interpreted(self):
        if self.triton and self.device.type == "cpu":
            pytest.skip("too large for Triton's interpreter")


def triton_backend(desktop=False):
    pytest.importorskip("triton")
    from localmla.engine.kernels.gpu.backend import GpuKernels
    from localmla.engine.kernels.gpu.card import Card

    if torch.cuda.is_available():
        card, device = Card.current(), torch.device("cuda")
        if desktop:  # its tiles and launches, on whatever card is here
            card = Card("desktop", 86, 28, 99 * KIB)
    else:
        mend_interpreter()
        card, device = Card("interpreter", 86, 4, 99 * KIB), torch.device("cpu")
    return Backend(GpuKernels(card, device), device, True)


DESKTOP = pytest.param("triton desktop", marks=pytest.mark.gpu)


@pytest.fixture(params=["avx512_vnni", "avx_vnni", "avx2", "portable", "triton", DESKTOP])
def backend(request):
    if request.param.startswith("triton"):
        return triton_backend(desktop=request.param != "triton")
    if request.param not in instruction_sets():
        pytest.skip(f"this processor has no {request.param}")
    return Backend(CpuKernels(3, request.param), torch.device("cpu"), False)
