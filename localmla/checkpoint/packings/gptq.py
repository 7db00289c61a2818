"""GPTQ: transposed integers of 2 to 8 bits, with zero points and a group for each column."""

import torch
from torch import Tensor

from localmla.checkpoint.packings import bits
from localmla.checkpoint.packings.found import Packed, spans_of
from localmla.checkpoint.packings.table import Shape, Table, grid_of
from localmla.checkpoint.quantization import Quantization, Scheme
from localmla.errors import ModelError
from localmla.formats.matrix import Matrix


def find(table: Table, name: str, shape: Shape, quantization: Quantization) -> Packed:
    rows, columns = shape
    heights = table.shape(f"{name}.qweight")[:1] + table.shape(f"{name}.scales")[:1]

    def fits(scheme: Scheme) -> bool:
        return heights == (bits.word_count(columns, scheme.bits), grid_of(scheme, *shape)[1])

    scheme = table.scheme(name, shape, quantization.schemes, fits)
    words, groups = heights
    codes = table.claim(f"{name}.qweight", (words, rows), ("int32",))
    zeros = table.claim(f"{name}.qzeros", (groups, bits.word_count(rows, scheme.bits)), ("int32",))
    scales = table.claim(f"{name}.scales", (groups, rows))
    index_name = f"{name}.g_idx"
    index = table.claim(index_name, (columns,), ("int32", "int64")) if index_name in table else None
    format = bits.integer_format(scheme, scales.dtype)

    def read() -> Matrix:
        if index and not quantization.reordered:
            _check_in_turn(name, index.read(...), scheme.group)
        points = _zero_points(zeros.read(...), scheme.bits, rows, quantization.variant)
        return Matrix(
            bits.repacked(codes.read(...).T, scheme.bits, columns, format),
            scales.read(...).T.contiguous(),
            format,
            bits.recentred(points.T.contiguous(), scheme.bits, format),
        )

    spans = spans_of(codes, zeros, scales, index)
    return Packed(format, read, spans, index if quantization.reordered else None)


def _zero_points(words: Tensor, width: int, rows: int, variant: str) -> Tensor:
    """The first version stores each one too small."""
    if variant == "gptq_v2":
        return bits.unpack(words, width, rows)
    if width == 3:
        return (bits.unpack(words, width, rows) + 1) & 7
    # GPTQModel takes the ones from the whole word, so a zero point of 0 borrows from its neighbour.
    return bits.unpack(words + (2**32 - 1) // (2**width - 1), width, rows)


def _check_in_turn(name: str, index: Tensor, group: int) -> None:
    if not torch.equal(index.long(), torch.arange(len(index)) // group):
        raise ModelError(
            f"{name} has a g_idx that reorders its columns, though its config says that desc_act "
            "is false. Mend the config, or download the model again."
        )
