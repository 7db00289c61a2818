"""Bends logits towards a limit, for the families that cap them."""

import triton.language as tl
from torch import Tensor

from localmla.engine.kernels.gpu.common import begin, kernel, tanh
from localmla.engine.kernels.gpu.device import Device
from localmla.sizes import ceil_div

_COLUMNS = tl.constexpr(1024)  # of one program


@kernel
def _cap(logits: tl.tensor, limit: float, WIDTH: tl.constexpr, EARLY: tl.constexpr) -> None:
    begin(EARLY)
    columns = tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS)
    places, inside = logits + tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    x = tl.load(places, inside, 0.0)
    tl.store(
        places, tl.where(tl.abs(x) < float("inf"), tanh(x / limit) * limit, float("nan")), inside
    )


def cap(device: Device, logits: Tensor, limit: float) -> None:
    assert logits.is_contiguous()
    count, width = logits.shape
    device.launch(_cap, (count, ceil_div(width, _COLUMNS.value)), logits, float(limit), width)
