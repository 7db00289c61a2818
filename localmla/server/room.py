"""Which loaded models must go to make room for another: a pure function of their sizes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

from localmla.engine.options import Options
from localmla.engine.planning.budget import Budget

_SMALL_SHARE = 1 / 4  # a model is small beside one whose files are four times as large


@dataclass(frozen=True, eq=False)
class Tenant:
    """A loaded model. Its plan counts on RAM for a cache that it has not yet filled."""

    name: str
    file_bytes: int
    planned_ram_bytes: int
    held_ram_bytes: int
    vram_bytes: int


class Newcomer(Protocol):
    """Its methods give the options to load it with, or None if it does not fit."""

    def at_its_best(self, budget: Budget) -> Options | None:
        """Nearly as it would run alone."""

    def squeezed(self, budget: Budget, is_borrowed: bool) -> Options | None:
        """Perhaps on the CPU, or with a short context."""


class Choice(NamedTuple):
    evicted: Sequence[Tenant]
    options: Options | None  # None if no other model stays
    is_squeezed: bool = False


class NoRoomError(Exception):
    def __init__(self, larger: Tenant) -> None:
        self.larger = larger


def choose(
    newcomer: Newcomer,
    file_bytes: int,
    tenants: Sequence[Tenant],
    total: Budget,
    *,
    may_borrow: bool,
    is_for_chat: bool,
) -> Choice:
    """`tenants` come in the order in which they should go, and share `total` with the newcomer.

    A small model takes what a large one leaves. If it `may_borrow`, that includes RAM which the
    large one has not touched yet. If even that is too little, only a chat evicts the large one.
    """

    def left(kept: Sequence[Tenant], borrows: bool = False) -> Budget:
        planned = sum(max(each.planned_ram_bytes, each.held_ram_bytes) for each in kept)
        ram = sum(each.held_ram_bytes for each in kept) if borrows else planned
        vram = total.vram_bytes and total.vram_bytes - sum(each.vram_bytes for each in kept)
        return replace(total, vram_bytes=vram, ram_bytes=total.ram_bytes - ram)

    def at_its_best(kept: Sequence[Tenant]) -> Options | None:
        return newcomer.at_its_best(left(kept))

    def squeezed(kept: Sequence[Tenant]) -> Options | None:
        options = newcomer.squeezed(left(kept), False)
        return options or (newcomer.squeezed(left(kept, True), True) if may_borrow else None)

    large = [each for each in tenants if file_bytes <= _SMALL_SHARE * each.file_bytes]
    peers = [each for each in tenants if each not in large]
    if large:
        for fit in (at_its_best, squeezed):
            if fit(large):
                choice = _fewest_evicted(peers, large, fit)
                return choice._replace(is_squeezed=fit is squeezed)
        if not is_for_chat:
            raise NoRoomError(large[-1])
    return _fewest_evicted(tenants, [], at_its_best)


def _fewest_evicted(
    candidates: Sequence[Tenant],
    kept: Sequence[Tenant],
    fit: Callable[[Sequence[Tenant]], Options | None],
) -> Choice:
    """The last candidate has the first claim to stay."""
    evicted, options = [], fit(kept) if kept else None
    for tenant in reversed(candidates):
        if beside := fit([*kept, tenant]):
            kept, options = [*kept, tenant], beside
        else:
            evicted.append(tenant)
    return Choice(evicted, options)
