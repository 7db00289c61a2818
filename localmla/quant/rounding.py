"""Floats to codes and scales, with no calibration data. It works on the weights' device."""

import functools
import logging
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from localmla.engine.cache.pages import FP8_MAX
from localmla.formats.format import Format
from localmla.formats.matrix import Matrix
from localmla.sizes import round_up

# The levels that a group's largest weight is tried at. They are negative, because that side has
# one level more; the scale's sign turns the group round where need be.
_TRIED_LEVELS = {4: (-7.0, -7.5, -7.75, -8.0, -8.25, -8.5, -9.0), 8: (-128.0,)}
_WEIGHTS_AT_A_TIME = {"cpu": 2**18, "cuda": 2**24}  # a CPU's search stays in its cache
_OUTLIER_RATIOS = (3, 100)  # of a column's peak to the usual: from where it counts more, and up to
_IMPORTING = threading.Lock()


def quantize(weights: Tensor, format: Format, importance: Tensor | None = None) -> Matrix:
    """To a format with no zeros and no order. Rows of a larger matrix bring its `importance`."""
    rows = round_up(
        max(1, _WEIGHTS_AT_A_TIME[weights.device.type] // weights.shape[1]), format.band
    )
    if importance is None:
        importance = column_importance(weights, format)

    def round_piece(piece: Tensor) -> Matrix:
        if format.integer:
            return _to_integers(piece, format, importance)
        return _to_fp8(piece, format) if format.element == "fp8" else _to_nf4(piece, format)

    pieces = [round_piece(piece.float()) for piece in weights.split(rows)]
    scales = torch.cat([piece.scales for piece in pieces if piece.scales is not None])
    return Matrix(torch.cat([piece.codes for piece in pieces]), scales, format)


def column_importance(weights: Tensor, format: Format) -> Tensor | None:
    """How much each column's errors count in int4, as far as the weights alone tell.

    A column with a huge weight often meets huge inputs too: in Granite, the four that make
    the attention sink peak at 12 times the usual weight, and meet inputs in the thousands.
    """
    if format.element != "int4":
        return None
    peaks = torch.maximum(weights.amax(-2), -weights.amin(-2)).float()
    usual = peaks.sort().values[..., peaks.shape[-1] // 2, None]
    ratios = (peaks / usual.clamp(min=1e-30)).clamp_(max=_OUTLIER_RATIOS[1])
    return torch.where(ratios > _OUTLIER_RATIOS[0], ratios.square(), 1)


def round_groups(
    groups: Tensor, format: Format, importance: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Whole levels and a scale for each run of the last axis. `importance` weighs the errors."""
    scales = _best_scales(groups, format.bits, importance).to(getattr(torch, format.scale))
    return _round(groups / torch.where(scales == 0, 1, scales.float()), format.bits), scales


def _to_integers(weights: Tensor, format: Format, importance: Tensor | None) -> Matrix:
    size = min(format.group, weights.shape[1])
    if importance is not None:
        importance = importance.to(weights.device).view(-1, size)
    levels, scales = round_groups(weights.unflatten(1, (-1, size)), format, importance)
    return Matrix.pack(levels.flatten(1), scales.view(len(weights), -1), format)


def _to_fp8(weights: Tensor, format: Format) -> Matrix:
    (rows, columns), (bands, groups) = weights.shape, format.grid(*weights.shape)
    group = min(format.group, columns)
    padded = functional.pad(weights, (0, groups * group - columns, 0, bands * format.band - rows))
    blocks = padded.view(bands, format.band, groups, group)
    scales = blocks.abs().amax((1, 3), keepdim=True).clamp_(min=1e-30) / FP8_MAX
    codes = (blocks / scales).view(padded.shape)[:rows, :columns].to(torch.float8_e4m3fn)
    return Matrix(codes.contiguous().view(torch.int32), scales.view(bands, groups), format)


def _to_nf4(weights: Tensor, format: Format) -> Matrix:
    codes, state = _quantize_4bit()(weights.contiguous(), blocksize=format.group, quant_type="nf4")
    words = codes.view(len(weights), -1).view(torch.int32)
    return Matrix(words, state.absmax.view(len(weights), -1), format)


@functools.cache
def _quantize_4bit() -> Callable[..., tuple[Tensor, Any]]:
    """bitsandbytes' import would fetch a kernel from the hub and run it, or warn that it cannot."""
    with _IMPORTING:
        logger, kernels = logging.getLogger("bitsandbytes"), sys.modules.get("kernels")
        level = logger.level
        logger.setLevel(logging.ERROR)
        sys.modules["kernels"] = None  # type: ignore[assignment]  # which makes its import fail
        try:
            from bitsandbytes.functional import quantize_4bit
        finally:
            logger.setLevel(level)
            del sys.modules["kernels"]
            if kernels:
                sys.modules["kernels"] = kernels
    return quantize_4bit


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
