"""DeepSeek's fp8: e4m3 weights, times `weight_scale_inv` for each block, despite its name."""

import torch

from localmla.checkpoint.packings import bits
from localmla.checkpoint.packings.found import Packed, spans_of
from localmla.checkpoint.packings.table import FLOATS, Shape, Table
from localmla.checkpoint.quantization import Quantization
from localmla.formats.format import FP8
from localmla.formats.matrix import Matrix

_EXPONENTS = ("uint8", "float8_e8m0fnu")  # ue8m0: a byte stands for 2^(byte - 127)


def find(table: Table, name: str, shape: Shape, quantization: Quantization) -> Packed:
    format = FP8
    if quantization.method == "fp8":
        [scheme] = quantization.schemes
        format = FP8._replace(group=scheme.group, band=scheme.band)
    codes = table.claim(f"{name}.weight", shape, ("float8_e4m3fn",))
    scales = table.claim(f"{name}.weight_scale_inv", format.grid(*shape), FLOATS + _EXPONENTS)

    def read() -> Matrix:
        grid = scales.read(...)
        if scales.dtype in _EXPONENTS:
            grid = grid.view(torch.float8_e8m0fnu)
        return Matrix(bits.pack(codes.read(...).view(torch.uint8), format), grid.float(), format)

    return Packed(format, read, spans_of(codes, scales), kept=False)
