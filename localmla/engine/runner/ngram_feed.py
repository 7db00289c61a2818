"""Gives each step its rows of the n-gram table, before the layer that takes them is launched."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from localmla.engine.model.ngram_table import NgramTable, row_numbers
from localmla.engine.runner.io import Io
from localmla.engine.runner.model import Model
from localmla.engine.scheduler.sequence import LAST_SAMPLED, Sequence
from localmla.engine.scheduler.step import Step


class NgramFeed:
    """The rows go to one tensor, which every executor's batch is a view of."""

    def __init__(self, model: Model, io: Io, last_sampled: Tensor) -> None:
        """`last_sampled` has each slot's latest token, on the device."""
        self._table, self._rows = model.decoder.ngram_table, model.ngram_rows
        self._io, self._last_sampled = io, last_sampled

    def fill(
        self, step: Step, sleeps: bool = False, meanwhile: Callable[[], None] | None = None
    ) -> None:
        """If the step runs ahead, this waits for the tokens of the one before it.

        The GPU goes straight on from that one to what `meanwhile` launches, so it works while the
        host wakes and reads. It never waits for the host, so a read that fails leaves it idle.
        """
        table, target, sampled = self._table, self._rows, None
        if table and any(entry.tokens == [LAST_SAMPLED] for entry in step.scheduled):
            sampled, fence = self._io.download(self._last_sampled).numpy(), self._io.fence(sleeps)
        if meanwhile:
            meanwhile()
        if not table or target is None or not step.scheduled:
            return
        latest: list[int] = []
        if sampled is not None:
            fence.synchronize()
            latest = sampled.tolist()
        rows = table.read(_rows_of(table, step, latest))
        self._io.write(target[: len(rows)], rows)
        _read_next_chunks(table, step, len(target))


def _rows_of(table: NgramTable, step: Step, sampled: list[int]) -> np.ndarray:
    spec, numbers, latest = table.spec, [], dict[Sequence, list[int]]()
    for entry in step.entries:  # a draft token follows the entry before it
        known = entry.sequence.tokens[max(0, entry.start + 1 - spec.size) : entry.start]
        before, own = latest.get(entry.sequence, known)[1 - spec.size :], entry.tokens
        if own == [LAST_SAMPLED]:
            own = [max(sampled[entry.table.slot], 0)]  # as the device's own input is
        latest[entry.sequence] = tokens = before + own
        numbers.append(row_numbers(spec, tokens, len(before)))
    return np.concatenate(numbers)


def _read_next_chunks(table: NgramTable, step: Step, chunk: int) -> None:
    for entry in step.scheduled:
        if (end := min(entry.end + chunk, entry.table.prefill_end)) > entry.end:
            first = max(0, entry.end + 1 - table.spec.size)
            tokens = entry.sequence.tokens[first:end]
            table.read_ahead(row_numbers(table.spec, tokens, entry.end - first))
