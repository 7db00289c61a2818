import pytest
import torch

from localmla.formats.format import FP8, INT2, INT3, NF4, W8A8, WHOLE_ROW, Format
from tests.kernels import parts
from tests.kernels.parts import AWQ, BF16, BY_CHANNEL, GPTQ, INT4, INT8, Q4_0
from tests.support.backends import triton_backend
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
    (17, 96, Format("float16")),
    (37, 288, W8A8),
    (141, 288, FP8),
    (19, 160, Format("fp8", 32)),
    (21, 320, NF4),
    (35, 288, AWQ),
    (18, 192, GPTQ),
    (35, 160, Q4_0),
    (17, 160, BY_CHANNEL),
    (35, 672, INT3),
    (19, 96, INT2),
]


def check_products(backend, tokens, rows, columns, format):
    device, reference = backend.device, backend.reference(tokens)
    tolerance = backend.tolerance(tokens, format)
    matrix, norm = parts.matrix(rows, columns, format, device), parts.norm(columns, device)
    x = torch.randn(tokens, columns + 32, device=device)[:, :columns]
    projected = backend.kernels.project(x, matrix, norm)
    assert worst_row_error(projected, reference.project(x, matrix, norm)) < tolerance
    residual = torch.randn(tokens, rows, device=device) * 0.1
    expected = residual.clone()
    backend.kernels.add_projection(residual, x, matrix, 0.7)
    reference.add_projection(expected, x, matrix, 0.7)
    assert error(residual, expected) < tolerance


@pytest.mark.parametrize("tokens", [1, 3, 17])
@pytest.mark.parametrize(("rows", "columns", "format"), RAGGED)
def test_ragged_products(backend, tokens, rows, columns, format):
    check_products(backend, tokens, rows, columns, format)


@pytest.mark.parametrize(
    ("tokens", "case"), [(2 + 2 * (n % 2), case) for n, case in enumerate(RAGGED)]
)
def test_tokens_share_the_reads_of_a_tall_matrix(backend, tokens, case):
    rows = 4099 if backend.device.type == "cuda" else 101
    check_products(backend, tokens, rows, *case[1:])


@pytest.mark.parametrize("format", [INT4, INT8, BF16], ids=lambda format: format.element)
@pytest.mark.parametrize("chunks", [32, 64, 128, 256])
def test_every_height_of_a_tile(chunks, format, monkeypatch):
    """A tile's shape decides its layout, and so how its threads exchange their sums."""
    backend, x = triton_backend(), torch.randn(1, chunks * 128 // format.bits)
    from localmla.engine.kernels.gpu import tiles

    x, matrix = x.to(backend.device), parts.matrix(37, x.shape[1], format, backend.device)
    norm = parts.norm(x.shape[1], backend.device)
    expected = backend.reference(1).project(x, matrix, norm)
    for rows in [512 // chunks * times for times in (1, 2, 4, 8) if 8 * times <= chunks]:
        monkeypatch.setattr(tiles, "gemv", lambda *_, rows=rows: tiles.RowTile(rows, chunks, 8))
        assert worst_row_error(backend.kernels.project(x, matrix, norm), expected) < 2e-3


@pytest.mark.parametrize("tokens", [1, 70, 261])
@pytest.mark.parametrize(
    ("rows", "columns", "format"),
    [(2050, 10944, INT4), *((576, 10944, f) for f in (INT8, W8A8, FP8, NF4, GPTQ, INT3, INT2))],
)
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
    expected = backend.reference(tokens).project(x, matrix, norm)
    assert error(backend.kernels.project(x, matrix, norm), expected) < 1e-6


@pytest.mark.parametrize(
    "format",
    [INT4, INT8, BF16, AWQ, NF4, FP8._replace(band=16), Format("fp8", WHOLE_ROW), INT3, INT2],
)
def test_embedding(backend, format):
    table = parts.matrix(50, 576, format, backend.device)
    tokens = torch.tensor([49, 0, 7, 7], dtype=torch.int32, device=backend.device)
    expected = backend.reference(4).embed(table, tokens, 12.0)
    assert error(backend.kernels.embed(table, tokens, 12.0), expected) < 3e-5


@pytest.mark.parametrize("tokens", [1, 6])
@pytest.mark.parametrize("format", [INT4, INT8, W8A8, FP8])
def test_extreme_activations(backend, tokens, format):
    """Past fp16's range they stay finite, zeros stay zeros, and a NaN is not rounded away."""
    matrix = parts.matrix(8, 128, format, backend.device)

    def product(kernels, x):
        out = x.new_zeros(tokens, 8)
        kernels.add_projection(out, x, matrix, 1.0)
        return out

    x = torch.randn(tokens, 128, device=backend.device).sign() * 1e6
    expected = product(backend.reference(tokens), x)
    assert error(product(backend.kernels, x), expected) < backend.tolerance(tokens)
    assert not product(backend.kernels, x * 0).any()
    x[0, 77] = torch.nan
    assert product(backend.kernels, x)[0].isnan().all()


def test_fp8_is_widened_on_a_card_without_it():
    check_products(triton_backend(desktop=True), 17, 141, 288, FP8)


@pytest.mark.parametrize("format", [W8A8, FP8])
def test_an_outlier_coarsens_only_its_own_block(backend, format):
    matrix = parts.matrix(40, 1024, format, backend.device)
    matrix.codes[:, :32] = -0x7F7F7F80 if format.integer else 0  # zeros
    x = torch.randn(6, 1024, device=backend.device)
    x[:, 5] = 1e6
    out = x.new_zeros(6, 40)
    backend.kernels.add_projection(out, x, matrix, 1.0)
    assert error(out, x @ matrix.expand().T) < (0.01 if format.integer else 0.04)
