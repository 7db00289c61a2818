import pytest
import torch

from localmla.checkpoint.formats import Format
from tests.kernels import parts
from tests.kernels.parts import BF16, INT4, INT8
from tests.support.compare import error, worst_row_error

RAGGED = [
    (37, 96, INT4),
    (70, 1408, INT4),
    (33, 320, Format("int4", 64)),
    (18, 384, Format("int4", 128)),
    (45, 160, Format("int8", 32)),
    (9, 4288, INT8),
    (40, 384, Format("int8", 128)),
    (35, 224, BF16),
]


def check_products(backend, tokens, rows, columns, format):
    device, twin = backend.device, backend.twin(tokens)
    matrix, norm = parts.matrix(rows, columns, format, device), parts.norm(columns, device)
    x = torch.randn(tokens, columns + 32, device=device)[:, :columns]
    projected = backend.kernels.project(x, matrix, norm)
    assert worst_row_error(projected, twin.project(x, matrix, norm)) < backend.tolerance(tokens)
    residual = torch.randn(tokens, rows, device=device) * 0.1
    expected = residual.clone()
    backend.kernels.add_projection(residual, x, matrix, 0.7)
    twin.add_projection(expected, x, matrix, 0.7)
    assert error(residual, expected) < backend.tolerance(tokens)


@pytest.mark.parametrize("tokens", [1, 3, 17])
@pytest.mark.parametrize(("rows", "columns", "format"), RAGGED)
def test_ragged_products(backend, tokens, rows, columns, format):
    check_products(backend, tokens, rows, columns, format)


@pytest.mark.parametrize("tokens", [1, 70, 261])
@pytest.mark.parametrize(("rows", "columns", "format"), [(576, 10944, INT8), (2050, 10944, INT4)])
def test_awkward_published_sizes(backend, tokens, rows, columns, format):
    backend.skip_if_interpreted()
    check_products(backend, tokens, rows, columns, format)


@pytest.mark.parametrize("tokens", [2, 11])
@pytest.mark.parametrize("element", ["float32", "float16", "bfloat16"])
def test_the_cpu_takes_floats_of_any_width_exactly(backend, tokens, element):
    if backend.triton:
        pytest.skip("these run on torch")
    matrix, norm = parts.matrix(19, 77, Format(element), "cpu"), parts.norm(77, "cpu")
    x = torch.randn(tokens, 77)
    expected = backend.twin(tokens).project(x, matrix, norm)
    assert error(backend.kernels.project(x, matrix, norm), expected) < 1e-6


@pytest.mark.parametrize("format", [INT4, INT8, BF16])
def test_embedding(backend, format):
    table = parts.matrix(50, 576, format, backend.device)
    tokens = torch.tensor([49, 0, 7, 7], dtype=torch.int32, device=backend.device)
    expected = backend.twin(4).embed(table, tokens, 12.0)
    assert error(backend.kernels.embed(table, tokens, 12.0), expected) < 1e-6


@pytest.mark.parametrize("tokens", [1, 6])
@pytest.mark.parametrize("format", [INT4, INT8])
def test_extreme_activations(backend, tokens, format):
    """Past fp16's range they stay finite, zeros stay zeros, and a NaN is not rounded away."""
    matrix = parts.matrix(8, 128, format, backend.device)

    def product(kernels, x):
        out = x.new_zeros(tokens, 8)
        kernels.add_projection(out, x, matrix, 1.0)
        return out

    x = torch.randn(tokens, 128, device=backend.device).sign() * 1e6
    expected = product(backend.twin(tokens), x)
    assert error(product(backend.kernels, x), expected) < backend.tolerance(tokens)
    assert not product(backend.kernels, x * 0).any()
    x[0, 77] = torch.nan
    assert product(backend.kernels, x)[0].isnan().all()
