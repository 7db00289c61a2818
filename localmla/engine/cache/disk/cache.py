"""Decides what is restored and saved, and finds time for it between the engine's steps."""

import time
from concurrent.futures import FIRST_COMPLETED, wait
from typing import NamedTuple

from localmla.checkpoint.cache_specs import PAGE_TOKENS
from localmla.engine.cache.block_table import BlockTable
from localmla.engine.cache.disk.transfers import LiveCache, Transfer, Transfers

SHORTEST_TOKENS = 256  # a shorter prefix is computed about as fast as it is read
_SAVE_EVERY_TOKENS = 512  # of a running sequence, so that an interruption loses little
_MOST_QUEUED = 64
# Between two steps, transfers take up to half as long as the last step did, within these bounds.
_LEAST_S, _MOST_S = 0.001, 0.1


class _Save(NamedTuple):
    tokens: int
    snapshots_end: int  # later snapshots are about to be replaced, so they are not worth saving


class DiskCache:
    """The `CacheManager` tells it of each sequence. Nothing here makes a step wait for long."""

    def __init__(self, transfers: Transfers) -> None:
        self._transfers = transfers
        self._restoring: dict[BlockTable, Transfer] = {}
        self._saved_to: dict[BlockTable, int] = {}  # tokens of running tables that were queued
        self._queued: dict[BlockTable, _Save] = {}  # oldest first
        self._saving: Transfer | None = None
        self._returned_s = time.monotonic()

    @property
    def is_busy(self) -> bool:
        return bool(self._restoring or self._queued or self._saving)

    def restore(self, live: LiveCache, table: BlockTable) -> None:
        if table.request.reuses_prefix and table.prefill_end >= SHORTEST_TOKENS:
            self._restoring[table] = Transfer(self._transfers.restore(live, table))
            table.is_restoring = True

    def note_progress(self, table: BlockTable) -> None:
        """Queues a save when the prompt has been read, and then every few hundred tokens."""
        end, saved = table.computed // PAGE_TOKENS * PAGE_TOKENS, self._saved_to.get(table, 0)
        prompt_end = len(table.request.prompt) // PAGE_TOKENS * PAGE_TOKENS
        if end >= saved + _SAVE_EVERY_TOKENS or saved < prompt_end <= end:
            self._saved_to[table] = end
            self._queue(table, _Save(end, table.prefill_end))

    def note_end(self, table: BlockTable) -> None:
        self._restoring.pop(table, None)
        self._saved_to.pop(table, None)
        self._queue(table, _Save(table.computed, table.computed))

    def advance(self, live: LiveCache, is_idle: bool) -> None:
        now_s = time.monotonic()
        deadline_s = now_s + min(max(_LEAST_S, (now_s - self._returned_s) / 2), _MOST_S)
        while under_way := [*self._advance_restores(), *self._advance_saves(live)]:
            left_s = deadline_s - time.monotonic()
            timeout_s = left_s if self._restoring or is_idle else 0
            awaited = [transfer.awaited for transfer in under_way if transfer.awaited]
            if left_s <= 0 or not wait(awaited, timeout_s, FIRST_COMPLETED).done:
                break
        self._returned_s = time.monotonic()

    def abandon_transfers(self) -> None:
        """After an interruption, when no page in memory can be trusted."""
        self._restoring, self._saved_to, self._queued, self._saving = {}, {}, {}, None

    def close(self) -> None:
        self.abandon_transfers()
        self._transfers.close()

    def _queue(self, table: BlockTable, save: _Save) -> None:
        if table.request.reuses_prefix and save.tokens >= SHORTEST_TOKENS:
            self._queued[table] = save
        if len(self._queued) > _MOST_QUEUED:
            del self._queued[next(iter(self._queued))]

    def _advance_restores(self) -> list[Transfer]:
        for table, transfer in list(self._restoring.items()):
            transfer.advance()
            if not transfer.awaited:
                table.is_restoring = False
                del self._restoring[table]
        return list(self._restoring.values())

    def _advance_saves(self, live: LiveCache) -> list[Transfer]:
        if self._saving:
            self._saving.advance()
            if not self._saving.awaited:
                self._saving = None
        if self._queued and not self._saving:
            table = next(iter(self._queued))
            tokens, snapshots_end = self._queued.pop(table)
            keys, chat = table.keys[:tokens], table.request.chat_id
            self._saving = Transfer(self._transfers.save(live, keys, snapshots_end, chat))
        return [self._saving] if self._saving else []
