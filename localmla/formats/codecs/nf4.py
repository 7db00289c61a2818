"""nf4: a code picks one of 16 levels, as in bitsandbytes, which also does the encoding."""

import functools
import logging
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from localmla.formats.codecs.base import Codec, pack_nibbles, unpack_nibbles
from localmla.formats.format import Format

# The quantiles of a normal distribution that QLoRA (Dettmers et al., 2023) defines.
LEVELS = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
    -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
    0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
)  # fmt: skip
_IMPORTING = threading.Lock()


class Nf4(Codec):
    """The high nibble of a byte is the earlier column."""

    random_rms = 0.52

    def pack(self, codes: Tensor) -> Tensor:
        return pack_nibbles(low=codes[:, 1::2], high=codes[:, 0::2])

    def unpack(self, words: Tensor) -> Tensor:
        low, high = unpack_nibbles(words)
        return torch.stack((high, low), -1).flatten(1)

    def levels(self, codes: Tensor) -> Tensor:
        return torch.tensor(LEVELS, device=codes.device)[codes.int()]

    def encode(
        self, weights: Tensor, format: Format, importance: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        quantize, rows = _quantize_4bit(), len(weights)
        codes, state = quantize(weights.contiguous(), blocksize=format.group, quant_type="nf4")
        return codes.view(rows, -1).view(torch.int32), state.absmax.view(rows, -1)


@functools.cache
def _quantize_4bit() -> Callable[..., tuple[Tensor, Any]]:
    """Imports bitsandbytes so that it neither fetches a kernel from the hub nor warns about it."""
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
