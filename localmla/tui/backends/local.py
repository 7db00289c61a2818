"""A model on this computer, in a worker's process."""

import asyncio
import contextlib
import dataclasses
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping, Sequence
from pathlib import Path

from localmla.chat.request import GenerationRequest
from localmla.chat.updates import Update
from localmla.engine.options import Options
from localmla.engine.planning.budget import Budget
from localmla.engine.request import Sampling
from localmla.errors import LocalmlaError, ResourceError
from localmla.files import folder_bytes
from localmla.reporting import Reporter
from localmla.retrieval.layout import retrieval_kind
from localmla.store.apps.held import Held
from localmla.store.apps.survey import survey
from localmla.store.catalogue import catalogue, listing_of
from localmla.store.fit import FROM_DISK, IN_VRAM, where_it_runs
from localmla.store.home import Slot
from localmla.store.install import installed
from localmla.store.names import held_models, name_of, resolve
from localmla.store.owned import SOURCE
from localmla.store.runnable import Runnable, without_links
from localmla.store.tables import table_bytes_at
from localmla.tui.backends.backend import ALTERNATIVES, Agrees, Backend, Offer, Profile, Readings
from localmla.tui.backends.pulling import pull
from localmla.tui.chats.chat import Chat
from localmla.tui.chats.knobs import KNOBS, Values, effort_of
from localmla.worker import Worker
from localmla.worker.stamp import Stamp, stamp_of

_FIRST_DOWNLOAD_BYTES = 35 * 10**9  # the most to suggest to someone who has yet to try it
_CLOSING_S = 3


