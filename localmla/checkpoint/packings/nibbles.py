"""Between two orders of 4-bit codes.

In safetensors, neighbours share a byte, the first in its low nibble. In ggml, the low nibbles of
a group's bytes hold the first half of its codes, and the high nibbles the second half.
"""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_Octets = NDArray[np.uint8]
_BYTES_AT_A_TIME = 2**18  # the passes over them stay in the processor's cache
_LOW_NIBBLES = np.uint32(0x0F0F0F0F)


def in_halves(neighbours: Tensor, group: int) -> Tensor:
    """uint8 `[rows, columns / 2]` in ggml's order, for groups of 16 or 32 codes."""
    result = torch.empty(neighbours.shape, dtype=torch.uint8)
    for source, target in _runs(neighbours, result):
        halves = source.view(f"u{group // 4}")
        even, odd = (halves[:, n::2].copy().view(np.uint8) for n in range(2))
        _trade(even, odd)
        pairs = target.view(np.uint16)
        pairs[:] = odd
        pairs *= 256  # numpy shifts more slowly
        pairs |= even
    return result


def as_neighbours(halves: Tensor, group: int) -> Tensor:
    """The inverse of `in_halves`."""
    result = torch.empty(halves.shape, dtype=torch.uint8)
    for source, target in _runs(halves, result):
        pairs = source.view(np.uint16)
        first, second = pairs.astype(np.uint8), (pairs >> 8).astype(np.uint8)
        _trade(first, second)
        for n, half in enumerate((first, second)):
            target.view(f"u{group // 4}")[:, n::2] = half.view(f"u{group // 4}")
    return result


def _runs(source: Tensor, target: Tensor) -> Iterator[tuple[_Octets, _Octets]]:
    step = max(1, _BYTES_AT_A_TIME // source.shape[1])
    for start in range(0, len(source), step):
        yield source.numpy()[start : start + step], target.numpy()[start : start + step]


def _trade(first: _Octets, second: _Octets) -> None:
    """Swaps the high nibbles of the first with the low nibbles of the second."""
    a, b = first.view(np.uint32), second.view(np.uint32)
    difference = a >> 4
    difference ^= b
    difference &= _LOW_NIBBLES
    b ^= difference
    difference <<= 4
    a ^= difference
