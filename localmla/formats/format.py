"""How a matrix's numbers are stored, and how many bytes that takes. It needs no torch."""

import math
from typing import Literal, NamedTuple, NoReturn

from localmla.errors import ModelError
from localmla.formats import trellis
from localmla.formats.blocks import BLOCKS, Block
from localmla.sizes import ceil_div, round_up

Float = Literal["bfloat16", "float16", "float32"]
GROUP_SIZES = (32, 64, 128)
WHOLE_ROW = 2**24  # a group or a band that no matrix outgrows
_ALIGNMENT = 128


class Traits(NamedTuple):
    """What can be said of an element without reading it. Its codec has the rest."""

    block: int  # a row is whole blocks of so many weights
    block_bytes: int  # of a block's codes, without scales
    integer: bool = False  # whether codes unpack to small integers, which the integer product takes
    banded: bool = False  # whether kernels let several rows share a scale
    tensor_core: Literal["int8", "e4m3"] | None = None  # the 8-bit type that the codes already are


class _Elements(dict[str, Traits]):
    def __missing__(self, element: str) -> NoReturn:
        raise unsupported(element, "localmla")


ELEMENTS = _Elements(
    int4=Traits(32, 16, integer=True),
    int8=Traits(32, 32, integer=True, tensor_core="int8"),
    fp8=Traits(32, 32, banded=True, tensor_core="e4m3"),
    nf4=Traits(32, 16),
    int3=Traits(32, 12, integer=True),
    int2=Traits(32, 8, integer=True),
    bfloat16=Traits(1, 2),
    float16=Traits(1, 2),
    float32=Traits(1, 4),
    **{name: Traits(b.weights, len(b.codes), integer=True) for name, b in BLOCKS.items()},
)


def unsupported(element: str, reader: str) -> ModelError:
    """For every table of codecs: an element that it lacks is never taken for another."""
    return ModelError(
        f"This model has weights in {element}, which {reader} cannot handle. Upgrade localmla, or "
        "use the model in another format."
    )


class Format(NamedTuple):
    """An element, and how its scales are shared. A quantized weight is a level times a scale."""

    element: str  # a key of ELEMENTS
    group: int = 0  # columns that share a scale: a power of two from 32, or 0 for floats
    scale: Float = "bfloat16"
    band: int = 1  # rows that share a scale
    zeros: bool = False  # whether each group of integers has a zero point
    ordered: bool = False  # whether columns are stored permuted, as by GPTQ's act-order
    order_differs: bool = False  # whether a matrix that reads the same input has another order

    @classmethod
    def of_blocks(cls, element: str) -> "Format":
        """One of ggml's types. Its group is its block, which has scales of its own kind."""
        return cls(element, BLOCKS[element].weights)

    @property
    def block(self) -> Block | None:
        return BLOCKS.get(self.element)

    @property
    def has_trellis(self) -> bool:
        return self.element in trellis.LEVELS

    @property
    def traits(self) -> Traits:
        return ELEMENTS[self.element]

    @property
    def bits(self) -> int:
        """Of one code. For ggml's types it is rounded down."""
        traits = ELEMENTS[self.element]
        return 8 * traits.block_bytes // traits.block

    @property
    def quantized(self) -> bool:
        return self.group > 0

    @property
    def integer(self) -> bool:
        return ELEMENTS[self.element].integer

    def grid(self, rows: int, columns: int) -> tuple[int, int]:
        """The shape of the scales. The last band and the last group may be short."""
        return ceil_div(rows, self.band), ceil_div(columns, self.group)

    def part_bytes(self, *shape: int) -> tuple[int, int, int, int]:
        """The bytes of the codes, the scales, the zero points and the column order."""
        traits = self.traits
        codes = math.prod(shape) * traits.block_bytes // traits.block
        groups = math.prod(self.grid(*shape)) if self.quantized else 0
        if block := self.block:
            scales = groups * block.scale_bytes + shape[0] * block.factor_bytes
        else:
            scales = groups * ELEMENTS[self.scale].block_bytes
        return codes, scales, groups * self.zeros, 4 * shape[-1] * self.ordered

    def stored_bytes(self, *shape: int) -> int:
        return sum(self.part_bytes(*shape))


W8A8 = Format("int8", WHOLE_ROW, "float32")
FP8 = Format("fp8", 128, "float32", band=128)
NF4 = Format("nf4", 64, "float32")
INT3, INT2 = (Format(element, trellis.GROUP, "float16") for element in ("int3", "int2"))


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
