"""Slots in VRAM that hold copies of experts, and the table through which kernels find them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from localmla.engine.cache.pages import PagedCache
from localmla.engine.kernels.weights import Mlps
from localmla.engine.offload.bus import Bus, Upload
from localmla.engine.offload.policy import EMPTY, Policy, Swap
from localmla.sizes import round_up


class Slot(NamedTuple):
    memory: Tensor
    pages: float = np.inf  # it is free while no more KV pages than this are in use


def slot_bytes(homes: Sequence[Mlps]) -> int:
    return max(home.memory.shape[1] for home in homes)


def slots_in(cache: PagedCache, expert_bytes: int) -> list[Slot]:
    """Pages are used from the first one on, so a cache lends from its end."""
    memory = cache.rows.view(torch.uint8).flatten()
    page_bytes, last = len(memory) // len(cache.rows), (len(memory) - expert_bytes) // 128 * 128
    starts = range(last, page_bytes - 1, -round_up(expert_bytes, 128))
    return [Slot(memory[start : start + expert_bytes], start // page_bytes) for start in starts]


class ExpertPool:
    """A layer's row of `table` has each expert's address in VRAM, then each one's in pinned RAM.

    The table changes in order with the steps, so each step sees one placement. A swap first takes
    the old expert off the table, uploads once earlier steps are done, and lists the new one after.
    """

    def __init__(
        self, homes: Sequence[Mlps], addresses: np.ndarray, slots: Sequence[Slot], bus: Bus
    ) -> None:
        self.homes, self._slots, self._bus = homes, slots, bus
        self.slot_bytes = slot_bytes(homes)
        self._experts: int = addresses.shape[1] // 2
        self.policy = Policy(len(homes), self._experts)
        self.addresses = addresses  # the host's copy of the table
        self.table = torch.tensor(addresses, device=bus.device)
        self.uploads = 0
        self._outside = addresses[:, : self._experts].flatten() == 0  # neither here nor on its way
        self._limits = np.array([slot.pages for slot in slots])
        self._holders = dict.fromkeys(range(len(slots)), EMPTY)  # of the slots that may change
        self._arriving: tuple[Upload, list[Swap]] | None = None
        self._pages = 0

    @property
    def in_vram(self) -> np.ndarray:
        """`[layers, experts]`."""
        return np.asarray(self.addresses[:, : self._experts] != 0)

    def review(self, adapts: bool = True) -> None:
        """Lists what has arrived, and starts the next swaps. It never waits."""
        if self._arriving and not self._arriving[0].done:
            return
        changed = self._list_arrivals()
        holders = {s: e for s, e in self._holders.items() if adapts or e == EMPTY}
        swaps = self.policy.review(holders, self._outside)
        for slot, expert in swaps:
            self._vacate(slot)
            self._outside[expert] = False
        if changed or swaps:
            self._bus.write(self.table, self.addresses)
        if swaps:
            pairs = list(map(self._copy_for, swaps))
            self._arriving = self._bus.upload(pairs, self._bus.mark()), swaps
            self.uploads += len(swaps)

    def settle(self) -> None:
        """Makes the next step wait for the swaps under way, and find them listed."""
        if self._arriving:
            self._arriving[0].hold_kernels()
            self._list_arrivals()
            self._bus.write(self.table, self.addresses)

    def yield_pages(self, pages: int) -> None:
        """The next step uses so many KV pages. Slots beyond them are the pool's again."""
        before, self._pages = self._pages, pages
        if pages == before:
            return
        lost = np.flatnonzero((self._limits >= before) & (self._limits < pages))
        if len(lost):
            self.settle()
            for slot in lost.tolist():
                self._vacate(slot)
            self._bus.write(self.table, self.addresses)
        for slot in np.flatnonzero((self._limits >= pages) & (self._limits < before)).tolist():
            self._holders[slot] = EMPTY

    def _vacate(self, slot: int) -> None:
        if (expert := self._holders.pop(slot)) != EMPTY:
            self.addresses[divmod(expert, self._experts)] = 0
            self._outside[expert] = True

    def _list_arrivals(self) -> bool:
        swaps, self._arriving = self._arriving[1] if self._arriving else [], None
        for slot, expert in swaps:
            self.addresses[divmod(expert, self._experts)] = self._slots[slot].memory.data_ptr()
            self._holders[slot] = expert
        return bool(swaps)

    def _copy_for(self, swap: Swap) -> tuple[Tensor, Tensor]:
        layer, number = divmod(swap.expert, self._experts)
        source = self.homes[layer].bytes_of(number)
        return self._slots[swap.slot].memory[: len(source)], source
