"""Full-size packed weights from a config alone, for timing."""

import functools
import math
import tempfile
import zlib
from pathlib import Path
from typing import IO

import numpy as np
import torch
from torch import Tensor

from localmla.checkpoint.architecture import Architecture
from localmla.checkpoint.inventory import HASH_TABLE, Entry, Inventory
from localmla.checkpoint.layouts import FormatOf
from localmla.checkpoint.ngram_shards import TableShard
from localmla.checkpoint.shards import Span
from localmla.formats.codecs import codec_of
from localmla.formats.codecs.ggml import random_blocks
from localmla.formats.format import Format
from localmla.formats.matrix import Matrix
from localmla.quant.recipe import recipe_format

# A token's own embedding outweighs what the layers add, so routing changes from token to token.
_EMBEDDING_SIZE = 8.0
_SLACK = 2**20
_DISTINCT_ROWS = 8192  # normal numbers and valid blocks are slow to draw


class RandomWeights:
    """Each matrix is a window on one pool of random numbers, which the loader then copies."""

    def __init__(
        self, architecture: Architecture, format_of: FormatOf | None = None, with_mtp: bool = False
    ) -> None:
        self.architecture = architecture
        self.mtp_layers = range(len(architecture.layers), len(architecture.layers) + with_mtp)
        self._format_of = format_of or functools.partial(recipe_format, architecture)
        largest = max(math.prod(entry.shape) for entry in Inventory(architecture))
        random = np.random.default_rng(0)
        words = random.integers(-(2**31), 2**31, largest // 4 + _SLACK, dtype=np.int32)
        self._words = torch.from_numpy(words)
        self._signs = (self._words[: largest // 32 + _SLACK] & 2).sub_(1).bfloat16()
        self._codes: dict[str, Tensor] = {}  # by element
        self._scales: dict[tuple[float, str], Tensor] = {}
        self._block_rows: dict[tuple[str, int, float], Matrix] = {}

    def format(self, entry: Entry) -> Format:
        return self._format_of(entry)

    def matrix(self, entry: Entry) -> Matrix:
        rows, columns = entry.shape
        format, seed = self.format(entry), zlib.crc32(entry.name.encode())
        size = columns**-0.5
        if entry.role == "embedding":
            size = _EMBEDDING_SIZE / self.architecture.embedding_scale
        if not format.quantized:
            distinct = min(rows, _DISTINCT_ROWS)
            weights = torch.randn(distinct, columns, generator=torch.Generator().manual_seed(seed))
            weights = weights.mul_(size).to(getattr(torch, format.element))
            return Matrix.plain(weights[torch.arange(rows) % distinct])
        if format.block:
            pool, first = self._rows_of_blocks(format, columns, size), seed % _DISTINCT_ROWS
            fits = first + rows <= _DISTINCT_ROWS
            return pool[first : first + rows] if fits else pool[_wrapped(first, rows)]
        codec = codec_of(format)
        scale = size / codec.random_rms, format.scale
        if scale not in self._scales:
            self._scales[scale] = codec.random_scales(
                self._signs.to(getattr(torch, format.scale)) * scale[0]
            )

        def window(pool: Tensor, *shape: int) -> Tensor:
            return pool[seed % _SLACK :][: math.prod(shape)].view(shape)

        if format.element not in self._codes:
            self._codes[format.element] = codec.random_words(self._words)
        grid, zeros, order = format.grid(rows, columns), None, None
        if format.zeros:
            zeros = (window(self._words, *grid) & 3).add_(2 ** (format.bits - 1) - 2).byte()
        if format.ordered:  # the same for matrices that share an input
            order = torch.randperm(columns, generator=torch.Generator().manual_seed(columns)).int()
        codes = window(self._codes[format.element], rows, columns * format.bits // 32)
        return Matrix(codes, window(self._scales[scale], *grid), format, zeros, order)

    def vector(self, entry: Entry) -> Tensor:
        if entry.name.endswith(HASH_TABLE):
            mixture, seed = self.architecture.mixture, zlib.crc32(entry.name.encode())
            assert mixture
            firsts = np.random.default_rng(seed).integers(mixture.experts, size=(entry.shape[0], 1))
            return torch.from_numpy((firsts + np.arange(mixture.top_k)) % mixture.experts).float()
        usual = 0.0 if entry.name.endswith(("bias", "A_log", "sinks")) else 1.0
        if len(entry.shape) == 2 and not entry.name.endswith(".scale"):  # a small matrix
            usual /= entry.shape[1]
        return torch.full(entry.shape, usual - Inventory(self.architecture).gain_offset(entry))

    def table_shards(self) -> list[TableShard]:
        """In fp8. All shards are one temporary file, which the page cache will soon hold."""
        assert self.architecture.ngrams
        path = Path(self._table_file.name)
        shard = TableShard(path.parent, Span(path.name, 0, path.stat().st_size), "fp8")
        return [shard] * len(self.architecture.ngrams.shard_rows)

    @functools.cached_property
    def _table_file(self) -> IO[bytes]:
        ngrams = self.architecture.ngrams
        assert ngrams
        file = tempfile.NamedTemporaryFile()  # noqa: SIM115 - it lasts as long as these weights
        codes = self._words[:_SLACK].numpy().view(np.uint8) & 0xBF  # each is below 2
        nbytes = ngrams.shard_rows[0] * ngrams.row_width
        for first in range(0, nbytes, len(codes)):
            file.write(codes[: nbytes - first].data)
        file.flush()
        return file

    def _rows_of_blocks(self, format: Format, columns: int, size: float) -> Matrix:
        if (key := (format.element, columns, size)) not in self._block_rows:
            count = _DISTINCT_ROWS * columns // format.group
            blocks = random_blocks(format.element, count, size, np.random.default_rng(columns))
            self._block_rows[key] = Matrix.of_blocks(
                format.element, blocks.view(_DISTINCT_ROWS, -1)
            )
        return self._block_rows[key]


def _wrapped(first: int, count: int) -> Tensor:
    return torch.arange(first, first + count) % _DISTINCT_ROWS
