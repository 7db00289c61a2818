"""Gives each step its rows of the n-gram table, before its layers are launched."""

import numpy as np
from torch import Tensor

from localmla.engine.model.ngram_table import NgramTable, row_numbers
from localmla.engine.runner.io import Io
from localmla.engine.scheduler.sequence import LAST_SAMPLED, Sequence
from localmla.engine.scheduler.step import Step


class NgramFeed:
    """The rows go to one tensor, which every executor's batch is a view of."""

    def __init__(self, table: NgramTable, rows: Tensor, io: Io, last_sampled: Tensor) -> None:
        """`last_sampled` has each slot's latest token, on the device."""
        self._table, self._rows, self._io, self._last_sampled = table, rows, io, last_sampled

    def fill(self, step: Step, sleeps: bool) -> None:
        """If the step runs ahead, this waits for the tokens of the one before it.

        That one's delivery and this one's scheduling are still hidden behind the GPU's work.
        """
        spec, sampled = self._table.spec, self._sampled(step, sleeps)
        numbers, latest = [], dict[Sequence, list[int]]()
        for entry in step.entries:  # a draft token follows the entry before it
            known = entry.sequence.tokens[max(0, entry.start + 1 - spec.size) : entry.start]
            before = latest.get(entry.sequence, known)[1 - spec.size :]
            own = [sampled[entry.table.slot]] if entry.tokens == [LAST_SAMPLED] else entry.tokens
            latest[entry.sequence] = tokens = before + own
            numbers.append(row_numbers(spec, tokens, len(before)))
        rows = self._table.read(np.concatenate(numbers))
        self._io.write(self._rows[: len(rows)], rows)
        self._read_next_chunks(step)

    def _sampled(self, step: Step, sleeps: bool) -> list[int]:
        if all(entry.tokens != [LAST_SAMPLED] for entry in step.scheduled):
            return []
        tokens = self._io.download(self._last_sampled)
        self._io.fence(sleeps).synchronize()
        return [max(token, 0) for token in tokens.tolist()]  # as the device's own input is

    def _read_next_chunks(self, step: Step) -> None:
        spec = self._table.spec
        for entry in step.scheduled:
            if (end := min(entry.end + len(self._rows), entry.table.prefill_end)) > entry.end:
                first = max(0, entry.end + 1 - spec.size)
                tokens = entry.sequence.tokens[first:end]
                self._table.read_ahead(row_numbers(spec, tokens, entry.end - first))
