"""Floats to whole numbers and scales, with no calibration data."""

import torch
from torch import Tensor

from localmla.checkpoint.formats import Format
from localmla.checkpoint.matrix import Matrix

# The levels that a group's largest weight is tried at. They are negative, because that side has
# one level more; the scale's sign turns the group round where need be.
_TRIED_LEVELS = {4: (-7.0, -7.5, -7.75, -8.0, -8.25, -8.5, -9.0), 8: (-128.0,)}
_WEIGHTS_AT_A_TIME = 2**18  # so that the search stays in the cache


def quantize(weights: Tensor, format: Format) -> Matrix:
    rows = max(1, _WEIGHTS_AT_A_TIME // weights.shape[1])
    bands = [_quantize_band(band.float(), format) for band in weights.split(rows)]
    scales = torch.cat([band.scales for band in bands if band.scales is not None])
    return Matrix(torch.cat([band.codes for band in bands]), scales, format)


def _quantize_band(weights: Tensor, format: Format) -> Matrix:
    groups = weights.reshape(-1, format.group)
    scales = _best_scales(groups, format.bits).bfloat16()
    levels = _round(groups / torch.where(scales == 0, 1, scales.float()), format.bits)
    return Matrix.pack(levels.view(weights.shape), scales.view(len(weights), -1), format)


def _best_scales(groups: Tensor, bits: int) -> Tensor:
    """Rounds at each tried level, refits the scale by least squares, and keeps the best."""
    low, high = groups.amin(1, keepdim=True), groups.amax(1, keepdim=True)
    peak = torch.where(high > -low, high, low)
    unit = groups / torch.where(peak == 0, 1, peak)
    best_fit, best_scale = torch.zeros_like(peak), torch.zeros_like(peak)
    for level in _TRIED_LEVELS[bits]:
        levels = _round(unit * level, bits)
        overlap = (levels * unit).sum(1, keepdim=True)
        scale = overlap / levels.square_().sum(1, keepdim=True).clamp_(min=1)
        fit = overlap * scale  # the squared error is the group's energy less this
        best_scale = torch.where(fit > best_fit, scale, best_scale)
        best_fit = torch.maximum(fit, best_fit)
    return best_scale * peak


def _round(x: Tensor, bits: int) -> Tensor:
    return x.round_().clamp_(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
