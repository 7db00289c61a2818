"""Runs grouped-query attention (GQA)."""

from collections.abc import Sequence

from torch import Tensor

from localmla.checkpoint.mixers.gqa import GroupedAttention
from localmla.engine.cache.pages import PagedCache
from localmla.engine.kernels.batch import Batch
from localmla.engine.kernels.interface import Kernels
from localmla.engine.kernels.reference import normalize
from localmla.engine.kernels.weights import GroupedHeads
from localmla.engine.model.mixers.mixer import Cache, MixerWeights


class GroupedMixer:
    def __init__(self, spec: GroupedAttention, weights: MixerWeights) -> None:
        self.norm = weights.input_norm()
        self.qkv = weights.joined(*spec.inputs)
        biases = (f"{name}.bias" for name in spec.inputs)
        self.heads = GroupedHeads(
            spec,
            weights.rope_table(spec.rope),
            query_norm=weights.norm("q_norm.weight") if spec.qk_norm else None,
            key_norm=weights.norm("k_norm.weight") if spec.qk_norm else None,
            bias=weights.vector(*biases) if spec.qkv_bias else None,
            sinks=weights.vector("sinks") if spec.sinks else None,
            value_norm=weights.weightless_norm(spec.head_width) if spec.value_norm else None,
        )
        self.output = weights.matrix("o_proj")
        self.output_bias = weights.vector("o_proj.bias") if spec.output_bias else None

    def __call__(
        self, kernels: Kernels, x: Tensor, caches: Sequence[Cache], batch: Batch
    ) -> Tensor:
        [cache] = caches
        assert isinstance(cache, PagedCache)
        qkv = kernels.project(x, self.qkv, self.norm)
        return kernels.grouped_attention(qkv, self.heads, cache, batch)

    def matrix_inputs(self, kernels: Kernels, x: Tensor) -> dict[str, Tensor]:
        return dict.fromkeys(self.heads.spec.inputs, normalize(x, self.norm))
