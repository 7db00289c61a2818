import dataclasses

import pytest
import torch

from localmla.checkpoint.architecture import Mixture
from localmla.engine.kernels.batch import PADDING
from localmla.engine.kernels.weights import FeedForward, Router, Routing
from localmla.formats.format import FP8, NF4, W8A8, Format
from tests.kernels import parts
from tests.kernels.parts import AWQ, BF16, GPTQ, INT4, INT8
from tests.support.compare import error, worst_row_error

MIXTURES = {
    "softmax": Mixture(64, 6, 0),
    "renormalised": Mixture(5, 2, 0, normalize=True),
    "best of groups": Mixture(160, 6, 0, groups=8, kept_groups=3, scale=16.0),
    "biased groups": Mixture(24, 4, 0, True, True, 3, 2, True, 2.5),
    "biased": Mixture(384, 8, 0, sigmoid=True, biased=True, normalize=True, scale=1.8),
}


def routed(kernels, x, norm, router, padded=False):
    router = dataclasses.replace(router, usage=torch.zeros_like(router.usage))
    batch = parts.batch([(0, 0, len(x))], x.new_zeros(1, 1, dtype=torch.int32))
    if padded:
        batch.positions[-1] = PADDING
    return kernels.route(x, norm, router, batch), router.usage


def router_for(mixture, device):
    # Biases this close to a large number choose wrongly in anything less than float32.
    bias = torch.randn(mixture.experts, device=device) * 0.1 - 7 if mixture.biased else None
    usage = torch.zeros(mixture.experts, dtype=torch.int64, device=device)
    return Router(mixture, parts.matrix(mixture.experts, 96, BF16, device), bias, usage)


@pytest.mark.parametrize(
    ("mixture", "tokens"), [*((m, 2) for m in MIXTURES), ("biased groups", 67)]
)
def test_routing(backend, mixture, tokens):
    router, norm = router_for(MIXTURES[mixture], backend.device), parts.norm(96, backend.device)
    x = torch.randn(tokens, 96, device=backend.device)
    routing, usage = routed(backend.kernels, x, norm, router, padded=backend.triton)
    expected, expected_usage = routed(
        backend.reference(tokens), x, norm, router, padded=backend.triton
    )
    assert torch.equal(routing.experts, expected.experts)
    assert error(routing.weights, expected.weights) < 2e-5
    assert torch.equal(usage, expected_usage)


@pytest.mark.parametrize(
    "mixture", [MIXTURES["biased groups"], Mixture(4, 2, 0, True, True, 2, 1, True)]
)
def test_a_nan_picks_real_experts(backend, mixture):
    router, norm = router_for(mixture, backend.device), parts.norm(96, backend.device)
    x = torch.full((1, 96), torch.nan, device=backend.device)
    routing, usage = routed(backend.kernels, x, norm, router)
    assert routing.experts.unique().tolist() == usage.nonzero()[:, 0].tolist()
    assert routing.weights.isnan().all()


def check_feed_forward(backend, tokens, hidden, dense, experts, top_k=3, activation="silu"):
    device = backend.device
    block = FeedForward(
        parts.norm(hidden, device),
        activation,
        0.6,
        parts.mlps([True], hidden, *dense, device) if dense else None,
        parts.mlps(experts[0], hidden, *experts[1:], device) if experts else None,
    )
    routing = None
    if experts:
        weights, picks = torch.rand(tokens, len(experts[0]), device=device).topk(top_k)
        routing = Routing(picks.int(), weights)
        routing.experts[1:2] = -1  # padding
    x = torch.randn(tokens, hidden, device=device) * 0.1
    actual, expected = x.clone(), x.clone()
    backend.kernels.add_feed_forward(actual, block, routing)
    backend.reference(tokens).add_feed_forward(expected, block, routing)
    # Tensor cores' hidden state passes through bf16, so some of its coarse levels round otherwise.
    layouts = [
        each for mlps in (block.dense, block.experts) if mlps for each in mlps.layouts.distinct
    ]
    coarse = {FP8, NF4, W8A8} & {layout.down.format for layout in layouts}
    tolerance = 0.005 if not backend.triton else 0.05 if coarse else 0.015
    assert worst_row_error(actual, expected) < tolerance


SOME_ELSEWHERE = [True, False, True, True, True, False, True]


@pytest.mark.parametrize("tokens", [1, 3, 21])
@pytest.mark.parametrize(
    ("dense", "experts"),
    [
        ((192, INT8), (SOME_ELSEWHERE, 96, INT4)),
        (None, ([True] * 4, 160, INT4)),
        ((96, INT4), None),
        ((64, BF16), (SOME_ELSEWHERE, 96, BF16)),
        ((128, Format("int4", 64)), (SOME_ELSEWHERE, 96, Format("int8", 32))),
    ],
)
def test_feed_forward(backend, tokens, dense, experts):
    check_feed_forward(backend, tokens, 192, dense, experts)


@pytest.mark.parametrize("tokens", [1, 9])
@pytest.mark.parametrize(("dense", "experts"), [(FP8, W8A8), (GPTQ, FP8), (NF4, GPTQ), (AWQ, NF4)])
def test_feed_forward_in_other_formats(backend, tokens, dense, experts):
    check_feed_forward(backend, tokens, 192, (160, dense), ([True, False, True], 160, experts), 2)


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "relu"])
def test_other_gates(backend, activation):
    check_feed_forward(backend, 1, 64, (64, INT8), None, activation=activation)


@pytest.mark.parametrize("tokens", [1, 4, 16, 150, 700])
def test_feed_forward_at_full_width(backend, tokens):
    backend.skip_if_interpreted()
    if tokens > 16 and not backend.triton:
        tokens //= 10
    check_feed_forward(backend, tokens, 2048, (2816, INT8), ([True] * 7 + [False], 1408, INT4), 6)
