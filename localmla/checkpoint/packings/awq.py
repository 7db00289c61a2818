"""AutoAWQ's int4 with zero points, in its GEMM and GEMV layouts."""

from torch import Tensor

from localmla.checkpoint.packings import bits
from localmla.checkpoint.packings.found import Packed, spans_of
from localmla.checkpoint.packings.table import Shape, Table, grid_of
from localmla.checkpoint.quantization import Quantization, Scheme
from localmla.formats.matrix import Matrix

_NIBBLE_OF_ROW = [0, 4, 1, 5, 2, 6, 3, 7]


def find(table: Table, name: str, shape: Shape, quantization: Quantization) -> Packed:
    layout = _find_gemv if quantization.variant == "gemv" else _find_gemm
    return layout(table, name, shape, quantization.schemes[0])


def _find_gemm(table: Table, name: str, shape: Shape, scheme: Scheme) -> Packed:
    """Everything is transposed, and a word holds eight rows, the even ones first."""
    (rows, groups), words = grid_of(scheme, *shape), bits.word_count(shape[0], 4)
    codes = table.claim(f"{name}.qweight", (shape[1], words), ("int32",))
    zeros = table.claim(f"{name}.qzeros", (groups, words), ("int32",))
    scales = table.claim(f"{name}.scales", (groups, rows))
    format = bits.integer_format(scheme, scales.dtype)

    def by_row(packed: Tensor) -> Tensor:
        nibbles: Tensor = bits.unpack(packed, 4, 8 * words).T.unflatten(0, (words, 8))
        return nibbles[:, _NIBBLE_OF_ROW].flatten(0, 1)[:rows].contiguous()

    def read() -> Matrix:
        packed = bits.pack(by_row(codes.read(...)), format)
        return Matrix(packed, scales.read(...).T.contiguous(), format, by_row(zeros.read(...)))

    return Packed(format, read, spans_of(codes, zeros, scales))


def _find_gemv(table: Table, name: str, shape: Shape, scheme: Scheme) -> Packed:
    """The rows of scales and zeros are padded."""
    rows, groups = grid_of(scheme, *shape)
    words = max((bits.word_count(groups, 4), *table.shape(f"{name}.qzeros")[-1:]))
    codes = table.claim(f"{name}.qweight", (rows, bits.word_count(shape[1], 4)), ("int32",))
    zeros = table.claim(f"{name}.qzeros", (rows, words), ("int32",))
    scales = table.claim(f"{name}.scales", (rows, 8 * words))
    format = bits.integer_format(scheme, scales.dtype)

    def read() -> Matrix:
        points = bits.unpack(zeros.read(...), 4, groups).contiguous()
        return Matrix(codes.read(...), scales.read(...)[:, :groups].contiguous(), format, points)

    return Packed(format, read, spans_of(codes, zeros, scales))
