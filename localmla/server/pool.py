"""Holds one model at a time, and lets requests at it in the order of their arrival."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field

from localmla.errors import LocalmlaError
from localmla.reporting import Reporter
from localmla.server.errors import ApiError
from localmla.server.names import Model
from localmla.store.runnable import Runnable
from localmla.worker import Worker, WorkerLostError
from localmla.worker.stamp import Stamp, stamp_of

MAX_OPEN_SEQUENCES = 256  # running and waiting


@dataclass(eq=False)
class _Ticket:
    model: Model
    sequences: int
    admission: asyncio.Future[Worker] = field(default_factory=asyncio.Future)


class Pool:
    """Loading is the pool's own task, so it goes on when the client that caused it gives up."""

    def __init__(
        self,
        start_worker: Callable[[Runnable], Awaitable[Worker]],
        idle_unload_s: float | None,
        reporter: Reporter,
    ) -> None:
        self._start_worker, self._idle_unload_s = start_worker, idle_unload_s
        self._reporter = reporter
        self.model: Model | None = None  # loaded, or being loaded
        self.worker: Worker | None = None
        self._stamp: Stamp = frozenset()  # of the files that the worker has loaded
        self._tickets: list[_Ticket] = []
        self._changed = asyncio.Event()
        self._closed = False
        self._keeper = asyncio.create_task(self._keep())

    @property
    def waiting_sequences(self) -> int:
        return sum(ticket.sequences for ticket in self._waiting())

    def worker_for(self, model: Model) -> Worker | None:
        """None if the model is not loaded, or if its files have changed since it was."""
        is_loaded = model == self.model and self.worker and self.worker.alive
        return self.worker if is_loaded and stamp_of(model.source) == self._stamp else None

    @contextlib.asynccontextmanager
    async def use(self, model: Model, sequences: int = 1) -> AsyncIterator[Worker]:
        if self._closed:
            raise _stopping()
        if sum(ticket.sequences for ticket in self._tickets) + sequences > MAX_OPEN_SEQUENCES:
            message = f"The queue is full: it holds {MAX_OPEN_SEQUENCES} sequences. Try again soon."
            raise ApiError(429, message, "rate_limit_exceeded")
        self._tickets.append(ticket := _Ticket(model, sequences))
        self._changed.set()
        try:
            yield await ticket.admission
        except WorkerLostError as error:
            if self._closed:
                raise _stopping() from None
            raise ApiError(500, f"{error} The next request loads it again.") from None
        finally:
            self._tickets.remove(ticket)
            self._changed.set()

    async def close(self) -> None:
        """Whatever still runs or waits ends with an error."""
        self._closed = True
        self._keeper.cancel()
        for ticket in self._waiting():
            ticket.admission.set_exception(_stopping())
        await asyncio.wait([self._keeper])
        await self._unload()

    def _waiting(self, model: Model | None = None) -> list[_Ticket]:
        return [t for t in self._tickets if not t.admission.done() and model in (None, t.model)]

    async def _keep(self) -> None:
        while True:
            first = next(iter(waiting := self._waiting()), None)
            if first and (worker := self.worker_for(first.model)):
                first.admission.set_result(worker)
            elif first and len(waiting) == len(self._tickets):
                await self._load(first.model)
            else:
                self._changed.clear()
                idle = self.worker and not self._tickets
                try:
                    async with asyncio.timeout(self._idle_unload_s if idle else None):
                        await self._changed.wait()
                except TimeoutError:
                    await self._unload()
                    self._reporter.notice("The model was idle, and is unloaded.")

    async def _load(self, model: Model) -> None:
        """All who wait for this model get in, so that two busy models do not swap for each."""
        await self._unload()
        self.model, self._stamp = model, stamp_of(model.source)
        earlier = self._waiting(model)
        try:
            self.worker = worker = await self._start_worker(model.source)
        except Exception as error:
            self.model = None
            cause = error if isinstance(error, LocalmlaError) else ApiError.of(error).detail
            for ticket in self._waiting(model):
                failure = ApiError(500, f"{model.name} cannot be loaded. {cause}")
                ticket.admission.set_exception(failure)
            return
        context, kernels = worker.ready.context, worker.ready.kernels
        self._reporter.notice(f"Loaded {model.name}. The context holds {context} tokens. {kernels}")
        # If the files changed during the load, only the requests that were there before get in.
        for ticket in self._waiting(model):
            if ticket in earlier or self.worker_for(model):
                ticket.admission.set_result(worker)

    async def _unload(self) -> None:
        if self.worker:
            await self.worker.close()
        self.model = self.worker = None


def _stopping() -> ApiError:
    return ApiError(503, "The server is shutting down. Ask again once it is back.")
