"""A step as tensors: a row for each token, and the block tables, which stay on the device."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from localmla.checkpoint.cache_specs import PAGE_TOKENS
from localmla.engine.cache.block_table import BlockTable
from localmla.engine.cache.layout import INITIAL_STATE, PADDING_STATE, CacheLayout
from localmla.engine.kernels.batch import PADDING, Span
from localmla.engine.runner.io import Io
from localmla.engine.scheduler.step import ScheduledTokens


class Rows(NamedTuple):
    """Each is int32 `[tokens]`. They are views of one tensor, so that they take one upload."""

    tokens: Tensor
    positions: Tensor
    slots: Tensor
    sampler_slots: Tensor
    state_reads: Tensor
    state_writes: Tensor


ROW_FIELDS = len(Rows._fields)


class InputBatch:
    def __init__(self, layout: CacheLayout, padding_slot: int, io: Io) -> None:
        self._io, self._padding_slot = io, padding_slot
        # The slot for padding may get a whole chunk, when the kernels are warmed up.
        shape = padding_slot + 1, max(layout.pages_per_sequence, layout.chunk // PAGE_TOKENS)
        self.block_tables = tuple(
            torch.zeros(shape, dtype=torch.int32, device=io.device) for _ in layout.group_pages
        )
        # By slot: whose pages the device has, and how many of them in each group.
        self._listed: dict[int, tuple[BlockTable, list[int]]] = {}
        padding = 0, PADDING, padding_slot, padding_slot, INITIAL_STATE, PADDING_STATE
        self._padding_row = np.array(padding, np.int32)[:, None]

    def list_pages(self, table: BlockTable) -> None:
        """Writes the table's pages to the device, if it has got more."""
        owner, counts = self._listed.get(table.slot, (None, []))
        if owner is not table:
            self._listed[table.slot] = table, (counts := [0] * len(self.block_tables))
        for group, pages in enumerate(table.page_lists):
            if counts[group] < len(pages):
                row = self.block_tables[group][table.slot, : len(pages)]
                self._io.write(row, np.array(pages, np.int32))
                counts[group] = len(pages)

    def pack(self, entries: Sequence[ScheduledTokens], size: int) -> np.ndarray:
        """int32 `[ROW_FIELDS, size]`, in the order of `Rows`. Spare rows are padding."""
        packed, row = self._padding_row.repeat(size, 1), 0
        for entry in entries:
            same_for_all = entry.table.slot, entry.sampler_slot, *entry.states
            if (count := len(entry.tokens)) == 1:
                packed[:, row] = entry.tokens[0], entry.start, *same_for_all
            else:
                rows = packed[:, row : row + count]
                rows[0], rows[1] = entry.tokens, np.arange(entry.start, entry.end)
                rows[2:].T[:] = same_for_all
            row += count
        return packed

    def upload(self, entries: Sequence[ScheduledTokens], size: int) -> Rows:
        return Rows(*self._io.upload(self.pack(entries, size)).unbind())

    def single_spans(self, size: int) -> tuple[Span, ...]:
        """For a recorded decode step, whose kernels find each row's sequence in the tensors."""
        return tuple(Span(row, 1, self._padding_slot, PADDING) for row in range(size))


def spans_of(entries: Sequence[ScheduledTokens]) -> tuple[Span, ...]:
    spans, row = [], 0
    for entry in entries:
        spans.append(Span(row, len(entry.tokens), entry.table.slot, entry.start))
        row += len(entry.tokens)
    return tuple(spans)
