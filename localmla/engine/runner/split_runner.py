"""Runs a model of which only the first layers fit on the GPU."""

import dataclasses
from collections.abc import Sequence

from torch import Tensor

from localmla.engine.kernels.batch import Batch
from localmla.engine.kernels.interface import Kernels
from localmla.engine.model.decoder import Decoder, Spill
from localmla.engine.planning.plan import Plan
from localmla.engine.runner.runner import Runner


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
        there = dataclasses.replace(batch.to(self._gpu_device), rotations=self._gpu_rotations)
        x, first = x.to(self._gpu_device), layers[: self.plan.gpu_layers]
        self.decoder.run_layers(self._gpu, x, there, self.caches, first, self._note_routing, spill)
        return super()._run_layers(x.cpu(), batch, spill, layers[len(first) :])
