"""Holds the loaded models, and lets requests at them."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from localmla.errors import LocalmlaError
from localmla.reporting import Reporter
from localmla.server.errors import ApiError
from localmla.server.names import Model
from localmla.server.room import Tenant
from localmla.worker import Worker, WorkerLostError
from localmla.worker.stamp import Stamp, bytes_of, stamp_of

MAX_OPEN_SEQUENCES = 256  # running and waiting, of all models
# A request to an embedder has no sequence. Open WebUI sends one for each chunk of a file at once.
MAX_OPEN_REQUESTS = 4096


class Placement(NamedTuple):
    evicted: Sequence[Tenant]
    start: Callable[[], Awaitable[Worker]]  # to be called once those are gone


# From a model, the loaded ones in the order in which they should go, and whether a chat waits.
Place = Callable[[Model, Sequence[Tenant], bool], Awaitable[Placement]]


@dataclass(eq=False)
class Loaded:
    model: Model
    worker: Worker
    stamp: Stamp  # of the files that the worker has loaded
    keep_s: float  # how long it stays without work
    used_s: float = field(default_factory=time.monotonic)
    users: int = 0
    is_leaving: bool = False  # then it takes no more requests
    closing: asyncio.Task[None] | None = None

    @property
    def seconds_left(self) -> float:
        return self.keep_s - (0 if self.users else time.monotonic() - self.used_s)

    def as_tenant(self) -> Tenant:
        ready, held_bytes = self.worker.ready, self.worker.resident_bytes
        sizes = bytes_of(self.stamp), ready.ram_bytes, held_bytes, ready.vram_bytes
        return Tenant(self.model.name, *sizes)


@dataclass(eq=False)
class _Ticket:
    model: Model
    sequences: int
    is_chat: bool
    admission: asyncio.Future[Worker] = field(default_factory=asyncio.Future)
    loaded: Loaded | None = None


class Pool:
    """Loading is the pool's own task, so it goes on when the client that caused it gives up.

    Models load one at a time, in the order in which they were asked for. Those that are loaded
    answer meanwhile.
    """

    def __init__(self, place: Place, idle_unload_s: float | None, reporter: Reporter) -> None:
        self._place, self._reporter = place, reporter
        self._usual_keep_s = math.inf if idle_unload_s is None else idle_unload_s
        self.is_loading = False
        self._loaded: list[Loaded] = []
        self._tickets: list[_Ticket] = []
        self._changed = asyncio.Event()
        self._closed = False
        self._keeper = asyncio.create_task(self._keep())

    @property
    def waiting_sequences(self) -> int:
        return sum(ticket.sequences for ticket in self._waiting())

    @property
    def loaded(self) -> list[Loaded]:
        """The one that was used last comes first."""
        alive = (each for each in self._loaded if each.worker.alive and not each.closing)
        return sorted(alive, key=lambda each: (each.users > 0, each.used_s), reverse=True)

    def worker_for(self, model: Model) -> Worker | None:
        """None if the model is not loaded, or if its files have changed since it was."""
        return found.worker if (found := self._current(model)) else None

    @contextlib.asynccontextmanager
    async def use(
        self, model: Model, sequences: int = 1, is_chat: bool = True, keep_s: float | None = None
    ) -> AsyncIterator[Worker]:
        """`keep_s` is how long the model stays without work, from this request on."""
        if self._closed:
            raise _stopping()
        all_sequences = sum(ticket.sequences for ticket in self._tickets) + sequences
        if all_sequences > MAX_OPEN_SEQUENCES or len(self._tickets) >= MAX_OPEN_REQUESTS:
            message = (
                f"The queue is full: it holds {MAX_OPEN_SEQUENCES} replies, and "
                f"{MAX_OPEN_REQUESTS} requests in all. Try again soon."
            )
            raise ApiError(429, message, "rate_limit_exceeded", reason="the queue is full")
        self._tickets.append(ticket := _Ticket(model, sequences, is_chat))
        self._admit_to_loaded([ticket])
        self._changed.set()
        try:
            worker = await ticket.admission
            if ticket.loaded and keep_s is not None:
                ticket.loaded.keep_s = keep_s
            yield worker
        except WorkerLostError as error:
            if self._closed:
                raise _stopping() from None
            raise ApiError(500, f"{error} The next request loads it again.") from None
        finally:
            self._tickets.remove(ticket)
            if ticket.loaded:
                ticket.loaded.users -= 1
                ticket.loaded.used_s = time.monotonic()
            self._changed.set()

    async def unload(self, model: Model) -> None:
        """Returns once its memory is free. A model that is at work goes when that has ended."""
        for each in self.loaded:
            if each.model == model:
                each.keep_s = 0
                if not each.users:
                    await self._unload(each, "on request")

    async def close(self) -> None:
        """Whatever still runs or waits ends with an error."""
        self._closed = True
        self._keeper.cancel()
        for ticket in self._waiting():
            ticket.admission.set_exception(_stopping())
        await asyncio.wait([self._keeper])
        await asyncio.gather(*map(self._unload, self._loaded))

    def _current(self, model: Model) -> Loaded | None:
        same = (each for each in self.loaded if each.model == model)
        return next((each for each in same if each.stamp == stamp_of(model.source)), None)

    def _waiting(self, model: Model | None = None) -> list[_Ticket]:
        return [t for t in self._tickets if not t.admission.done() and model in (None, t.model)]

    def _admit_to_loaded(self, tickets: Sequence[_Ticket]) -> None:
        for ticket in tickets:
            if (loaded := self._current(ticket.model)) and not loaded.is_leaving:
                _admit(ticket, loaded)

    async def _keep(self) -> None:
        while True:
            self._changed.clear()
            self._admit_to_loaded(self._waiting())
            idle = [each for each in self._loaded if not each.users]
            if dead := [each for each in self._loaded if each.closing or not each.worker.alive]:
                await self._unload(dead[0])
            elif expired := [each for each in idle if each.seconds_left <= 0]:
                await self._unload(expired[0], "as it was idle")
            elif waiting := self._waiting():
                await self._load(waiting[0].model)
            else:
                left_s = min((each.seconds_left for each in idle), default=math.inf)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(left_s if math.isfinite(left_s) else None):
                        await self._changed.wait()

    async def _load(self, model: Model) -> None:
        """All who wait for this model get in, so that two busy models do not swap for each."""
        try:
            if not (placement := await self._make_room(model)):
                return
            self.is_loading, stamp, earlier = True, stamp_of(model.source), self._waiting(model)
            loaded = Loaded(model, await placement.start(), stamp, self._usual_keep_s)
        except Exception as error:
            for ticket in self._waiting(model):
                ticket.admission.set_exception(_not_loaded(model, error))
            return
        finally:
            self.is_loading = False
        self._loaded.append(loaded)
        context, kernels = loaded.worker.ready.context, loaded.worker.ready.kernels
        self._reporter.notice(f"Loaded {model.name}. The context holds {context} tokens. {kernels}")
        # If the files changed during the load, only the requests that were there before get in.
        for ticket in self._waiting(model):
            if ticket in earlier:
                _admit(ticket, loaded)

    async def _make_room(self, model: Model) -> Placement | None:
        """None if nobody waits for the model any more."""
        outdated = [each for each in self.loaded if each.model == model]
        if not await self._evict(outdated, model, "as its files have changed"):
            return None
        tenants = {each.as_tenant(): each for each in reversed(self.loaded)}
        is_for_chat = any(ticket.is_chat for ticket in self._waiting(model))
        placement = await self._place(model, list(tenants), is_for_chat)
        evicted = [tenants[each] for each in placement.evicted]
        is_wanted = await self._evict(evicted, model, f"to make room for {model.name}")
        return placement if is_wanted else None

    async def _evict(self, leaving: Sequence[Loaded], successor: Model, why: str) -> bool:
        """Waits for their running work, but only while somebody waits for the successor."""
        for each in leaving:
            each.is_leaving = True
        while self._waiting(successor) and any(each.users for each in leaving):
            self._changed.clear()
            await self._changed.wait()
        is_wanted = bool(self._waiting(successor))
        for each in leaving:
            if is_wanted:
                await self._unload(each, why)
            each.is_leaving = False
        return is_wanted

    async def _unload(self, loaded: Loaded, why: str = "") -> None:
        """Any number of tasks may wait for it, and be cancelled."""

        async def close() -> None:
            await loaded.worker.close()
            self._loaded.remove(loaded)
            if why:
                self._reporter.notice(f"Unloaded {loaded.model.name}, {why}.")

        loaded.closing = loaded.closing or asyncio.create_task(close())
        await asyncio.shield(loaded.closing)


def _admit(ticket: _Ticket, loaded: Loaded) -> None:
    ticket.loaded = loaded
    loaded.users += 1
    ticket.admission.set_result(loaded.worker)


def _not_loaded(model: Model, error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return ApiError(error.status_code, error.detail)
    cause = error if isinstance(error, LocalmlaError) else ApiError.of(error).detail
    return ApiError(500, f"{model.name} cannot be loaded. {cause}")


def _stopping() -> ApiError:
    return ApiError(503, "The server is shutting down. Ask again once it is back.")
