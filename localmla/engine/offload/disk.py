"""Experts that fit nowhere are read from the model's files each time that they are picked."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait

import torch
from torch import Tensor

from localmla.checkpoint.layouts import MlpLayouts, mlp_layouts
from localmla.engine.kernels.weights import Mlps
from localmla.engine.model.loading import Loader
from localmla.engine.model.matrices import fill_mlp
from localmla.engine.planning.plan import DISK_SLOTS
from localmla.platform.allocation import allocate


class DiskExperts:
    """Reads run ahead of the products, into two sets of slots by turns."""

    def __init__(self, loader: Loader, first: int, expert_bytes: int) -> None:
        self._loader, self._first = loader, first
        self._memory = allocate(2 * DISK_SLOTS * expert_bytes, torch.device("cpu"))
        self._readers = ThreadPoolExecutor(DISK_SLOTS)
        self._layouts: dict[int, MlpLayouts] = {}  # by layer
        self._reads: list[Future[None]] = []

    def start(self, layer: int, picks: Tensor) -> None:
        wait(self._reads)  # those of an interrupted step would write to the same slots
        wanted = sorted({expert for expert in picks.flatten().tolist() if expert >= self._first})
        self._entries = self._loader.inventory.experts(layer)
        if layer not in self._layouts:
            self._layouts[layer] = mlp_layouts(self._entries, self._loader.source.format)
        self._waves = [
            self._slots_for(layer, wanted[first : first + DISK_SLOTS], half=first // DISK_SLOTS % 2)
            for first in range(0, len(wanted), DISK_SLOTS)
        ]
        self._reads = self._read(0)

    def waves(self) -> Iterator[Mlps]:
        """Each is valid until the next is asked for."""
        for number, mlps in enumerate(self._waves):
            for read in self._reads:
                read.result()
            self._reads = self._read(number + 1)
            yield mlps

    def _slots_for(self, layer: int, experts: list[int], half: int) -> Mlps:
        layouts = self._layouts[layer]
        memory = self._memory.view(2, DISK_SLOTS, -1)[half, :, : layouts.slot_bytes]
        slots = tuple(experts.index(e) if e in experts else None for e in range(len(self._entries)))
        return Mlps.over(memory, layouts, slots, memory.device)

    def _read(self, number: int) -> list[Future[None]]:
        return [
            self._readers.submit(fill_mlp, self._loader.source, mlps, expert, self._entries[expert])
            for mlps in self._waves[number : number + 1]
            for expert, slot in enumerate(mlps.slots)
            if slot is not None
        ]