class LocalBackend(Backend):
    def __init__(
        self,
        options: Options,
        options_for: Callable[[str], Options] | None = None,
        bases: Mapping[str, Path] | None = None,
    ) -> None:
        """`bases` has what `--base` lends, by the name of the model."""
        self._options, self._bases = options, dict(bases or {})
        self._options_for = options_for or (lambda _: options)
        self._worker: Worker | None = None
        self._model = Runnable(Path())
        self._stamp: Stamp = frozenset()  # of the files that the worker has loaded from there
        self._budget: Budget | None = None
        self._defaults = Sampling()
        self._request = GenerationRequest()

    @property
    def is_loaded(self) -> bool:
        is_running = self._worker is not None and self._worker.alive
        return is_running and stamp_of(self._model) == self._stamp

    async def offers(self) -> list[Offer]:
        return await asyncio.to_thread(self._offers)

    async def has(self, name: str) -> bool:
        """A folder or a file counts too, though it is never on offer."""
        try:
            await asyncio.to_thread(installed, name)
        except (LocalmlaError, OSError):
            return False
        return True

    async def fetch(self, name: str, reporter: Reporter, agrees: Agrees) -> None:
        with _explained():
            source = resolve(name)
            if isinstance(source, Slot) and source.scheme != SOURCE and not source.find():
                await pull(name, reporter, agrees)

    async def load(self, name: str, reporter: Reporter) -> Profile:
        await self.close()
        with _explained():
            await asyncio.to_thread(self._empty_machine)
            base = self._bases.get(name)
            model, lasting_name = installed(name).on_base(base), _lasting_name(name)
            self._model, self._stamp = model, stamp_of(model)
            self._worker = worker = await Worker.start(model, self._options_for(name), reporter)
        if base:
            self._bases[lasting_name] = base
        try:
            self._defaults, can_think, has_efforts = await worker.defaults()
        except BaseException:  # such as a base model, which cannot chat
            await self.close()
            raise
        offered = {"thinking": can_think, "effort": has_efforts}
        knobs = [knob for knob in KNOBS if offered.get(knob, True)]
        defaults = dataclasses.asdict(self._defaults)
        return Profile(lasting_name, knobs, defaults, worker.ready.context, worker.ready.kernels)

    async def reply(
        self, chat: Chat, chosen: Values, wants_scores: bool
    ) -> AsyncGenerator[Update, None]:
        assert self._worker
        self._request = request = GenerationRequest(
            messages=chat.prompt(),
            continues=chat.continues,
            chat_id=chat.id,
            sampling=dataclasses.asdict(self._sampling(chosen)),
            max_tokens=_length(chosen),
            thinking=bool(chosen["thinking"]) if "thinking" in chosen else None,
            effort=effort_of(chosen),
            logprobs=ALTERNATIVES,
        )
        async with contextlib.aclosing(self._worker.generate(request)) as updates:
            async for update in updates:
                yield update

    def retune(self, chosen: Values) -> None:
        if self._worker:
            self._worker.retune(self._request, self._sampling(chosen), _length(chosen))

    async def readings(self) -> Readings:
        assert self._worker
        figures = await self._worker.figures()
        return Readings(None, figures.ram_bytes, figures.vram_bytes, figures.experts)

    async def close(self) -> None:
        if worker := self._worker:
            self._worker = None
            await worker.close(_CLOSING_S)

    def _sampling(self, chosen: Values) -> Sampling:
        defaults = dataclasses.asdict(self._defaults)
        return Sampling(**{name: chosen.get(name, value) for name, value in defaults.items()})  # type: ignore[arg-type]

    def _empty_machine(self) -> Budget:
        """Measured before any load, because the next model takes the place of the last."""
        self._budget = self._budget or Budget.of(self._options)
        return self._budget

    def _offers(self) -> list[Offer]:
        own = []
        for slot in (each for model in Slot.all() for each in model.schemes()):
            if retrieval_kind(slot.folder):
                continue
            listing = listing_of(slot.repository)
            about = listing.description if listing else ""
            size, table = folder_bytes(slot.folder), table_bytes_at(slot.folder)
            own.append(Offer(slot.name, about, size, table_bytes=table))
        available = [
            Offer(
                one.name,
                one.description,
                round(one.installed_gb * 1e9),
                round(one.download_gb * 1e9),
                rank=one.rank,
                table_bytes=round(one.table_gb * 1e9),
            )
            for one in catalogue().values()
            if one.download_gb and one.installed_gb and not Slot(one.repository).schemes()
        ]
        offers = [
            one._replace(runs=where_it_runs(one.size_bytes, self._empty_machine(), one.table_bytes))
            for one in (*own, *_held_offers(), *available)
        ]
        held = [offer for offer in offers if offer.holder and not offer.problem]
        best = None if own else _to_start_with(held or [o for o in offers if not o.holder])
        return [offer._replace(recommended=offer is best) for offer in offers]


def _held_offers() -> Iterator[Offer]:
    for name, held in held_models().items():
        if facts := survey(held):
            about = facts.problem or f"Runs in place, from {held.app.title}"
            offer = Offer(name, about, facts.size_bytes, table_bytes=facts.table_bytes)
            yield offer._replace(holder=held.app.title, problem=facts.problem)


def _lasting_name(name: str) -> str:
    """One that means the same model in another folder, or beside a further scheme."""
    source = resolve(name)
    if isinstance(source, Held):
        return name_of(source) or name
    if isinstance(source, Slot):
        return (source.find() or source).name
    return str(without_links(installed(name).path))


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ResourceError(f"{error}. Check the path, its permissions and the disk.") from None


def _length(chosen: Values) -> int | None:
    return int(chosen["max_tokens"]) if "max_tokens" in chosen else None


def _to_start_with(offers: Sequence[Offer]) -> Offer:
    """The best-ranked that fits in memory, the largest that a card holds whole, or the smallest."""
    if ranked := [offer for offer in offers if offer.rank and offer.runs != FROM_DISK]:
        return min(ranked, key=lambda offer: offer.rank)
    modest = [offer for offer in offers if offer.download_bytes <= _FIRST_DOWNLOAD_BYTES]
    if quick := [offer for offer in modest if offer.runs == IN_VRAM]:
        return max(quick, key=lambda offer: offer.size_bytes)
    return min(offers, key=lambda offer: offer.size_bytes)
