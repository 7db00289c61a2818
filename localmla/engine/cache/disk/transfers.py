"""Restoring and saving: threads work on the disk, and the engine's own copies pages."""

import time
from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from localmla.checkpoint.cache_specs import PAGE_TOKENS
from localmla.engine.cache.disk.rows import PageRows
from localmla.engine.cache.disk.store import Store
from localmla.engine.cache.radix import Pages
from localmla.engine.runner.runner import Runner
from localmla.engine.scheduler.scheduler import Scheduler
from localmla.engine.scheduler.sequence import Job
from localmla.errors import LocalmlaError
from localmla.reporting import Reporter
from localmla.sizes import MIB

PATIENCE_S = 5.0  # with one read or write
UNWRITTEN_BYTES = 32 * MIB  # of copies that wait for the disk, or one page if that is more
_READERS = 2  # and as many pages are read ahead for a job

T = TypeVar("T")
Steps = Generator[Future[Any], None, T]  # yields each result that it must wait for


class Transfer:
    """Goes on by a page at a time, so that the engine can step in between."""

    def __init__(self, steps: Steps[None]) -> None:
        self._steps = steps
        self.awaited: Future[Any] | None = None  # None once it has ended
        self._resume()

    def go_on(self) -> None:
        """It never waits."""
        if self.awaited and (self.awaited.done() or time.monotonic() - self._since_s > PATIENCE_S):
            self._resume()

    def _resume(self) -> None:
        self.awaited = next(self._steps, None)
        self._since_s = time.monotonic()


class Transfers:
    """Whatever goes wrong with the disk ends only the transfer, and is told once."""

    def __init__(self, store: Store, model: bytes, runner: Runner, reporter: Reporter) -> None:
        self._store, self._model, self._runner, self._reporter = store, model, runner, reporter
        self._rows = PageRows(runner.caches)
        self._readers, self._writer = ThreadPoolExecutor(_READERS), ThreadPoolExecutor(1)
        self._has_warned = False

    def restore(self, scheduler: Scheduler, job: Job) -> Steps[None]:
        """Into the job's own pages, as if it computed them. It must keep its seat meanwhile."""
        seat, store = scheduler.running[job], self._store
        wanted = job.tokens[: seat.known - 1]
        lookup = self._readers.submit(store.find, self._model, wanted, seat.computed)
        matches = (yield from self._result(lookup)) or []
        reads: deque[Future[memoryview | None]] = deque()
        for number, (entry, count) in enumerate(matches):
            for ahead in matches[number + len(reads) : number + _READERS]:
                reads.append(self._readers.submit(store.read, ahead.entry, self._rows.token_bytes))
            if (rows := (yield from self._result(reads.popleft()))) is None:
                return
            self._runner.reserve(scheduler.pages.extent)
            self._rows.put(seat.pages[entry.depth], count, rows)
            scheduler.skip_to(job, entry.depth * PAGE_TOKENS + count)

    def save(self, pages: Pages, tokens: Sequence[int], chat: str) -> Steps[None]:
        """As far as they are in the tree. It holds no page, so that no job waits for the disk."""
        path, count = pages.match(tokens)
        claim = self._writer.submit(self._store.claim, self._model, tokens[:count], chat)
        writes: deque[Future[bool]] = deque()
        for entry in (yield from self._result(claim)) or ():
            if not path[entry.depth].is_cached:
                break
            rows = self._rows.take(path[entry.depth].page, entry.size)
            writes.append(self._writer.submit(self._store.add, entry, rows, chat))
            if (len(writes) + 1) * self._rows.page_bytes <= UNWRITTEN_BYTES:
                yield claim  # which is done: only a pause
            elif not (yield from self._result(writes.popleft())):
                return
        while writes and (yield from self._result(writes.popleft())):
            pass

    def close(self) -> None:
        for threads in (self._readers, self._writer):
            threads.shutdown(wait=False, cancel_futures=True)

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
