"""Copies a page of every layer's cache to one run of bytes in RAM, and back."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from localmla.checkpoint.cache_specs import PAGE_TOKENS
from localmla.engine.cache.pages import PagedCache


class PageRows:
    """The bytes are each layer's `[heads, tokens, width]` in turn, and its scales if it has any.

    A GPU's copies go on the steps' own stream, and have left or reached RAM when a call returns.
    """

    def __init__(self, caches: Sequence[PagedCache]) -> None:
        tables = [
            table.view(torch.uint8)
            for cache in caches
            for table in (cache.rows, cache.scales)
            if table is not None
        ]
        self._by_device = [list(run) for _, run in itertools.groupby(tables, lambda t: t.device)]
        self.token_bytes = _token_bytes(tables)
        self.page_bytes = self.token_bytes * PAGE_TOKENS

    def take(self, page: int, count: int) -> memoryview:
        """Its first rows only. The others may be left from someone else's tokens."""
        octets = np.empty(count * self.token_bytes, np.uint8)
        for tables, own in self._runs(octets):
            if is_in_ram(tables[0]):  # torch would wake threads of its own
                for table, rows in _split(tables, torch.from_numpy(own)):
                    rows.numpy()[:] = table.numpy()[page, :, :count]
            else:
                gathered = torch.cat([table[page, :, :count].flatten() for table in tables])
                torch.from_numpy(own).copy_(gathered)
        return octets.data

    def put(self, page: int, count: int, taken: memoryview) -> None:
        """The first `count` of the rows that were taken."""
        for tables, own in self._runs(np.frombuffer(taken, np.uint8)):
            for table, rows in _split(tables, torch.from_numpy(own).to(tables[0].device)):
                if is_in_ram(table):
                    table.numpy()[page, :, :count] = rows.numpy()[:, :count]
                else:
                    table[page, :, :count] = rows[:, :count]

    def _runs(self, octets: np.ndarray) -> Iterator[tuple[list[Tensor], np.ndarray]]:
        """Each device's tables and their bytes, which cross the bus in one copy."""
        count = len(octets) // self.token_bytes
        for tables in self._by_device:
            own, octets = np.split(octets, [count * _token_bytes(tables)])
            yield tables, own


def is_in_ram(table: Tensor) -> bool:
    return table.is_cpu


def _token_bytes(tables: Sequence[Tensor]) -> int:
    return sum(table.shape[1] * table.shape[3] for table in tables)


def _split(tables: list[Tensor], octets: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    count = len(octets) // _token_bytes(tables)
    pieces = octets.split([count * _token_bytes([table]) for table in tables])
    for table, piece in zip(tables, pieces, strict=True):
        yield table, piece.view(table.shape[1], count, -1)
