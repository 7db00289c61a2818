"""A fixed ring of slots in VRAM. While kernels work on one half, the other is filled."""

import itertools
from collections import deque
from typing import Any

import numpy as np
import torch
from torch import Tensor

from localmla.engine.experts.bus import Bus, Upload
from localmla.engine.kernels.cpu.backend import CpuKernels
from localmla.engine.weights import Mlps


class Ring:
    """Waves of experts are taken and released in the order in which they were sent."""

    def __init__(self, slots: int, like: Mlps, bus: Bus, stager: CpuKernels | None) -> None:
        self.wave_size = slots // 2
        self._bus, self._stager = bus, stager
        shape = 2, self.wave_size, like.memory.shape[1]
        self._halves = torch.empty(shape, dtype=torch.uint8, device=bus.device)
        self._tables = [like.addresses.to(bus.device, copy=True) for _ in range(2)]
        if stager:  # experts that are not pinned pass through memory that is
            self._staging = torch.empty(shape, dtype=torch.uint8)
            bus.pin(self._staging.flatten())
        self._freed: list[Any] = [None, None]  # when the kernels are done with each half
        self._latest: list[Upload | None] = [None, None]
        self._untimed: deque[tuple[Upload, int]] = deque()
        self._sent = self._taken = 0

    def drop_waves(self) -> None:
        """Those of a step that was interrupted."""
        if self._taken != self._sent:
            self._taken, self._freed = self._sent, [self._bus.mark()] * 2

    def send(self, home: Mlps, wave: np.ndarray, pinned: bool) -> None:
        half, self._sent = self._sent % 2, self._sent + 1
        slots = self._halves[half]
        table = np.zeros(len(home.slots), np.int64)
        table[wave] = slots.data_ptr() + np.arange(len(wave)) * slots.shape[1]
        pairs = [(self._tables[half], self._bus.staged(table, torch.int64))]
        if pinned or not self._stager:
            starts = np.flatnonzero(np.diff(wave, prepend=-2) != 1).tolist()  # of neighbours
            for start, end in itertools.pairwise([*starts, len(wave)]):
                first = home.slots[wave[start]] or 0
                pairs.append((slots[start:end], home.memory[first : first + end - start]))
        else:
            if earlier := self._latest[half]:
                earlier.seconds()  # waits, since it may still read this half of the staging
            self._stager.gather(self._staging[half], [home.bytes_of(expert) for expert in wave])
            pairs.append((slots[: len(wave)], self._staging[half, : len(wave)]))
        self._latest[half] = upload = self._bus.upload(pairs, self._freed[half])
        self._untimed.append((upload, len(wave)))

    def take(self) -> Tensor:
        """The next wave's table of addresses. Kernels queued from now on wait for the wave."""
        upload = self._latest[self._taken % 2]
        assert upload
        upload.hold_kernels()
        return self._tables[self._taken % 2]

    def release(self) -> None:
        self._freed[self._taken % 2] = self._bus.mark()
        self._taken += 1

    def arrivals(self) -> tuple[float, int]:
        """The seconds and the experts of the uploads that have ended since the last call."""
        seconds, experts = 0.0, 0
        while self._untimed and self._untimed[0][0].done:
            upload, count = self._untimed.popleft()
            seconds, experts = seconds + upload.seconds(), experts + count
        return seconds, experts
