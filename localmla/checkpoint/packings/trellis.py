"""int3 and int2, which only localmla writes. A file has them as the kernels take them."""

import torch
from torch import Tensor

from localmla.checkpoint.packings.found import Packed, spans_of
from localmla.checkpoint.packings.table import Shape, Table
from localmla.checkpoint.quantization import Quantization
from localmla.checkpoint.runs import runs_in
from localmla.formats.codecs import codec_of
from localmla.formats.format import INT2, INT3, Format
from localmla.formats.matrix import Matrix
from localmla.formats.trellis import RUN

CODES, _SCALES = "trellis_codes", "trellis_scales"


def find(table: Table, name: str, shape: Shape, quantization: Quantization) -> Packed:
    (rows, columns), codes_name = shape, f"{name}.{CODES}"
    if columns % RUN:
        raise table.mismatch(f"{name} is trellis-coded, but {RUN} does not divide its width")
    runs = columns // RUN
    format = INT2 if table.shape(codes_name)[1:] == (runs * INT2.bits,) else INT3
    codes = table.claim(codes_name, (rows, runs * format.bits), ("int32",))
    scales = table.claim(f"{name}.{_SCALES}", format.grid(*shape), (format.scale,))
    return Packed(
        format,
        lambda: Matrix(codes.read(...), scales.read(...), format),
        spans_of(codes, scales),
        runs=runs_in((codes, "codes"), (scales, "scales")),
    )


def tensors_of(matrix: Matrix) -> dict[str, Tensor]:
    assert matrix.scales is not None
    return {CODES: matrix.codes, _SCALES: matrix.scales}


def plain_format(format: Format) -> Format:
    """The smallest of plain integers that holds its values. bfloat16 holds any run's scale."""
    return Format("int4" if format == INT2 else "int8", RUN)


def as_plain(matrix: Matrix) -> Matrix:
    """The same values in `plain_format`."""
    assert matrix.scales is not None
    codec, format = codec_of(matrix.format), plain_format(matrix.format)
    codes = codec.levels(codec.unpack(matrix.codes)) + 2 ** (format.bits - 1)
    scales = codec.step_scales(matrix.scales)[:, : codes.shape[1] // RUN]
    return Matrix(codec_of(format).pack(codes.to(torch.uint8)), scales.bfloat16(), format)
