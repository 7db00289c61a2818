import pytest
import torch

from localmla.engine.kernels.reference import ReferenceKernels
from localmla.engine.kernels.weights import PostNorms
from tests.kernels import parts
from tests.support.compare import worst_row_error


@pytest.mark.parametrize(("tokens", "width"), [(1, 96), (5, 1099)])
@pytest.mark.parametrize("count", [1, 2])
def test_outputs_join_the_residual_through_their_norms(backend, count, tokens, width):
    total, *own = (parts.norm(width, backend.device) for _ in range(3))
    norms = PostNorms(total, tuple(own), 0.7) if count == 2 else PostNorms(total)
    outputs = torch.randn(count, tokens, width, device=backend.device)
    outputs[0] *= 30
    actual = torch.randn(tokens, width, device=backend.device)
    expected, given = actual.clone(), outputs.clone()
    backend.kernels.add_normed(actual, outputs.unbind(), norms)
    ReferenceKernels().add_normed(expected, given.unbind(), norms)
    assert worst_row_error(actual, expected) < 1e-5
    assert torch.equal(outputs, given)


@pytest.mark.parametrize(("tokens", "width"), [(1, 9001), (3, 13)])
def test_logits_are_capped_and_one_that_is_not_finite_stays_so(backend, tokens, width):
    actual = torch.randn(tokens, width, device=backend.device) * 25
    actual[0, :8] = actual.new_tensor([0, 1e-3, 1e4, -1e4, 3e38, torch.inf, -torch.inf, torch.nan])
    expected = actual.clone()
    backend.kernels.cap(actual, 30.0)
    ReferenceKernels().cap(expected, 30.0)
    torch.testing.assert_close(actual, expected, rtol=0, atol=3e-5, equal_nan=True)


@pytest.mark.parametrize("tokens", [1, 6])
@pytest.mark.parametrize("format", [parts.INT4, parts.BF16], ids=["int4", "bfloat16"])
def test_a_projection_without_a_norm(backend, format, tokens):
    matrix = parts.matrix(40, 96, format, backend.device)
    x = torch.randn(tokens, 96, device=backend.device) * 3
    expected = backend.reference(tokens).project(x, matrix, None)
    actual = backend.kernels.project(x, matrix, None)
    assert worst_row_error(actual, expected) < backend.tolerance(tokens)
