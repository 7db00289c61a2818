"""Runs a model of which only the first layers fit on the GPU."""

import dataclasses
from collections.abc import Sequence

from torch import Tensor

from localmla.engine.batch import Batch
from localmla.engine.decoder import Decoder, Spill
from localmla.engine.kernels.interface import Kernels
from localmla.engine.plan import Plan
from localmla.engine.runner import Runner


class SplitRunner(Runner):
    """The embedding, the other layers, the head and the sampler are on the CPU."""

    def __init__(
        self, decoder: Decoder, cpu: Kernels, gpu: Kernels, plan: Plan, spill: Spill | None
    ) -> None:
        super().__init__(decoder, cpu, plan, spill)
        self._gpu, self._gpu_device = gpu, self.caches[0].rows.device
        self._gpu_rotations = self.rotations.to(self._gpu_device)

    def _run_layers(
        self, x: Tensor, batch: Batch, spill: Spill | None, layers: Sequence[int]
    ) -> Tensor:
        names = ("positions", "lanes", "page_table")
        moved = {name: getattr(batch, name).to(self._gpu_device) for name in names}
        there = dataclasses.replace(batch, rotations=self._gpu_rotations, **moved)
        x, first = x.to(self._gpu_device), layers[: self.plan.gpu_layers]
        self.decoder.run_layers(self._gpu, x, there, self.caches, first, self._note_routing, spill)
        return super()._run_layers(x.cpu(), batch, spill, layers[len(first) :])
