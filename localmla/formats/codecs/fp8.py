"""fp8: a code is an e4m3 float, and a scale may serve a block of several rows."""

import torch
from torch import Tensor
from torch.nn import functional

from localmla.formats.codecs.base import Codec
from localmla.formats.format import Format

_LARGEST = torch.finfo(torch.float8_e4m3fn).max


class Fp8(Codec):
    random_rms = 0.62

    def levels(self, codes: Tensor) -> Tensor:
        return codes.view(torch.float8_e4m3fn).float()

    def encode(
        self, weights: Tensor, format: Format, importance: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        (rows, columns), (bands, groups) = weights.shape, format.grid(*weights.shape)
        group = min(format.group, columns)
        padding = 0, groups * group - columns, 0, bands * format.band - rows
        padded = functional.pad(weights, padding)
        blocks = padded.view(bands, format.band, groups, group)
        scales = blocks.abs().amax((1, 3), keepdim=True).clamp_(min=1e-30) / _LARGEST
        codes = (blocks / scales).view(padded.shape)[:rows, :columns].to(torch.float8_e4m3fn)
        return self.pack(codes), scales.view(bands, groups)

    def has_nan(self, words: Tensor) -> bool:
        """The two NaNs are the highest signed byte and the highest unsigned one."""
        return bool(words.view(torch.int8).max() == 127 or words.view(torch.uint8).max() == 255)

    def random_words(self, noise: Tensor) -> Tensor:
        """Without the top bit of each exponent, none is a NaN."""
        return noise & ~0x40404040
