"""What the codec of a ggml type supplies, and the loads that it is written in.

Kernels read a row in groups of 32 columns, whatever the size of its blocks, and one thread unpacks
one group. Every tensor here is `[groups, rows, 1]`, or `[groups, rows, 4]` for 16 bytes as words.
Offsets count bytes from the start of a block's codes or scales: see `formats/blocks.py`.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import triton
import triton.language as tl
from numpy.typing import NDArray

from localmla.engine.kernels.gpu.codecs.base import byte_table, digest_of
from localmla.engine.kernels.gpu.common import INTERPRETED, along_first_axis
from localmla.formats.codecs.ggml import codebook


class Place(NamedTuple):
    """Where some groups of some rows lie."""

    codes: tl.tensor  # of each group's block
    scales: tl.tensor
    row_end: tl.tensor  # of the row's scales
    group: tl.tensor  # the group's number within its block
    inside: tl.tensor  # nothing is loaded for the other groups, and their scales are 0


@dataclass(frozen=True, eq=False, repr=False)
class BlockCodec:
    """Kernels reach it as `W.codec`, at compile time.

    `unpack(place, HALF, W)` gives the first or the second 16 weights of each group, as
    `(codes, scale)` or `(codes, scale, minimum)`. The codes are bytes in the columns' order, and a
    weight is `(code - zero) * scale - minimum`. The compiler merges the loads that halves share.

    A type of small floats may also have `widen(place, HALF)`, for prefill. It gives the weights in
    bf16, as `[groups, rows, 4, 2, 2]`: bytes 0 and 2 of each word, and then bytes 1 and 3.
    """

    element: str
    unpack: Any
    zero: int = 0
    has_codebook: bool = False
    widen: Any = None
    input_bytes = 1

    @functools.cached_property
    def codebook(self) -> NDArray[np.int32]:
        """Its entries end to end, as words of bytes that are 128 plus a level."""
        return (codebook(self.element).view(np.uint8) ^ 128).ravel().view(np.int32)

    @property
    def table(self) -> tl.constexpr:
        """A codebook of 16 levels, as `look_up` takes it."""
        return byte_table(self.codebook.tobytes())

    @property
    def codebook_address(self) -> int:
        return self.codebook.ctypes.data

    @property
    def codebook_ptx(self) -> str:
        """Makes the codebook part of the compiled kernel, so that no launch has to pass it."""
        words = ",".join(map(str, self.codebook.view(np.uint32)))
        return f"{{ .global .align 8 .b32 book[] = {{{words}}}; mov.u64 $0, book; }}"

    def __repr__(self) -> str:
        """Triton names a compiled kernel on disk by its constants, so this covers the code."""
        return f"BlockCodec({self._digest})"

    @functools.cached_property
    def _digest(self) -> str:
        codebook = self.codebook.tolist() if self.has_codebook else []
        return digest_of(self.unpack, self.widen, self.zero, codebook)


@triton.jit
def word_numbers() -> tl.tensor:
    return tl.arange(0, 4)[None, None, :]


@triton.jit
def load_words(octets: tl.tensor, place: Place) -> tl.tensor:
    """16 aligned bytes."""
    words = octets.to(tl.pointer_type(tl.int32)) + word_numbers()
    return tl.load(along_first_axis(words, 4), place.inside, 0)


@triton.jit
def load_number(octets: tl.tensor, place: Place, TYPE: tl.constexpr) -> tl.tensor:
    tl.static_assert(octets.shape[2] == 1)
    numbers = along_first_axis(octets.to(tl.pointer_type(TYPE)))
    return tl.load(numbers, place.inside, 0).to(tl.int32)


@triton.jit
def word_of(words: tl.tensor, NUMBER: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.where(word_numbers() == NUMBER, words, 0), 2, keep_dims=True)


@triton.jit
def from_half(bits: tl.tensor) -> tl.tensor:
    """The fp16 in the low 16 bits."""
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def block_scale(place: Place, OFFSET: tl.constexpr = 0) -> tl.tensor:
    return from_half(load_number(place.scales + OFFSET, place, tl.uint16))


@triton.jit
def spread_bits(bits: tl.tensor) -> tl.tensor:
    """The low four bits, one in each byte."""
    return (bits & 15) * 0x00204081 & 0x01010101


@triton.jit
def codebook_words(numbers: tl.tensor, W: tl.constexpr) -> tl.tensor:
    if INTERPRETED:
        start = tl.full((), W.codec.codebook_address, tl.int64)
    else:
        start = tl.inline_asm_elementwise(
            W.codec.codebook_ptx, "=l", [], dtype=tl.int64, is_pure=True, pack=1
        )
    return tl.load(along_first_axis(start.to(tl.pointer_type(tl.int32)) + numbers))
