"""A weight matrix, plain or packed as compressed-tensors packs it."""

from dataclasses import dataclass
from functools import cached_property
from typing import cast

import torch
from torch import Tensor

from localmla.checkpoint.formats import Element, Format, Layout


@dataclass(frozen=True, eq=False)
class Matrix:
    """`[rows, columns]` weights.

    Packed codes are int32 words, low bits first, and hold `q + 2^(bits - 1)`. A weight is `q`
    times its group's scale. In a plain matrix the codes are the weights and there are no scales.
    """

    codes: Tensor
    scales: Tensor | None
    format: Format

    @classmethod
    def plain(cls, weights: Tensor) -> "Matrix":
        return cls(weights, None, Format(cast(Element, str(weights.dtype).removeprefix("torch."))))

    @classmethod
    def pack(cls, levels: Tensor, scales: Tensor, format: Format) -> "Matrix":
        """From signed whole numbers `[rows, columns]` and bf16 scales."""
        codes = (levels.to(torch.int16) + 2 ** (format.bits - 1)).to(torch.uint8)
        if format.bits == 4:
            codes = codes[:, 0::2] | codes[:, 1::2] << 4
        return cls(codes.contiguous().view(torch.int32), scales, format)

    @classmethod
    def over(cls, memory: Tensor, layout: Layout) -> "Matrix":
        """A view of a run of bytes."""
        rows, columns, format = layout
        codes = memory[: format.code_bytes(rows, columns)]
        if not format.quantized:
            return cls(codes.view(getattr(torch, format.element)).view(rows, -1), None, format)
        end = layout.scales_offset + format.scale_bytes(rows, columns)
        scales = memory[layout.scales_offset : end].view(torch.bfloat16).view(rows, -1)
        return cls(codes.view(torch.int32).view(rows, -1), scales, format)

    @cached_property
    def layout(self) -> Layout:
        rows, width = self.codes.shape
        return Layout(rows, width * self.codes.itemsize * 8 // self.format.bits, self.format)

    def __getitem__(self, rows: slice | Tensor) -> "Matrix":
        scales = None if self.scales is None else self.scales[rows]
        return Matrix(self.codes[rows], scales, self.format)

    def copy_(self, other: "Matrix") -> None:
        self.codes.copy_(other.codes)
        if self.scales is not None and other.scales is not None:
            self.scales.copy_(other.scales)

    def expand(self) -> Tensor:
        """The weights in float32."""
        if self.scales is None:
            return self.codes.float()
        codes = self.codes.view(torch.uint8)
        if self.format.bits == 4:
            codes = torch.stack([codes & 15, codes >> 4], -1)
        levels: Tensor = codes.view(*self.scales.shape, -1).float() - 2 ** (self.format.bits - 1)
        return (levels * self.scales.float()[..., None]).flatten(1)
