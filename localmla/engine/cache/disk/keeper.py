"""Decides what is restored and saved, and finds time for it between the engine's steps."""

import time
from concurrent.futures import FIRST_COMPLETED, wait

from localmla.checkpoint.cache_specs import PAGE_TOKENS
from localmla.engine.cache.disk.identity import Stamp, model_key
from localmla.engine.cache.disk.store import Store
from localmla.engine.cache.disk.transfers import Transfer, Transfers
from localmla.engine.engine import Engine
from localmla.engine.scheduler.scheduler import Scheduler
from localmla.engine.scheduler.sequence import Job, Seat
from localmla.reporting import Reporter

SHORTEST_TOKENS = 256
_STRIDE_TOKENS = 512  # a running job is saved so often, so that an interruption loses little
_MOST_QUEUED = 64
_CLOSING_S = 10
# Between two steps it takes up to half as long as the last one did, within these bounds.
_LEAST_S, _MOST_S = 0.001, 0.1


def keep_prefixes(engine: Engine, stamp: Stamp, reporter: Reporter) -> None:
    """The stamp is from before the weights were opened: they may have changed as they loaded."""
    if stamp.is_current:
        transfers = Transfers(Store(), model_key(stamp, engine.runner), engine.runner, reporter)
        engine.keeper = Keeper(transfers, engine.scheduler)


class Keeper:
    def __init__(self, transfers: Transfers, scheduler: Scheduler) -> None:
        self._transfers, self._scheduler = transfers, scheduler
        self._watched: dict[Job, int] = {}  # with how many of its tokens have been queued
        self._queued: dict[Job, int] = {}  # oldest first, with how many tokens to save
        self._restoring: dict[Job, tuple[Seat, Transfer]] = {}
        self._saving: Transfer | None = None
        self._left_s = time.monotonic()

    @property
    def is_busy(self) -> bool:
        """Whether the engine should step on, even with no job."""
        return bool(self._watched or self._queued or self._saving)

    def watch(self, scheduler: Scheduler, job: Job) -> None:
        if job.request.reuses_prefix:
            self._watched[job] = 0
            if len(job.tokens) >= SHORTEST_TOKENS:
                scheduler.held.add(job)

    def advance(self, scheduler: Scheduler) -> None:
        if scheduler is not self._scheduler:  # the engine has started afresh
            self._scheduler, self._restoring, self._saving = scheduler, {}, None
        now_s = time.monotonic()
        deadline_s = now_s + min(max(_LEAST_S, (now_s - self._left_s) / 2), _MOST_S)
        scheduler.admit_waiting()
        self._queue_saves()
        while under_way := [*self._go_on_restoring(), *self._go_on_saving()]:
            left_s = deadline_s - time.monotonic()
            patience_s = left_s if self._restoring or not scheduler.running else 0
            awaited = [transfer.awaited for transfer in under_way if transfer.awaited]
            if left_s <= 0 or not wait(awaited, patience_s, FIRST_COMPLETED).done:
                break
        self._left_s = time.monotonic()

    def close(self, scheduler: Scheduler) -> None:
        """Ends every job, and saves what they have computed."""
        deadline_s = time.monotonic() + _CLOSING_S
        try:
            for job in [*scheduler.running, *scheduler.waiting, *self._watched]:
                job.ended = True
                scheduler.remove(job)
            while self.is_busy and time.monotonic() < deadline_s:
                self.advance(scheduler)
        finally:
            self._transfers.close()

    def _queue_saves(self) -> None:
        for job, queued in list(self._watched.items()):
            if job.ended:
                del self._watched[job]
                self._scheduler.held.discard(job)
                if job.cached_tokens is not None:
                    self._queue(job, len(job.tokens))
            elif (seat := self._scheduler.running.get(job)) and job not in self._scheduler.held:
                count = seat.computed - seat.computed % PAGE_TOKENS
                prompt = len(job.request.prompt) // PAGE_TOKENS * PAGE_TOKENS
                if count >= queued + _STRIDE_TOKENS or queued < prompt <= count:
                    self._watched[job] = count
                    self._queue(job, count)

    def _queue(self, job: Job, count: int) -> None:
        if count >= SHORTEST_TOKENS:
            self._queued[job] = count
        if len(self._queued) > _MOST_QUEUED:
            del self._queued[next(iter(self._queued))]

    def _go_on_restoring(self) -> list[Transfer]:
        scheduler, before, self._restoring = self._scheduler, self._restoring, {}
        for job in [job for job in scheduler.running if job in scheduler.held]:
            seat, transfer = before.get(job, (None, None))
            if transfer and seat is scheduler.running[job]:
                transfer.go_on()
            else:
                transfer = Transfer(self._transfers.restore(scheduler, job))
            if transfer.awaited:
                self._restoring[job] = scheduler.running[job], transfer
            else:
                scheduler.held.remove(job)
        return [transfer for _, transfer in self._restoring.values()]

    def _go_on_saving(self) -> list[Transfer]:
        if self._saving:
            self._saving.go_on()
            if not self._saving.awaited:
                self._saving = None
        if self._queued and not self._saving:
            job = next(iter(self._queued))
            tokens, chat = job.tokens[: self._queued.pop(job)], job.request.chat_id
            self._saving = Transfer(self._transfers.save(self._scheduler.pages, tokens, chat))
        return [self._saving] if self._saving else []
