"""How a matrix's numbers are stored, and how many bytes that takes."""

import math
from typing import Literal, NamedTuple

from localmla.sizes import ceil_div, round_up

Float = Literal["bfloat16", "float16", "float32"]
Element = Literal["int4", "int8", "fp8", "nf4"] | Float
GROUP_SIZES = (32, 64, 128)
WHOLE_ROW = 2**24  # a group that no row outgrows
_BITS = {"int4": 4, "int8": 8, "fp8": 8, "nf4": 4, "bfloat16": 16, "float16": 16, "float32": 32}
_ALIGNMENT = 128


class Format(NamedTuple):
    """A quantized weight is its code's level times a scale. Its row's width is a multiple of 32."""

    element: Element
    group: int = 0  # columns that share a scale: a power of two from 32, or 0 for floats
    scale: Float = "bfloat16"
    band: int = 1  # rows that share a scale; more than one only in fp8
    zeros: bool = False  # whether each group of integers has its own code for zero
    ordered: bool = False  # whether columns are stored in an order of their own

    @property
    def bits(self) -> int:
        return _BITS[self.element]

    @property
    def quantized(self) -> bool:
        return self.group > 0

    @property
    def integer(self) -> bool:
        return self.element in ("int4", "int8")

    def grid(self, rows: int, columns: int) -> tuple[int, int]:
        """The shape of the scales. The last band and the last group may be short."""
        return ceil_div(rows, self.band), ceil_div(columns, self.group)

    def part_bytes(self, *shape: int) -> tuple[int, int, int, int]:
        """Of the codes, the scales, the zeros and the order."""
        groups = math.prod(self.grid(*shape)) if self.quantized else 0
        codes, scales = math.prod(shape) * self.bits // 8, groups * _BITS[self.scale] // 8
        return codes, scales, groups * self.zeros, 4 * shape[-1] * self.ordered

    def stored_bytes(self, *shape: int) -> int:
        return sum(self.part_bytes(*shape))


W8A8 = Format("int8", WHOLE_ROW, "float32")
FP8 = Format("fp8", 128, "float32", band=128)
NF4 = Format("nf4", 64, "float32")


class Layout(NamedTuple):
    """A matrix in memory as one run of bytes: codes, scales, zeros and order, each aligned."""

    rows: int
    columns: int
    format: Format

    @property
    def offsets(self) -> tuple[int, ...]:
        """Where each part starts, and where the last ends."""
        starts = [0]
        for nbytes in self.format.part_bytes(self.rows, self.columns):
            starts.append(starts[-1] + round_up(nbytes, _ALIGNMENT))
        return tuple(starts)

    @property
    def nbytes(self) -> int:
        return self.offsets[-1]
