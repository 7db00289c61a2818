"""Floats to codes and scales, with no calibration data. It works on the weights' device."""

import torch
from torch import Tensor

from localmla.formats.codecs import codec_of
from localmla.formats.format import Format
from localmla.formats.matrix import Matrix
from localmla.sizes import round_up

_WEIGHTS_AT_A_TIME = {"cpu": 2**18, "cuda": 2**24}  # a CPU's search stays in its cache
# A column counts more once its peak is this many times the median peak, and no more past the cap.
_OUTLIER_RATIO, _OUTLIER_CAP = 3, 100


def quantize(weights: Tensor, format: Format, importance: Tensor | None = None) -> Matrix:
    """To a format with no zeros and no order. Rows of a larger matrix bring its `importance`."""
    rows = round_up(
        max(1, _WEIGHTS_AT_A_TIME[weights.device.type] // weights.shape[1]), format.band
    )
    if importance is None:
        importance = column_importance(weights, format)
    codec = codec_of(format)
    pieces = [codec.encode(piece.float(), format, importance) for piece in weights.split(rows)]
    words, scales = map(torch.cat, zip(*pieces, strict=True))
    return Matrix(words, scales, format)


def column_importance(weights: Tensor, format: Format) -> Tensor | None:
    """How much each column's errors count, as far as the weights alone tell.

    A column with a huge weight often meets huge inputs too: in Granite, the four that make
    the attention sink peak at 12 times the usual weight, and meet inputs in the thousands.
    """
    if not codec_of(format).weighs_columns:
        return None
    peaks = torch.maximum(weights.amax(-2), -weights.amin(-2)).float()
    usual = peaks.sort().values[..., peaks.shape[-1] // 2, None]
    ratios = (peaks / usual.clamp(min=1e-30)).clamp_(max=_OUTLIER_CAP)
    return torch.where(ratios > _OUTLIER_RATIO, ratios.square(), 1)
