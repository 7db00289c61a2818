import dataclasses

import pytest
import torch

from localmla.checkpoint.architecture import UNGATED, Mixture
from localmla.engine.kernels.batch import PADDING
from localmla.engine.kernels.weights import ExpertBiases, FeedForward, Router, Routing
from localmla.formats.format import FP8, INT2, INT3, NF4, W8A8, Format
from tests.kernels import parts
from tests.kernels.parts import AWQ, BF16, GPTQ, INT4, INT8
from tests.support.compare import error, worst_row_error

MXFP4 = Format.of_blocks("mxfp4")
MIXTURES = {
    "softmax": Mixture(64, 6, 0),
    "renormalised": Mixture(5, 2, 0, normalize=True),
    "best of groups": Mixture(160, 6, 0, groups=8, kept_groups=3, scale=16.0),
    "biased groups": Mixture(24, 4, 0, True, True, 3, 2, True, 2.5),
    "biased": Mixture(384, 8, 0, sigmoid=True, biased=True, normalize=True, scale=1.8),
    "root of softplus": Mixture(256, 6, 0, biased=True, normalize=True, root_softplus=True),
    "many": Mixture(512, 10, 0, normalize=True),
}


def routed(kernels, x, norm, router, padded=False, tokens=None):
    router = dataclasses.replace(router, usage=torch.zeros_like(router.usage))
    batch = parts.batch([(0, 0, len(x))], x.new_zeros(1, 1, dtype=torch.int32))
    if padded:
        batch.positions[-1] = PADDING
    return kernels.route(x, norm, router, batch, tokens), router.usage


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


@pytest.mark.parametrize("tokens", [1, 6])
@pytest.mark.parametrize("vector", ["logit_bias", "expert_scales"])
def test_routing_with_a_vector_for_the_experts(backend, vector, tokens):
    device, mixture = backend.device, Mixture(13, 4, 0, normalize=True)
    values = {vector: torch.rand(mixture.experts, device=device) * 3}
    router = dataclasses.replace(router_for(mixture, device), **values)
    x, norm = torch.randn(tokens, 96, device=device), parts.norm(96, device)
    routing, _ = routed(backend.kernels, x, norm, router)
    expected, _ = routed(backend.reference(tokens), x, norm, router)
    assert torch.equal(routing.experts, expected.experts)
    assert error(routing.weights, expected.weights) < 2e-5


def test_a_table_picks_and_the_router_weighs(backend):
    device, mixture = backend.device, Mixture(13, 3, 0, normalize=True, root_softplus=True)
    picks = torch.tensor([[0, 1, 2], [12, 5, 7], [4, 9, 4]], dtype=torch.int32, device=device)
    router = dataclasses.replace(router_for(mixture, device), picks=picks)
    x, tokens = torch.randn(3, 96, device=device), torch.tensor([2, 1, 1], device=device).int()
    norm, weights = parts.norm(96, device), []
    for kernels in backend.kernels, backend.reference(3):
        routing, _ = routed(kernels, x, norm, router, tokens=tokens)
        weights.append(x.new_zeros(3, 13).scatter_add(1, routing.experts.long(), routing.weights))
    assert error(*weights) < 2e-5
    assert weights[0].nonzero()[:, 1].tolist() == [4, 9, 5, 7, 12, 5, 7, 12]


@pytest.mark.parametrize(
    "mixture", [MIXTURES["biased groups"], Mixture(4, 2, 0, True, True, 2, 1, True)]
)
def test_a_nan_picks_real_experts(backend, mixture):
    router, norm = router_for(mixture, backend.device), parts.norm(96, backend.device)
    x = torch.full((1, 96), torch.nan, device=backend.device)
    routing, usage = routed(backend.kernels, x, norm, router)
    assert routing.experts.unique().tolist() == usage.nonzero()[:, 0].tolist()
    assert routing.weights.isnan().all()


def block_and_inputs(device, tokens, hidden, dense, experts, top_k=3, activation="silu", **fields):
    gated = activation != UNGATED
    block = FeedForward(
        parts.norm(hidden, device),
        activation,
        0.6,
        parts.mlps([True], hidden, *dense, device, gated) if dense else None,
        parts.mlps(experts[0], hidden, *experts[1:], device, gated) if experts else None,
        **fields,
    )
    routing = None
    if experts:
        weights, picks = torch.rand(tokens, len(experts[0]), device=device).topk(top_k)
        routing = Routing(picks.int(), weights)
        routing.experts[1:2] = -1  # padding
    return block, routing, torch.randn(tokens, hidden, device=device) * 0.1


def check_feed_forward(backend, tokens, *arguments, **fields):
    block, routing, x = block_and_inputs(backend.device, tokens, *arguments, **fields)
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


