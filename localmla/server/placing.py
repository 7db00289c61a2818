"""Looks at the machine's memory, has `room.py` choose, and starts the worker accordingly."""

import asyncio
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

from localmla.checkpoint.sources import read_architecture
from localmla.engine.options import Options
from localmla.engine.planning.budget import Budget
from localmla.engine.planning.footprint import Footprint
from localmla.platform.memory import available_ram
from localmla.reporting import Reporter
from localmla.server.errors import ApiError
from localmla.server.names import Model
from localmla.server.newcomers import NewChatModel, NewRetriever, serving_options
from localmla.server.pool import Placement
from localmla.server.room import Choice, Newcomer, NoRoomError, Tenant, choose
from localmla.store.runnable import Runnable
from localmla.store.shape import shape_on_disk
from localmla.worker import Worker
from localmla.worker.stamp import bytes_of, stamp_of


class Placer:
    def __init__(
        self,
        options_for: Callable[[Runnable | None], Options],
        served: Model | None,
        reporter: Reporter,
    ) -> None:
        """With None, `options_for` gives those whose `vram` and `ram` all models share."""
        self._options_for, self._served, self._reporter = options_for, served, reporter
        self._ceiling = Budget(None, 0)

    async def __call__(
        self, model: Model, tenants: Sequence[Tenant], is_for_chat: bool
    ) -> Placement:
        choice = await asyncio.to_thread(self._choose, model, tenants, is_for_chat)
        if choice.is_squeezed and not model.kind:
            self._reporter.notice(
                f"{model.name} gets the memory that a larger model leaves. To give it more, "
                "unload both with `localmla stop`."
            )
        return Placement(choice.evicted, functools.partial(self._start, model, choice.options))

    async def _start(self, model: Model, options: Options | None) -> Worker:
        options = options or await asyncio.to_thread(self._alone, model)
        return await Worker.start(model.source, options, self._reporter, model.kind is not None)

    def _alone(self, model: Model) -> Options:
        self._ceiling, options = self._spare(), self._options(model)
        return serving_options(options, bool(Budget.of(Options(options.device)).vram_bytes))

    def _options(self, model: Model) -> Options:
        """A `context` that was chosen for the served model may be more than another can read."""
        options = self._options_for(model.source)
        if not options.context or model.kind or model == self._served:
            return options
        longest = read_architecture(model.source.base or model.source.path).max_context
        return replace(options, context=min(options.context, longest))

    def _choose(self, model: Model, tenants: Sequence[Tenant], is_for_chat: bool) -> Choice:
        if not tenants:
            return Choice((), None)
        total, file_bytes = self._total(tenants), bytes_of(stamp_of(model.source))
        newcomer = self._newcomer(model, file_bytes, total)
        may_borrow = self._options_for(None).ram is None  # a cap must hold when caches are full
        try:
            return choose(
                newcomer, file_bytes, tenants, total, may_borrow=may_borrow, is_for_chat=is_for_chat
            )
        except NoRoomError as error:
            larger = error.larger.name
            raise ApiError(
                503,
                f"{model.name} does not fit beside {larger}, which only a chat may evict. Run "
                f"`localmla stop {larger}`, or give that model a lower `ram` or `context`.",
            ) from None

    def _newcomer(self, model: Model, file_bytes: int, total: Budget) -> Newcomer:
        options = self._options(model)
        if model.kind:
            return NewRetriever(file_bytes, options)
        own = Budget.of(options)
        vram = own.vram_bytes if options.vram or own.vram_bytes is None else total.vram_bytes
        alone = Budget(vram, own.ram_bytes if options.ram else total.ram_bytes, own.pin_bytes)
        return NewChatModel(Footprint.of(*shape_on_disk(model.source)), options, alone)

    def _spare(self) -> Budget:
        budget = Budget.of(self._options_for(None))
        return replace(budget, ram_bytes=min(budget.ram_bytes, available_ram()))

    def _total(self, tenants: Sequence[Tenant]) -> Budget:
        """What is spare and what the models hold.

        A cap, or a container's limit, does not shrink as they load. So the sum is held to what
        was spare before the first.
        """
        spare, ceiling = self._spare(), self._ceiling
        ram = min(spare.ram_bytes + sum(each.held_ram_bytes for each in tenants), ceiling.ram_bytes)
        if spare.vram_bytes is None or ceiling.vram_bytes is None:
            return Budget(None, ram)
        vram = min(spare.vram_bytes + sum(each.vram_bytes for each in tenants), ceiling.vram_bytes)
        return Budget(vram, ram, spare.pin_bytes)
