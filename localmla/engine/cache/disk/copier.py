"""Copies a page of every layer's cache, or a snapshot, to one run of bytes in RAM, and back."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from localmla.checkpoint.cache_specs import PAGE_TOKENS
from localmla.engine.cache.layout import INITIAL_STATE, pages_in_window
from localmla.engine.cache.snapshots import Snapshot
from localmla.engine.cache.storage import CacheStorage


class Copier:
    """A GPU's copies go on the steps' own stream, and have left or reached RAM when a call returns.

    A page's bytes are each layer's `[heads, tokens, width]` in turn, each followed by its scales if
    it has any. A snapshot's are each layer's state, then each window's whole pages.
    """

    def __init__(self, storage: CacheStorage) -> None:
        self._windows = storage.layout.windows
        self._groups = [
            [_by_token(tensor) for cache in storage.paged(group) for tensor in cache.tensors]
            for group in range(1 + len(self._windows))
        ]
        self._states = [t.view(torch.uint8) for cache in storage.states for t in cache.tensors]
        self.token_bytes = sum(rows.numel() for rows in self._page_rows(0, 1))

    def read_page(self, page: int, count: int) -> memoryview:
        """Only its first `count` rows, since the others may be left from someone else's tokens."""
        return _gather(self._page_rows(page, count))

    def write_page(self, page: int, count: int, data: memoryview) -> None:
        """The first `count` of the rows that were read."""
        stored = self._page_rows(page, len(data) // (self.token_bytes or 1))
        for target, source in _scatter(stored, data):
            _copy(target[:, :count], source[:, :count])

    def snapshot_bytes(self, position: int) -> int:
        pages = tuple((0,) * len(pages_in_window(window, position)) for window in self._windows)
        return sum(part.numel() for part in self._snapshot_parts(Snapshot(INITIAL_STATE, pages)))

    def read_snapshot(self, snapshot: Snapshot) -> memoryview:
        return _gather(self._snapshot_parts(snapshot))

    def write_snapshot(self, snapshot: Snapshot, data: memoryview) -> None:
        for target, source in _scatter(self._snapshot_parts(snapshot), data):
            _copy(target, source)

    def _page_rows(self, page: int, count: int) -> list[Tensor]:
        return [tensor[page, :, :count] for tensor in self._groups[0]]

    def _snapshot_parts(self, snapshot: Snapshot) -> list[Tensor]:
        parts = [tensor[snapshot.state] for tensor in self._states]
        for tensors, pages in zip(self._groups[1:], snapshot.window_pages, strict=True):
            parts += [tensor[page] for tensor in tensors for page in pages]
        return parts


def _by_token(tensor: Tensor) -> Tensor:
    """Bytes `[pages, heads, tokens, any]`. Tokens that share a row each get a piece of it."""
    return tensor.view(torch.uint8).view(*tensor.shape[:2], PAGE_TOKENS, -1)


def is_in_ram(tensor: Tensor) -> bool:
    return tensor.is_cpu


def _gather(parts: Sequence[Tensor]) -> memoryview:
    """A GPU's parts cross the bus in one copy."""
    octets = torch.from_numpy(np.empty(sum(part.numel() for part in parts), np.uint8))
    if all(map(is_in_ram, parts)):
        for part, piece in _cut_like(parts, octets):
            _copy(piece, part)
    else:
        octets.copy_(torch.cat([part.flatten() for part in parts]))
    return octets.numpy().data


def _scatter(parts: Sequence[Tensor], data: memoryview) -> Iterator[tuple[Tensor, Tensor]]:
    """Each part, and its bytes in the same shape and on the same device."""
    if parts:
        octets = torch.from_numpy(np.frombuffer(data, np.uint8, sum(p.numel() for p in parts)))
        yield from _cut_like(parts, octets.to(parts[0].device))


def _cut_like(parts: Sequence[Tensor], octets: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    pieces = octets.split([part.numel() for part in parts])
    for part, piece in zip(parts, pieces, strict=True):
        yield part, piece.view(part.shape)


def _copy(target: Tensor, source: Tensor) -> None:
    if is_in_ram(target):  # through NumPy, since torch would wake threads that spin against ours
        target.numpy()[:] = source.numpy()
    else:
        target.copy_(source)
