"""Runs the gated delta rule."""

from collections.abc import Sequence

import torch
from torch import Tensor

from localmla.checkpoint.mixers.delta import GatedDelta
from localmla.engine.cache.state import StateCache
from localmla.engine.kernels.batch import Batch
from localmla.engine.kernels.interface import Kernels
from localmla.engine.kernels.reference import normalize
from localmla.engine.kernels.weights import DeltaHeads
from localmla.engine.model.matrices import with_sorted_rows
from localmla.engine.model.mixers.mixer import Cache, MixerWeights


class DeltaMixer:
    output_bias: Tensor | None = None

    def __init__(self, spec: GatedDelta, weights: MixerWeights) -> None:
        self.norm = weights.input_norm()
        self.inputs = weights.joined(*spec.inputs)
        qkvz, ba = spec.parts[:4], spec.parts[4:]
        if spec.fused_qkvz:
            self.inputs = with_sorted_rows(self.inputs, 0, _part_by_part(qkvz, spec.key_heads))
        if spec.fused_ba:
            self.inputs = with_sorted_rows(
                self.inputs, sum(qkvz), _part_by_part(ba, spec.key_heads)
            )
        self.heads = DeltaHeads(
            spec,
            taps=weights.vector("conv1d.weight")[:, 0].T.contiguous(),
            decay=-weights.vector("A_log").exp(),
            step_bias=weights.vector("dt_bias"),
            norm=weights.norm("norm.weight"),
        )
        self.output = weights.matrix("out_proj")

    def __call__(
        self, kernels: Kernels, x: Tensor, caches: Sequence[Cache], batch: Batch
    ) -> Tensor:
        [cache] = caches
        assert isinstance(cache, StateCache)
        projected = kernels.project(x, self.inputs, self.norm)
        return kernels.gated_delta(projected, self.heads, cache, batch)

    def matrix_inputs(self, kernels: Kernels, x: Tensor) -> dict[str, Tensor]:
        return dict.fromkeys(self.heads.spec.inputs, normalize(x, self.norm))


def _part_by_part(parts: Sequence[int], key_heads: int) -> Tensor:
    """The order that sorts rows which are stored key head by key head."""
    by_head = torch.arange(sum(parts)).view(key_heads, -1)
    shares = by_head.split([rows // key_heads for rows in parts], 1)
    return torch.cat([share.flatten() for share in shares])
