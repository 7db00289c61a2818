"""The small operations of a model whose residual is a list of sums."""

import pytest
import torch

from localmla.engine.kernels.reference import ReferenceKernels
from localmla.engine.kernels.weights import MessageGates, ShortConvolution
from tests.kernels import parts
from tests.support.compare import worst_row_error


def noise(backend, *shape):
    return torch.randn(shape, device=backend.device)


def error_of(backend, operation, *arguments):
    actual, expected = (
        getattr(kernels, operation)(*arguments) for kernels in (backend.kernels, ReferenceKernels())
    )
    return worst_row_error(actual.flatten(0, -2), expected.flatten(0, -2))


@pytest.mark.parametrize(("tokens", "width"), [(1, 96), (3, 1099)])
def test_a_norm_alone(backend, tokens, width):
    x, norm = noise(backend, tokens, width) * 5, parts.norm(width, backend.device)
    assert error_of(backend, "normalize", x, norm) < 1e-5


@pytest.mark.parametrize(
    ("sums", "queries", "tokens", "width"), [(1, 1, 1, 96), (5, 3, 3, 77), (8, 1, 2, 2304)]
)
def test_queries_mix_the_sums(backend, sums, queries, tokens, width):
    planes = [noise(backend, tokens, width) * 3**number for number in range(sums)]
    assert error_of(backend, "mix_sums", planes, noise(backend, queries, width) * 2) < 1e-5


def check_gates(backend, planes, count, tokens, hidden, rank):
    down = noise(backend, count, rank, 2 * hidden) * (2 * hidden) ** -0.5
    up = noise(backend, count, 2 * hidden, rank) * rank**-0.5
    gates = MessageGates(noise(backend, count, hidden) * 2, down, up, 1e-2)
    sums = [noise(backend, tokens, hidden) * 3**number for number in range(5)]
    inputs = sums[:3], noise(backend, planes, hidden) * 2, sums[3:]
    tolerance = 0.01 if backend.triton and tokens > 4 else 1e-5
    assert error_of(backend, "gate_messages", *inputs, gates) < tolerance


@pytest.mark.parametrize(("planes", "count", "tokens"), [(1, 3, 1), (3, 3, 2), (1, 1, 19)])
def test_gates_blend_inputs_with_messages(backend, planes, count, tokens):
    check_gates(backend, planes, count, tokens, hidden=45, rank=7)


@pytest.mark.parametrize("tokens", [1, 70])
def test_gates_at_full_width(backend, tokens):
    backend.skip_if_interpreted()
    check_gates(backend, 1, 3, tokens, hidden=2304, rank=64)


@pytest.mark.parametrize(
    ("channels", "taps", "heads", "adds"),
    [(300, 4, 0, True), (39, 4, 3, False), (16, 2, 1, True), (20, 10, 0, False)],
)
@pytest.mark.parametrize(
    "spans",
    [
        [(0, 1, 2, 5), (0, 1, 5, 3), (0, 1, 3, 4), (1, 1, 0, 6)],
        [(0, 1, 2, 3), (1, 2, 4, 5), (2, 21, 0, 6)],
    ],
    ids=["drafts", "prompts"],
)
def test_short_convolutions(backend, spans, channels, taps, heads, adds):
    batch = parts.state_batch(spans, backend.device)
    tokens = len(batch.positions)
    convolution = ShortConvolution(noise(backend, taps, channels), heads)
    x = noise(backend, tokens, channels + heads * taps)
    onto = noise(backend, tokens, channels) if adds else None
    history = noise(backend, 8, taps - 1, channels)
    history[[span[3] for span in spans]] = torch.nan
    twin = history.clone()
    actual = backend.kernels.convolve(x, convolution, history, batch, onto)
    expected = ReferenceKernels().convolve(x, convolution, twin, batch, onto)
    assert worst_row_error(actual, expected) < 1e-5
    assert torch.equal(history, twin)
