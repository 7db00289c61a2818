"""Runs Mamba-2."""

from collections.abc import Sequence

from torch import Tensor

from localmla.checkpoint.mixers.mamba import Mamba
from localmla.engine.cache.state import StateCache
from localmla.engine.kernels.batch import Batch
from localmla.engine.kernels.interface import Kernels
from localmla.engine.kernels.reference import normalize
from localmla.engine.kernels.weights import MambaHeads
from localmla.engine.model.mixers.mixer import Cache, MixerWeights


class MambaMixer:
    output_bias: Tensor | None = None

    def __init__(self, spec: Mamba, weights: MixerWeights) -> None:
        self.norm, self.inputs = weights.input_norm(), weights.matrix("in_proj")
        self.heads = MambaHeads(
            spec,
            taps=weights.vector("conv1d.weight")[:, 0].T.contiguous(),
            tap_bias=weights.vector("conv1d.bias"),
            decay=-weights.vector("A_log").exp(),
            step_bias=weights.vector("dt_bias"),
            skip=weights.vector("D"),
            norm=weights.norm("norm.weight"),
        )
        self.output = weights.matrix("out_proj")

    def __call__(
        self, kernels: Kernels, x: Tensor, caches: Sequence[Cache], batch: Batch
    ) -> Tensor:
        [cache] = caches
        assert isinstance(cache, StateCache)
        return kernels.mamba(kernels.project(x, self.inputs, self.norm), self.heads, cache, batch)

    def matrix_inputs(self, kernels: Kernels, x: Tensor) -> dict[str, Tensor]:
        return {"in_proj": normalize(x, self.norm)}
