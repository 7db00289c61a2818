"""Adds a bias to the residual, for the few families whose output projection has one."""

import triton.language as tl
from torch import Tensor

from localmla.engine.kernels.gpu.common import begin, kernel
from localmla.engine.kernels.gpu.device import Device
from localmla.sizes import ceil_div

_COLUMNS = tl.constexpr(1024)  # of one program


@kernel
def _add_bias(
    residual: tl.tensor, bias: tl.tensor, scale: float, WIDTH: tl.constexpr, EARLY: tl.constexpr
) -> None:
    begin(EARLY)
    columns = tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS)
    places, inside = residual + tl.program_id(0) * WIDTH + columns, columns < WIDTH
    tl.store(places, tl.load(places, inside) + scale * tl.load(bias + columns, inside), inside)


def add_bias(device: Device, residual: Tensor, bias: Tensor, scale: float) -> None:
    assert residual.is_contiguous() and residual.shape[1] == len(bias)
    grid = len(residual), ceil_div(len(bias), _COLUMNS.value)
    device.launch(_add_bias, grid, residual, bias, scale, len(bias))