@pytest.mark.parametrize("tokens", [1, 3, 4, 21])
@pytest.mark.parametrize(
    ("dense", "experts"),
    [
        ((192, INT8), (SOME_ELSEWHERE, 96, INT4)),
        (None, ([True] * 4, 160, INT4)),
        ((96, INT4), None),
        ((64, BF16), (SOME_ELSEWHERE, 96, BF16)),
        ((128, Format("int4", 64)), (SOME_ELSEWHERE, 96, Format("int8", 32))),
        ((64, INT8), (SOME_ELSEWHERE, 160, [(INT3, INT3, INT2), (INT2, INT4, INT3)])),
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


def dense_gate(hidden, device):
    return torch.randn(hidden, device=device) * 4 * hidden**-0.5


def expert_biases(count, hidden, width, device):
    """Many of the gates and ups reach gpt-oss's clamp, and the result is as large as `down`."""
    gate_up = torch.randn(count, 2, width, device=device) * 6
    return ExpertBiases(gate_up, torch.randn(count, hidden, device=device) * 10)


@pytest.mark.parametrize("tokens", [1, 2, 3, 9])
@pytest.mark.parametrize("dense", [(64, INT4), (96, INT8)], ids=["like an expert", "unlike"])
def test_a_gate_on_the_shared_expert(backend, dense, tokens):
    experts, gate = ([True, False, True], 64, INT4), dense_gate(96, backend.device)
    check_feed_forward(backend, tokens, 96, dense, experts, 2, dense_gate=gate)


@pytest.mark.parametrize(
    ("tokens", "format"), [(1, MXFP4), (3, INT4), (1, BF16), (9, MXFP4), (9, W8A8)]
)
def test_experts_with_biases_and_a_clamp(backend, tokens, format):
    experts, biases = ([True, False, True], 96, format), expert_biases(3, 160, 96, backend.device)
    check_feed_forward(backend, tokens, 160, None, experts, 2, "clamped_swiglu", biases=biases)


@pytest.mark.parametrize("tokens", [1, 9])
@pytest.mark.parametrize("kind", ["softcapped_swiglu", "limited_swiglu"])
def test_experts_with_caps(backend, kind, tokens):
    """Inputs of this size reach both caps."""
    experts = [True] * 2, 64, INT8
    block, routing, x = block_and_inputs(backend.device, tokens, 128, None, experts, 2, kind)
    block.norm.weight.mul_(20)
    actual = backend.kernels.feed_forward(x, block, routing)[1]
    assert error(actual, backend.reference(tokens).feed_forward(x, block, routing)[1]) < 0.015


@pytest.mark.parametrize("groups", [1, 2])
def test_an_expert_that_is_shared_with_a_gpu_leaves_it_the_last_bias(backend, groups):
    """The GPU takes so many groups of 32 hidden columns."""
    if backend.triton:
        pytest.skip("this is the CPU's side of the mailbox")
    biases, experts = expert_biases(2, 64, 96, "cpu"), ([True] * 2, 96, BF16)
    block, _, x = block_and_inputs("cpu", 1, 64, None, experts, 1, "clamped_swiglu", biases=biases)
    whole, actual = Routing(torch.ones(1, 1).int(), torch.ones(1, 1)), torch.zeros_like(x)
    shared = whole._replace(experts=whole.experts + (groups << 16))
    backend.kernels.add_feed_forward_of(actual, x, block, shared)
    biases.down.zero_()
    block.experts.matrices(1)[1].codes[:, : 32 * groups] = 0
    assert error(actual, backend.reference(1).feed_forward(x, block, whole)[1]) < 1e-4


def check_two_parts(backend, tokens, hidden, dense, experts, top_k):
    own = parts.norm(hidden, backend.device)
    block, routing, x = block_and_inputs(
        backend.device, tokens, hidden, dense, experts, top_k, "gelu_tanh", dense_norm=own
    )
    given = x.clone()
    actual = backend.kernels.feed_forward(x, block, routing)
    assert torch.equal(x, given)
    expected = backend.reference(tokens).feed_forward(x, block, routing)
    present = expected.any(-1)
    assert not actual[~present].any()
    assert worst_row_error(actual[present], expected[present]) < (0.02 if backend.triton else 0.01)


@pytest.mark.parametrize(
    ("tokens", "dense", "experts"),
    [
        (1, (96, INT4), ([True, False, True], 32, INT4)),
        (9, (96, GPTQ), ([True, False, True], 32, INT8)),
        (3, (96, INT8), None),
        (3, None, ([True, False, True], 32, INT4)),
    ],
)
def test_the_dense_mlp_and_the_experts_apart(backend, tokens, dense, experts):
    check_two_parts(backend, tokens, 128, dense, experts, 2)


@pytest.mark.parametrize("tokens", [1, 70])
def test_other_families_at_full_width(backend, tokens):
    backend.skip_if_interpreted()
    held, device = [True, False, True], backend.device
    gate, biases = dense_gate(2048, device), expert_biases(3, 2880, 2880, device)
    check_feed_forward(backend, tokens, 2048, (512, INT8), (held, 512, INT4), 2, dense_gate=gate)
    if backend.triton:
        gpt_oss = None, (held, 2880, MXFP4), 2, "clamped_swiglu"
        check_feed_forward(backend, tokens, 2880, *gpt_oss, biases=biases)
        check_two_parts(backend, tokens, 2816, (2112, INT8), (held, 704, INT4), 2)


@pytest.mark.parametrize(
    ("tokens", "dense", "experts"), [(1, INT4, INT4), (3, BF16, GPTQ), (9, INT8, MXFP4)]
)
def test_mlps_without_a_gate(backend, tokens, dense, experts):
    held = [True, False, True]
    check_feed_forward(backend, tokens, 128, (128, dense), (held, 64, experts), 2, UNGATED)


@pytest.mark.parametrize("tokens", [1, 9])
def test_latent_experts_take_their_input_as_it_is(backend, tokens):
    experts = [True, False, True], 96, INT4
    block, routing, x = block_and_inputs(backend.device, tokens, 64, None, experts, 2, UNGATED)
    block = dataclasses.replace(block, norm=None)
    expected = backend.reference(tokens).feed_forward(x, block, routing)
    assert error(backend.kernels.feed_forward(x, block, routing), expected) < 0.015


@pytest.mark.parametrize("tokens", [1, 4, 16, 150, 700])
def test_feed_forward_at_full_width(backend, tokens):
    backend.skip_if_interpreted()
    if tokens > 16 and not backend.triton:
        tokens //= 10
    check_feed_forward(backend, tokens, 2048, (2816, INT8), ([True] * 7 + [False], 1408, INT4), 6)
