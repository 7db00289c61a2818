"""A weight matrix, plain or quantized."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from localmla.formats.codecs import codec_of, ggml
from localmla.formats.format import Format, Layout


@dataclass(frozen=True, eq=False)
class Matrix:
    """`[rows, columns]` weights. In a plain matrix the codes are the weights themselves.

    Quantized codes are int32 words, which the format's codec reads. With `zeros`, a weight's level
    is that of its code less that of its group's zero point. The scales of ggml's types are bytes,
    as `blocks.py` describes.
    """

    codes: Tensor
    scales: Tensor | None
    format: Format
    zeros: Tensor | None = None  # uint8, in the shape of the scales
    order: Tensor | None = None  # int32 [columns]: the input that each stored column multiplies

    @classmethod
    def plain(cls, weights: Tensor) -> "Matrix":
        return cls(weights, None, Format(str(weights.dtype).removeprefix("torch.")))

    @classmethod
    def of_blocks(cls, element: str, rows: Tensor, factor: float = 1.0) -> "Matrix":
        """From uint8 `[rows, bytes]` of ggml's blocks. Only NVFP4 takes a `factor`."""
        return cls(*ggml.split(element, rows, factor), Format.of_blocks(element))

    @classmethod
    def over(cls, memory: Tensor, layout: Layout) -> "Matrix":
        """The matrix that lies in these bytes, as a view of them."""
        rows, columns, format = layout
        places = zip(layout.offsets, format.part_bytes(rows, columns), strict=False)
        codes, scales, zeros, order = (memory[start : start + size] for start, size in places)
        if not format.quantized:
            return cls(codes.view(getattr(torch, format.element)).view(rows, -1), None, format)
        if format.block:
            return cls(codes.view(torch.int32).view(rows, -1), scales.view(rows, -1), format)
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
        (rows, width), traits = self.codes.shape, self.format.traits
        columns = width * self.codes.itemsize * traits.block // traits.block_bytes
        return Layout(rows, columns, self.format)

    @property
    def rows(self) -> int:
        return len(self.codes)

    @property
    def parts(self) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
        return self.codes, self.scales, self.zeros, self.order

    def __getitem__(self, rows: slice | Tensor) -> "Matrix":
        """Some rows. A slice that starts on a band's first row is a view."""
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

    def locate(self, row: int) -> tuple["Matrix", int]:
        """The matrix that has this row, and its number there. Only a `Joined` has to search."""
        return self, row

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
        if self.format.block:
            return ggml.decode(self.format.element, self.codes, self.scales)
        weights = self._levels() * self._spread(codec_of(self.format).step_scales(self.scales))
        if self.order is None:
            return weights
        return torch.empty_like(weights).index_copy_(1, self.order.long(), weights)

    def _levels(self) -> Tensor:
        codec = codec_of(self.format)
        levels = codec.levels(codec.unpack(self.codes))
        return levels if self.zeros is None else levels - self._spread(codec.levels(self.zeros))

    def _spread(self, grid: Tensor) -> Tensor:
        """Repeats each group's scale or zero point for each of its weights."""
        rows, columns, format = self.layout
        bands = grid.float().repeat_interleave(format.band, 0)[:rows]
        step = min(codec_of(format).step(format), columns)
        return bands[..., None].expand(-1, -1, step).flatten(1)[:, :columns]


@dataclass(frozen=True, eq=False)
class Joined:
    """Matrices in different formats that read one input. Their outputs lie side by side."""

    matrices: tuple[Matrix, ...]

    @staticmethod
    def of(matrices: Sequence[Matrix]) -> "Projection":
        return matrices[0] if len(matrices) == 1 else Joined(tuple(matrices))

    @cached_property
    def heights(self) -> list[int]:
        return [matrix.rows for matrix in self.matrices]

    @property
    def rows(self) -> int:
        return sum(self.heights)

    def locate(self, row: int) -> tuple[Matrix, int]:
        """The matrix that has this row, and the row's number in it."""
        for matrix in self.matrices:
            if row < matrix.rows:
                return matrix, row
            row -= matrix.rows
        raise IndexError(row)


Projection = Matrix | Joined


def is_finite(numbers: Tensor) -> bool:
    """Looks only at the extremes, which needs no temporary tensor of the same size."""
    return bool(torch.stack(numbers.aminmax()).isfinite().all())
