"""Full-size packed weights from a config alone, for timing."""

import math
import zlib

import numpy as np
import torch
from torch import Tensor

from localmla.checkpoint.architecture import Architecture
from localmla.checkpoint.formats import Format
from localmla.checkpoint.inventory import Entry, Inventory
from localmla.checkpoint.matrix import Matrix
from localmla.quant.recipe import recipe_format

# A token's own embedding outweighs what the layers add, so routing changes from token to token.
_EMBEDDING_SIZE = 8.0
_SLACK = 2**20
_DISTINCT_FLOAT_ROWS = 8192  # normal numbers are slow to draw


class RandomWeights:
    """Each matrix is a window on one pool of random numbers, which the loader then copies."""

    def __init__(self, architecture: Architecture) -> None:
        self.architecture = architecture
        largest = max(math.prod(entry.shape) for entry in Inventory(architecture))
        random = np.random.default_rng(0)
        words = random.integers(-(2**31), 2**31, largest // 4 + _SLACK, dtype=np.int32)
        self._words = torch.from_numpy(words)
        self._signs = (self._words[: largest // 32 + _SLACK] & 2).sub_(1).bfloat16()
        self._scales: dict[float, Tensor] = {}

    def format(self, entry: Entry) -> Format:
        return recipe_format(self.architecture, entry)

    def matrix(self, entry: Entry) -> Matrix:
        rows, columns = entry.shape
        format, seed = self.format(entry), zlib.crc32(entry.name.encode())
        size = columns**-0.5
        if entry.role == "embedding":
            size = _EMBEDDING_SIZE / self.architecture.embedding_scale
        if not format.quantized:
            distinct = min(rows, _DISTINCT_FLOAT_ROWS)
            weights = torch.randn(distinct, columns, generator=torch.Generator().manual_seed(seed))
            return Matrix.plain(weights.mul_(size).bfloat16()[torch.arange(rows) % distinct])
        scale = size * math.sqrt(12) / 2**format.bits  # levels are uniform
        if scale not in self._scales:
            self._scales[scale] = self._signs * scale
        start = seed % _SLACK
        codes = self._words[start : start + rows * columns * format.bits // 32]
        scales = self._scales[scale][start : start + rows * columns // format.group]
        return Matrix(codes.view(rows, -1), scales.view(rows, -1), format)

    def vector(self, entry: Entry) -> Tensor:
        return torch.full(entry.shape, 0.0 if entry.name.endswith("bias") else 1.0)
