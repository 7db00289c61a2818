"""int4 and int8: a level is its code less `2^(bits - 1)`, as in compressed-tensors."""

import torch
from torch import Tensor

from localmla.formats.codecs.base import Codec, Fitted, pack_nibbles, unpack_nibbles
from localmla.formats.format import Format

# The levels that a group's largest weight is tried at, by bits. They are negative, because that
# side has one level more; a negative scale mirrors a group whose largest weight is positive.
_TRIED_LEVELS = {4: (-7.0, -7.5, -7.75, -8.0, -8.25, -8.5, -9.0), 8: (-128.0,)}


class Integer(Codec):
    middle: int  # the code of level 0

    def levels(self, codes: Tensor) -> Tensor:
        return codes.float() - self.middle

    def pack_levels(self, levels: Tensor) -> Tensor:
        return self.pack((levels.to(torch.int16) + self.middle).to(torch.uint8))

    def encode(
        self, weights: Tensor, format: Format, importance: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        size = min(format.group, weights.shape[1])
        if importance is not None:
            importance = importance.to(weights.device).view(-1, size)
        levels, scales = round_groups(weights.unflatten(1, (-1, size)), format, importance)
        return self.pack_levels(levels.flatten(1)), scales.view(len(weights), -1)


class Int8(Integer):
    middle = 128
    random_rms = 256 / 12**0.5


class Int4(Integer, Fitted):
    """The low nibble of a byte is the earlier column."""

    middle = 8
    random_rms = 16 / 12**0.5
    weighs_columns = True

    def pack(self, codes: Tensor) -> Tensor:
        return pack_nibbles(low=codes[:, 0::2], high=codes[:, 1::2])

    def unpack(self, words: Tensor) -> Tensor:
        return torch.stack(unpack_nibbles(words), -1).flatten(1)

    def first_scales(self, weights: Tensor, importance: Tensor, format: Format) -> Tensor:
        grid = len(weights), *format.grid(*weights.shape[1:])
        return weights.new_zeros(grid, dtype=getattr(torch, format.scale))

    def round_step(
        self, weights: Tensor, scales: Tensor, importance: Tensor, format: Format
    ) -> tuple[Tensor, Tensor, Tensor]:
        levels, scales = round_groups(weights, format, importance)
        return levels * scales.float(), (levels + self.middle).to(torch.uint8), scales

    def assemble(self, codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
        return self.pack(codes), scales


def round_groups(
    groups: Tensor, format: Format, importance: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Whole levels and a scale for each run of the last axis. `importance` weighs the errors."""
    scales = _best_scales(groups, format.bits, importance).to(getattr(torch, format.scale))
    return _round(groups / torch.where(scales == 0, 1, scales.float()), format.bits), scales


def _best_scales(groups: Tensor, bits: int, importance: Tensor | None) -> Tensor:
    """Rounds at each tried level, refits the scale by least squares, and keeps the best."""

    def weighted(x: Tensor) -> Tensor:
        return x if importance is None else x * importance

    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    peak = torch.where(high > -low, high, low)
    unit = groups / torch.where(peak == 0, 1, peak)
    wanted = weighted(unit)
    best_fit, best_scale = torch.zeros_like(peak), torch.zeros_like(peak)
    for level in _TRIED_LEVELS[bits]:
        levels = _round(unit * level, bits)
        overlap = (levels * wanted).sum(-1, keepdim=True)
        scale = overlap / weighted(levels.square_()).sum(-1, keepdim=True).clamp_(min=1e-30)
        fit = overlap * scale  # the squared error is the group's energy less this
        best_scale = torch.where(fit > best_fit, scale, best_scale)
        best_fit = torch.maximum(fit, best_fit)
    return best_scale * peak


def _round(x: Tensor, bits: int) -> Tensor:
    return x.round_().clamp_(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
