"""Restoring and saving. Threads work on the disk, and the engine's thread copies the pages."""

import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Protocol, TypeVar

from localmla.checkpoint.cache_specs import PAGE_TOKENS
from localmla.engine.cache.block_table import BlockTable
from localmla.engine.cache.disk.copier import Copier
from localmla.engine.cache.disk.entries import Entry, entries_of
from localmla.engine.cache.disk.store import Match, Store
from localmla.engine.cache.pool import Pool
from localmla.engine.cache.radix import Node, RadixTree
from localmla.engine.cache.snapshots import Snapshot, Snapshots
from localmla.errors import LocalmlaError
from localmla.reporting import Reporter
from localmla.sizes import MIB

TIMEOUT_S = 5.0  # for one read or write
UNWRITTEN_BYTES = 32 * MIB  # of copies that wait for the disk, or one copy if that is larger
# Large snapshots are saved further apart, to spare the disk: by a page for each so many bytes.
SNAPSHOT_BYTES_PER_PAGE = 4 * MIB
_LONGEST_REACH = 13  # pages, so that a restart computes under 1,024 tokens again
_READERS = 2  # and as many pages are read ahead for a sequence

T = TypeVar("T")
Steps = Generator[Future[Any], None, T]  # yields each future that it must wait for


class LiveCache(Protocol):
    """What a transfer needs of the `CacheManager`."""

    pages: Pool
    tree: RadixTree
    snapshots: Snapshots

    def skip_to(self, table: BlockTable, end: int) -> Snapshot | None: ...


class Transfer:
    """Advances by a page at a time, so that the engine can step in between."""

    def __init__(self, steps: Steps[None]) -> None:
        self._steps = steps
        self.awaited: Future[Any] | None = None  # None once the transfer has ended
        self._resume()

    def advance(self) -> None:
        """It never waits."""
        if self.awaited and (self.awaited.done() or time.monotonic() - self._since_s > TIMEOUT_S):
            self._resume()

    def _resume(self) -> None:
        self.awaited = next(self._steps, None)
        self._since_s = time.monotonic()


class Transfers:
    """Whatever goes wrong with the disk ends only that transfer, and the user is told once."""

    def __init__(
        self,
        store: Store,
        model_key: bytes,
        copier: Copier,
        reclaim_pages: Callable[[int], None],
        reporter: Reporter,
    ) -> None:
        """`reclaim_pages` takes so many of the first pages back from any experts that they hold."""
        self._store, self._model_key, self._copier = store, model_key, copier
        self._reclaim_pages, self._reporter = reclaim_pages, reporter
        self._readers, self._writer = ThreadPoolExecutor(_READERS), ThreadPoolExecutor(1)
        self._has_warned = False

    def restore(self, live: LiveCache, table: BlockTable) -> Steps[None]:
        """Into the table's pages, as if it had computed them. Stop it if the table is freed."""
        wanted, needs_snapshot = table.keys[: table.prefill_end - 1], live.snapshots.are_needed
        lookup = self._readers.submit(
            self._store.find, self._model_key, wanted, table.computed, needs_snapshot
        )
        matches = (yield from self._result(lookup)) or []
        reads: deque[Future[memoryview | None]] = deque()
        for number, match in enumerate(matches):
            for ahead in matches[number + len(reads) : number + _READERS]:
                nbytes = ahead.entry.size * self._copier.token_bytes
                reads.append(self._readers.submit(self._store.read, ahead.entry, nbytes))
            if (rows := (yield from self._result(reads.popleft()))) is None:
                return
            self._reclaim_pages(live.pages.extent)
            self._copier.write_page(table.pages[match.entry.depth], match.shared, rows)
            if not needs_snapshot:
                live.skip_to(table, match.end)
        if needs_snapshot and matches:
            yield from self._restore_snapshot(live, table, matches[-1])

    def save(
        self, live: LiveCache, keys: Sequence[int], snapshots_end: int, chat: str
    ) -> Steps[None]:
        """As far as the keys are in the tree. It holds no page, so no sequence waits for it."""
        path, count = live.tree.match(keys)
        pages = list(entries_of(self._model_key, keys[:count]))
        snapshots = [
            page.snapshot
            for page, node in zip(
                pages, path[: min(count, snapshots_end) // PAGE_TOKENS], strict=False
            )
            if node in live.snapshots
        ]
        reach = min(self._copier.snapshot_bytes(count) // SNAPSHOT_BYTES_PER_PAGE, _LONGEST_REACH)
        claim = self._writer.submit(self._store.claim, pages, snapshots, chat, reach)
        missing = (yield from self._result(claim)) or []
        writes: deque[Future[bool]] = deque()
        for entry, data in self._copies(live, path, missing):
            writes.append(self._writer.submit(self._store.add, entry, data, chat))
            if (len(writes) + 1) * len(data) <= UNWRITTEN_BYTES:
                yield claim  # which is done, so this only lets the engine step
            elif not (yield from self._result(writes.popleft())):
                return
        while writes and (yield from self._result(writes.popleft())):
            pass

    def close(self) -> None:
        for threads in (self._readers, self._writer):
            threads.shutdown(wait=False, cancel_futures=True)

    def _restore_snapshot(self, live: LiveCache, table: BlockTable, last: Match) -> Steps[None]:
        nbytes = self._copier.snapshot_bytes(last.end)
        read = self._readers.submit(self._store.read, last.entry.snapshot, nbytes)
        data = yield from self._result(read)
        if data is not None and (snapshot := live.skip_to(table, last.end)):
            self._copier.write_snapshot(snapshot, data)

    def _copies(
        self, live: LiveCache, path: list[Node], entries: list[Entry]
    ) -> Iterator[tuple[Entry, memoryview]]:
        """Each is made when it is asked for, unless its page or snapshot is evicted by then."""
        for entry in entries:
            if entry.is_snapshot:
                if (node := path[entry.depth - 1]) in live.snapshots:
                    yield entry, self._copier.read_snapshot(live.snapshots[node])
            elif (node := path[entry.depth]).is_cached:
                yield entry, self._copier.read_page(node.page, entry.size)

    def _result(self, future: Future[T]) -> Steps[T | None]:
        yield future
        try:
            return future.result(timeout=0)
        except Exception as error:
            future.cancel()
            self._warn(error)
            return None

    def _warn(self, error: Exception) -> None:
        if self._has_warned:
            return
        self._has_warned = True
        cause = getattr(error, "strerror", None) or str(error) or "the disk is too slow"
        self._reporter.notice(
            cause
            if isinstance(error, LocalmlaError)
            else f"The prefix cache in {self._store.folder} has failed ({cause}). Replies are not "
            "affected. If it goes on, check the disk, or run `localmla cache off`."
        )
