"""Experts that fit nowhere are read from the model's files each time that they are picked."""

import dataclasses
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from localmla.engine.loading import Loader
from localmla.engine.memory import Arena
from localmla.engine.plan import DISK_SLOTS
from localmla.engine.weights import Mlps


class DiskExperts:
    """Reads run ahead of the products, into two sets of slots by turns."""

    def __init__(self, loader: Loader, first: int, expert_bytes: int) -> None:
        self._loader, self._first = loader, first
        arena = Arena(2 * DISK_SLOTS * expert_bytes, torch.device("cpu"))
        layer = loader.architecture.sparse.index(True)
        experts = loader.inventory.experts(layer)
        self._sets = [
            loader.blank_mlps(experts, range(min(DISK_SLOTS, len(experts))), arena) for _ in "ab"
        ]
        self._readers = ThreadPoolExecutor(DISK_SLOTS)

    def start(self, layer: int, picks: Tensor) -> None:
        wanted = sorted({expert for expert in picks.flatten().tolist() if expert >= self._first})
        self._entries = self._loader.inventory.experts(layer)
        self._waves = [wanted[i : i + DISK_SLOTS] for i in range(0, len(wanted), DISK_SLOTS)]
        self._reads = self._read(0)

    def waves(self) -> Iterator[Mlps]:
        """Each is valid until the next is asked for."""
        for number, wave in enumerate(self._waves):
            for read in self._reads:
                read.result()
            self._reads = self._read(number + 1)
            mlps = self._sets[number % 2]
            slots = tuple(wave.index(e) if e in wave else None for e in range(len(mlps.slots)))
            yield dataclasses.replace(mlps, slots=slots, addresses=Mlps.table(mlps.memory, slots))

    def _read(self, number: int) -> list[Future[None]]:
        wave, mlps = (
            self._waves[number] if number < len(self._waves) else [],
            self._sets[number % 2],
        )
        return [
            self._readers.submit(self._loader.fill_mlp, mlps, slot, self._entries[expert])
            for slot, expert in enumerate(wave)
        ]
