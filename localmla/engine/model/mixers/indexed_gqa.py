"""Runs GQA over the blocks that an indexer chooses."""

from collections.abc import Sequence

from torch import Tensor

from localmla.checkpoint.mixers.indexed_gqa import IndexedGroupedAttention
from localmla.engine.kernels.batch import Batch
from localmla.engine.kernels.interface import Kernels
from localmla.engine.kernels.reference import normalize
from localmla.engine.kernels.weights import Compressor, IndexHeads
from localmla.engine.model.mixers.gqa import GroupedMixer
from localmla.engine.model.mixers.mixer import Cache, MixerWeights, paged
from localmla.formats.matrix import Joined


class IndexedGroupedMixer(GroupedMixer):
    def __init__(self, spec: IndexedGroupedAttention, weights: MixerWeights) -> None:
        super().__init__(spec, weights)
        self._index_names, indexer = tuple(spec.index_heights), spec.indexer
        self.index_inputs = Joined.of([weights.matrix(name) for name in self._index_names])
        norms = (weights.norm(f"indexer.{part}_layernorm.weight") for part in "qk")
        self.index_heads = IndexHeads(indexer, self.heads.rope_table, next(norms))
        self.index_keys = Compressor(indexer.keys, self.heads.rope_table, next(norms))

    def __call__(
        self, kernels: Kernels, x: Tensor, caches: Sequence[Cache], batch: Batch
    ) -> Tensor:
        cache, *index_caches = paged(caches)
        qkv, index = kernels.project_each(
            [(x, m, self.norm) for m in (self.qkv, self.index_inputs)]
        )
        width = self.index_heads.spec.query_width
        kernels.compress(index[:, width:], self.index_keys, index_caches, batch)
        chosen = kernels.select_keys(
            index[:, :width], None, self.index_heads, index_caches[0], batch
        )
        return kernels.grouped_attention(qkv, self.heads, cache, batch, chosen)

    def matrix_inputs(self, kernels: Kernels, x: Tensor) -> dict[str, Tensor]:
        return dict.fromkeys((*self.heads.spec.inputs, *self._index_names), normalize(x, self.norm))
