"""A weight matrix, plain or packed."""

from dataclasses import dataclass
from functools import cached_property
from typing import cast

import torch
from torch import Tensor

from localmla.formats.format import Element, Format, Layout

# The quantiles of a normal distribution that QLoRA (Dettmers et al., 2023) defines.
NF4_LEVELS = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
    -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
    0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
)  # fmt: skip


@dataclass(frozen=True, eq=False)
class Matrix:
    """`[rows, columns]` weights. In a plain matrix the codes are the weights themselves.

    Packed codes are int32 words. An integer's level is its code less the group's zero, which is
    `2^(bits - 1)` unless `zeros` says otherwise. Of two nibbles int4 has the low one first, as in
    compressed-tensors, and nf4 the high one, as in bitsandbytes. fp8 is e4m3.
    """

    codes: Tensor
    scales: Tensor | None
    format: Format
    zeros: Tensor | None = None  # uint8, in the shape of the scales
    order: Tensor | None = None  # int32 [columns]: the input that each stored column multiplies

    @classmethod
    def plain(cls, weights: Tensor) -> "Matrix":
        return cls(weights, None, Format(cast(Element, str(weights.dtype).removeprefix("torch."))))

    @classmethod
    def pack(cls, levels: Tensor, scales: Tensor, format: Format) -> "Matrix":
        """From signed whole numbers `[rows, columns]`."""
        codes = (levels.to(torch.int16) + 2 ** (format.bits - 1)).to(torch.uint8)
        return cls(pack_codes(codes, format), scales, format)

    @classmethod
    def over(cls, memory: Tensor, layout: Layout) -> "Matrix":
        """A view of a run of bytes."""
        rows, columns, format = layout
        places = zip(layout.offsets, format.part_bytes(rows, columns), strict=False)
        codes, scales, zeros, order = (memory[start : start + size] for start, size in places)
        if not format.quantized:
            return cls(codes.view(getattr(torch, format.element)).view(rows, -1), None, format)
        grid = format.grid(rows, columns)
        return cls(
            codes.view(torch.int32).view(rows, -1),
            scales.view(getattr(torch, format.scale)).view(grid),
            format,
            zeros.view(grid) if format.zeros else None,
            order.view(torch.int32) if format.ordered else None,
        )

    @cached_property
    def layout(self) -> Layout:
        rows, width = self.codes.shape
        return Layout(rows, width * self.codes.itemsize * 8 // self.format.bits, self.format)

    @property
    def parts(self) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
        return self.codes, self.scales, self.zeros, self.order

    def __getitem__(self, rows: slice | Tensor) -> "Matrix":
        """A slice that starts with a band is a view."""
        band = self.format.band
        if self.scales is None:
            return Matrix(self.codes[rows], None, self.format)
        if isinstance(rows, slice) and (span := rows.indices(len(self.codes)))[0] % band == 0:
            bands: slice | Tensor = slice(span[0] // band, (span[1] + band - 1) // band)
        elif band > 1:
            return self.in_bands(1)[rows]
        else:
            bands = rows
        zeros = None if self.zeros is None else self.zeros[bands]
        return Matrix(self.codes[rows], self.scales[bands], self.format, zeros, self.order)

    def in_bands(self, band: int) -> "Matrix":
        """The same weights, with each scale repeated for bands that divide the present ones."""
        if self.scales is None or band == self.format.band:
            return self
        firsts = torch.arange(0, len(self.codes), band, device=self.scales.device)
        scales = self.scales[firsts // self.format.band]
        return Matrix(self.codes, scales, self.format._replace(band=band), order=self.order)

    def to(self, device: torch.device) -> "Matrix":
        scales, zeros, order = (p if p is None else p.to(device) for p in self.parts[1:])
        return Matrix(self.codes.to(device), scales, self.format, zeros, order)

    def copy_(self, other: "Matrix") -> None:
        for target, source in zip(self.parts, other.parts, strict=True):
            if target is not None and source is not None:
                target.copy_(source)

    def expand(self) -> Tensor:
        """The weights in float32, with the columns in the inputs' order."""
        if self.scales is None:
            return self.codes.float()
        weights = self._levels() * self._spread(self.scales)
        if self.order is None:
            return weights
        return torch.empty_like(weights).index_copy_(1, self.order.long(), weights)

    def _levels(self) -> Tensor:
        codes = unpack_codes(self.codes, self.format)
        if self.format.element == "fp8":
            return codes.view(torch.float8_e4m3fn).float()
        if self.format.element == "nf4":
            return torch.tensor(NF4_LEVELS, device=codes.device)[codes.int()]
        middle = 1 << (self.format.bits - 1)
        return codes.float() - (middle if self.zeros is None else self._spread(self.zeros))

    def _spread(self, grid: Tensor) -> Tensor:
        """Each group's number, at each of its weights."""
        rows, columns, format = self.layout
        bands = grid.float().repeat_interleave(format.band, 0)[:rows]
        return bands[..., None].expand(-1, -1, min(format.group, columns)).flatten(1)[:, :columns]


def is_finite(numbers: Tensor) -> bool:
    """By its extremes, which takes no temporary of its size."""
    return bool(torch.stack(numbers.aminmax()).isfinite().all())


def pack_codes(codes: Tensor, format: Format) -> Tensor:
    """uint8 `[rows, columns]` to words."""
    if format.bits == 4:
        even, odd = codes[:, 0::2], codes[:, 1::2]
        codes = odd | even << 4 if format.element == "nf4" else even | odd << 4
    return codes.contiguous().view(torch.int32)


def unpack_codes(words: Tensor, format: Format) -> Tensor:
    codes = words.view(torch.uint8)
    if format.bits == 8:
        return codes
    low, high = codes & 15, codes >> 4
    return torch.stack((high, low) if format.element == "nf4" else (low, high), -1).flatten(1)
