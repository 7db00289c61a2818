"""Each family's own kind of experts, served in every way. Without a GPU, Triton is interpreted."""

import contextlib

import pytest
import torch

from localmla.engine.kernels.cpu.backend import CpuKernels
from localmla.engine.kernels.reference import ReferenceKernels
from localmla.engine.kernels.weights import Routing
from localmla.engine.model.decoder import add_mlps
from localmla.engine.model.loading import Loader
from localmla.engine.model.residual import Residual
from localmla.engine.offload.host import HostExperts
from localmla.engine.offload.manager import OffloadManager
from localmla.engine.offload.synchronous import SynchronousOffloader
from localmla.engine.options import Options
from localmla.engine.planning.plan import Plan
from localmla.platform.allocation import PAGE_BYTES, Arena
from localmla.reporting import Reporter
from tests.support.backends import triton_backend
from tests.support.compare import worst_row_error
from tests.support.cuda import some_cuda
from tests.support.lifelike import LifelikeWeights
from tests.support.sources import inventory_of
from tests.support.tiny import tiny

CPU = torch.device("cpu")
PLAN = Plan(256, 1, 64, "bfloat16", 1, 6, expert_slots=0, ring_slots=8)
# An expert must have two groups of hidden columns, for the GPU and the CPU to share it.
FAMILIES = {
    "qwen3.6-35b-a3b": {"moe_intermediate_size": 64},
    "gpt-oss-20b": {"intermediate_size": 64},
    "gemma-4-26b-a4b": {"moe_intermediate_size": 64},
}


def decoder_of(shape, resident, device):
    source = LifelikeWeights(inventory_of(tiny(shape, **FAMILIES[shape])).architecture)
    arenas = Arena(2**21, device), Arena(2**21, CPU, PAGE_BYTES)
    return Loader(source, *arenas, resident).load(256, 1, lambda: None)


def check_first_layer(gpu, decoder, whole, offloader, tokens):
    """The first pick is in VRAM, and the other two are not."""
    x = torch.randn(tokens, 64, device=gpu.torch_device) * 0.1
    picks = x.new_tensor([[0, 2 + token % 2, 4] for token in range(tokens)], dtype=torch.int32)
    routing, actual, expected = Routing(picks, x.new_ones(tokens, 3) / 2), x.clone(), x.clone()
    add_mlps(gpu, decoder.visits[0], Residual(actual), routing, offloader, [], None)
    add_mlps(
        ReferenceKernels(rounds=True), whole.visits[0], Residual(expected), routing, None, [], None
    )
    assert worst_row_error(actual, expected) < 0.03


@pytest.mark.parametrize("shape", FAMILIES)
def test_every_offloader_gives_what_the_whole_layer_does(shape):
    gpu, device, _ = triton_backend()
    decoder, whole = decoder_of(shape, 1, device), decoder_of(shape, 6, device)
    host, cuda = HostExperts(decoder, CpuKernels(1)), some_cuda()
    check_first_layer(gpu, decoder, whole, SynchronousOffloader(host), 1)
    options = Options(pcie_share=0.3, keeps_history=False)
    offload = OffloadManager(decoder, [], gpu.device, cuda, host, PLAN, options, Reporter())
    with contextlib.closing(offload):
        offload.prefill.balance.cpu_s = offload.prefill.balance.pcie_s
        check_first_layer(gpu, offload.decoder, whole, offload.prefill, 5)
        assert offload.prefill.streamed_experts and offload.prefill.mailbox.served()[1]
        offload.decode.announce(1)
        check_first_layer(gpu, offload.decoder, whole, offload.decode, 1)
        assert 1 < offload.decode.totals().cpu_picks < 2  # one was shared
