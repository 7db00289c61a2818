"""How a matrix's numbers are stored, and how many bytes that takes."""

import math
from typing import Literal, NamedTuple

from localmla.sizes import round_up

Element = Literal["int4", "int8", "bfloat16", "float16", "float32"]
GROUP_SIZES = (32, 64, 128)
_BITS = {"int4": 4, "int8": 8, "bfloat16": 16, "float16": 16, "float32": 32}
_ALIGNMENT = 128


class Format(NamedTuple):
    """Integers are symmetric, with one bf16 scale for each `group` columns of a row."""

    element: Element
    group: int = 0

    @property
    def bits(self) -> int:
        return _BITS[self.element]

    @property
    def quantized(self) -> bool:
        return self.group > 0

    def code_bytes(self, *shape: int) -> int:
        return math.prod(shape) * self.bits // 8

    def scale_bytes(self, *shape: int) -> int:
        return math.prod(shape) // self.group * 2 if self.quantized else 0

    def stored_bytes(self, *shape: int) -> int:
        return self.code_bytes(*shape) + self.scale_bytes(*shape)


class Layout(NamedTuple):
    """A matrix in memory as one run of bytes: its codes, then its scales, each aligned."""

    rows: int
    columns: int
    format: Format

    @property
    def scales_offset(self) -> int:
        return round_up(self.format.code_bytes(self.rows, self.columns), _ALIGNMENT)

    @property
    def nbytes(self) -> int:
        scale_bytes = self.format.scale_bytes(self.rows, self.columns)
        return self.scales_offset + round_up(scale_bytes, _ALIGNMENT)
