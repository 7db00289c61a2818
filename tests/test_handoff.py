"""Experts in RAM give what they would have given on the GPU, by either road."""

import pytest
import torch

from localmla.checkpoint.config import parse_architecture
from localmla.checkpoint.settings import Settings
from localmla.engine.experts.handoff import HandOff
from localmla.engine.experts.spill import HostSpill
from localmla.engine.kernels.cpu.backend import CpuKernels
from localmla.engine.kernels.reference import ReferenceKernels
from localmla.engine.loading import Loader
from localmla.engine.memory import Arena
from localmla.engine.weights import Routing
from localmla.quant.random_weights import RandomWeights
from tests.kernels.conftest import triton_backend
from tests.support.compare import error
from tests.support.tiny import tiny


def decoder_with(resident, device):
    source = RandomWeights(parse_architecture(Settings(tiny("v2-lite"), "tiny")))
    arenas = Arena(2**20, device), Arena(2**20, torch.device("cpu"))
    return Loader(source, *arenas, resident).load(1, lambda: None)


@pytest.mark.parametrize("resident", [0, 2])
@pytest.mark.parametrize("in_graph", [False, True])
def test_spilled_experts_add_what_is_missing(resident, in_graph):
    gpu, device, _ = triton_backend()
    whole, split = decoder_with(6, device), decoder_with(resident, device)
    spill = HostSpill(split, CpuKernels(2))
    if in_graph:
        spill = HandOff(spill, gpu, 4, 3)
    for tokens in (1, 4, 2):
        if in_graph:
            spill.announce(tokens)
        for layer in (1, 2):
            x = torch.randn(tokens, 64, device=device) * 0.1
            weights, experts = torch.rand(tokens, 6, device=device).topk(3)
            routing, expected = Routing(experts.int(), weights), x.clone()
            spill.start(layer, x, routing)
            gpu.add_feed_forward(x, split.layers[layer].feed_forward, routing)
            spill.finish(layer, x)
            block = whole.layers[layer].feed_forward
            ReferenceKernels(rounds=True).add_feed_forward(expected, block, routing)
            assert error(x, expected) < 0.01


@pytest.mark.gpu
def test_a_wait_that_nobody_answers_ends():
    gpu, device, _ = triton_backend()
    hand_off = HandOff(HostSpill(decoder_with(2, device), CpuKernels(1)), gpu, 1, 3)
    for layer in (2, 2):  # never announced; the second wait ends at once
        hand_off.finish(layer, torch.zeros(1, 64, device=device))
    torch.cuda.synchronize()
    assert hand_off.timed_out()
    assert "no answer" in str(hand_off.recover()) and not hand_off.timed_out()
