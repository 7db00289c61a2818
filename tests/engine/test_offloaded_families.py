"""Each family's own kind of experts, served in every way. Without a GPU, Triton is interpreted."""

import contextlib

import numpy as np
import pytest
import torch

from localmla.engine.kernels.cpu.backend import CpuKernels
from localmla.engine.kernels.reference import ReferenceKernels
from localmla.engine.kernels.weights import Routing
from localmla.engine.model.layer import ApartLayer
from localmla.engine.model.loading import Loader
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
PLAN = Plan(256, 1, 64, "bfloat16", 1, 6, "cached", expert_slots=0, ring_slots=8)
# An expert must have two groups of hidden columns, for the GPU and the CPU to share it.
FAMILIES = {
    "qwen3.6-35b-a3b": {"moe_intermediate_size": 64},
    "qwen3.8-flash-next": {"moe_intermediate_size": 64},
    "v4-flash": {"moe_intermediate_size": 64, "num_hash_layers": 2},
    "gpt-oss-20b": {"intermediate_size": 64},
    "gemma-4-26b-a4b": {"moe_intermediate_size": 64},
    "inkling-2-mini": {"intermediate_size": 64, "num_hidden_layers": 2},
    "nemotron-3-nano": {"moe_intermediate_size": 64},
    "nemotron-3-super": {"moe_intermediate_size": 64},
}


def decoder_of(shape, resident, device):
    source = LifelikeWeights(inventory_of(tiny(shape, **FAMILIES[shape])).architecture)
    arenas = Arena(2**21, device), Arena(2**21, CPU, PAGE_BYTES)
    return Loader(source, *arenas, resident).load(256, 1, lambda: None)


def mlps_of(kernels, visit, x, routing, offloader=None):
    """What the visit's MLPs add, by the operation that its family uses."""
    block = visit.layer.feed_forward
    own = offloader.start(visit.place, x, routing) if offloader else routing
    if isinstance(visit.layer, ApartLayer):
        out = kernels.feed_forward(x, block, own)[1]
    else:
        kernels.add_feed_forward(out := x.clone(), block, own)
    if offloader:
        offloader.finish(visit.place, out)
    return out


def check_visits(gpu, decoder, whole, offloader, tokens):
    """The first one, and on to the first repeat if the model loops. Two picks are not in VRAM."""
    architecture = decoder.architecture
    loops = len(architecture.visits) > len(architecture.layers)
    for place in range(len(architecture.layers) + 1 if loops else 1):
        x = torch.randn(tokens, architecture.expert_input, device=gpu.torch_device) * 0.1
        picks = x.new_tensor([[0, 2 + token % 2, 4] for token in range(tokens)], dtype=torch.int32)
        routing = Routing(picks, x.new_ones(tokens, 3) / 2)
        actual = mlps_of(gpu, decoder.visits[place], x, routing, offloader)
        expected = mlps_of(ReferenceKernels(rounds=True), whole.visits[place], x, routing)
        assert worst_row_error(actual, expected) < 0.03


@pytest.mark.parametrize("shape", FAMILIES)
def test_every_offloader_gives_what_the_whole_layer_does(shape):
    gpu, device, _ = triton_backend()
    decoder, whole = decoder_of(shape, 1, device), decoder_of(shape, 6, device)
    host, cuda = HostExperts(decoder, CpuKernels(1)), some_cuda()
    check_visits(gpu, decoder, whole, SynchronousOffloader(host), 1)
    options = Options(pcie_share=0.3, keeps_history=False)
    offload = OffloadManager(decoder, [], gpu.device, cuda, host, PLAN, options, Reporter())
    with contextlib.closing(offload):
        offload.prefill.balance.cpu_s = offload.prefill.balance.pcie_s
        check_visits(gpu, offload.decoder, whole, offload.prefill, 5)
        assert offload.prefill.streamed_experts and offload.prefill.mailbox.served()[1]
        offload.decode.announce(1)
        check_visits(gpu, offload.decoder, whole, offload.decode, 1)
        assert offload.decode.mailbox.routing.experts[0].max() >> 16  # a pick was shared


def test_each_visit_of_a_loop_counts_for_its_layer():
    gpu, device, _ = triton_backend()
    decoder = decoder_of("inkling-2-mini", 1, device)
    host, options = HostExperts(decoder, CpuKernels(1)), Options(keeps_history=False)
    offload = OffloadManager(decoder, [], gpu.device, some_cuda(), host, PLAN, options, Reporter())
    with contextlib.closing(offload):
        assert decoder.architecture.visits == (0, 1, 1, 1)
        offload.after_step(np.array([[[0], [0], [5], [5]]]), offload.in_vram)
        report = offload.report()
    assert report.uses.tolist() == [[1, 0, 0, 0, 0, 0], [1, 0, 0, 0, 0, 2]] and report.hits == 2
