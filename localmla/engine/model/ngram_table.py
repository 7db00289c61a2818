"""The n-gram table, which stays on disk. A token's rows follow from its id and those before it."""

import math
import os
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from localmla.checkpoint.gguf.types import BLOCK_SIZES, NUMBERS
from localmla.checkpoint.ngram_shards import TableShard
from localmla.checkpoint.ngrams import Ngrams
from localmla.engine.kernels.cpu.views import native
from localmla.errors import ModelError
from localmla.platform.file_io import open_for_scattered_reads

_READERS, _ROWS_EACH = 8, 2048  # threads, and the rows that one of them takes at a time
_FP8_VALUES = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().numpy()


def row_numbers(spec: Ngrams, tokens: Sequence[int], start: int = 0) -> np.ndarray:
    """int64 `[tokens from start on, heads]`. Those before `start` are only their context."""
    padded = np.array([*[spec.end_token] * (spec.size - 1), *tokens], np.int64)
    earlier = padded[spec.size - 1 + start :]
    mixed, is_cut, hashes = earlier * spec.multipliers[0], np.zeros(len(earlier), bool), []
    for lag, multiplier in enumerate(spec.multipliers[1:], 1):
        earlier = padded[spec.size - 1 + start - lag : -lag]
        is_cut |= earlier == spec.end_token
        mixed = mixed ^ np.where(is_cut, spec.end_token, earlier) * multiplier
        hashes.append(mixed)
    by_head = np.stack(hashes, 1).repeat(len(spec.head_rows) // len(hashes), 1)
    numbers: np.ndarray = by_head % np.array(spec.head_rows) + np.array(spec.head_offsets)
    return numbers


class NgramTable:
    """Rows pass through the page cache, which the system may take back. Nothing is held here."""

    def __init__(self, spec: Ngrams, shards: Sequence[TableShard]) -> None:
        self.spec, self._element, self._folder = spec, shards[0].element, shards[0].folder
        if any(shard.element != self._element or not shard.span.nbytes for shard in shards):
            raise ModelError(
                f"The n-gram table in {self._folder} is read where it lies, so it must be of one "
                "type, and in safetensors or GGUF files. Start from the maker's original model."
            )
        if not _is_decodable(self._element):
            raise ModelError(
                f"The n-gram table in {self._folder} is {self._element.upper()}, which localmla "
                "does not read by rows. Use a file with another type, such as Q8_0 or IQ4_NL."
            )
        self._shard_rows = spec.shard_rows[0]
        self._row_bytes = shards[0].span.nbytes // self._shard_rows
        descriptors = {name: self._open(name) for name in {shard.span.file for shard in shards}}
        self._starts = np.array(
            [(descriptors[s.span.file], s.span.start) for s in shards], np.int64
        )
        self._scales = np.array([shard.scale() for shard in shards], np.float32)
        self._readers, self._announcer = ThreadPoolExecutor(_READERS), ThreadPoolExecutor(1)

    def read(self, numbers: np.ndarray) -> np.ndarray:
        """float32 `[tokens, width]`, for their `row_numbers`."""
        out, flat = np.empty((numbers.size, self.spec.row_width), np.float32), numbers.ravel()
        pieces = [slice(first, first + _ROWS_EACH) for first in range(0, len(flat), _ROWS_EACH)]
        each = self._readers.map if len(pieces) > 1 else map
        list(each(lambda rows: self._fill(flat[rows], out[rows]), pieces))
        return out.reshape(len(numbers), -1)

    def read_ahead(self, numbers: np.ndarray) -> None:
        """Starts these rows on their way from the disk, and returns at once."""
        self._announcer.submit(self._announce, numbers.ravel())

    def _open(self, name: str) -> int:
        try:
            descriptor = open_for_scattered_reads(self._folder / name)
        except OSError as error:
            raise self._unreadable(error.strerror or "no reason given") from None
        weakref.finalize(self, os.close, descriptor)
        return descriptor

    def _places(self, numbers: np.ndarray) -> np.ndarray:
        shards, rows = np.divmod(numbers, self._shard_rows)
        places: np.ndarray = self._starts[shards]
        places[:, 1] += rows * self._row_bytes
        return places

    def _reads(self, places: np.ndarray) -> Any:
        return native.ScatteredReads(places.ctypes.data, len(places), self._row_bytes)

    def _announce(self, numbers: np.ndarray) -> None:
        places = self._places(numbers)  # it must outlive the call
        self._reads(places).announce()

    def _fill(self, numbers: np.ndarray, out: np.ndarray) -> None:
        places, octets = self._places(numbers), np.empty((len(numbers), self._row_bytes), np.uint8)
        if not self._reads(places).read(octets.ctypes.data):
            raise self._unreadable("a file was cut short, or the disk failed")
        scales = self._scales[numbers // self._shard_rows, None]
        # `gguf` decodes sixteen rows at a time, which is three times as fast if they are longer.
        joined = octets.reshape(len(octets) // math.gcd(len(octets), 16), -1)
        decoded = _decoded(joined, self._element)
        np.multiply(decoded.reshape(out.shape), scales, out=out)

    def _unreadable(self, why: str) -> ModelError:
        return ModelError(
            f"The n-gram table in {self._folder} cannot be read ({why}). Check the model with "
            "`localmla verify`, and load it again."
        )


def _decoded(octets: np.ndarray, element: str) -> np.ndarray:
    """In NumPy, since torch would wake threads that spin against those of the CPU's kernels."""
    if element == "fp8":
        return _FP8_VALUES.take(octets)
    if element == "bfloat16":
        return (octets.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    import gguf  # slow to import, and most models have no table

    return gguf.dequantize(octets, gguf.GGMLQuantizationType(NUMBERS[element]))


def _is_decodable(element: str) -> bool:
    weights, nbytes = BLOCK_SIZES[element]
    try:
        return _decoded(np.zeros((1, nbytes), np.uint8), element).size == weights
    except (ValueError, NotImplementedError):
        return False
