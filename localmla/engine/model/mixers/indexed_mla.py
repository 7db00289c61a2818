"""Runs MLA over the tokens that an indexer chooses: its own, or that of a layer before it."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from localmla.checkpoint.mixers.indexed_mla import INDEX_NORM_EPS, IndexedLatentAttention
from localmla.engine.kernels.batch import Batch
from localmla.engine.kernels.interface import Kernels
from localmla.engine.kernels.weights import Compressor, IndexHeads
from localmla.engine.model.mixers.mixer import Cache, MixerWeights, paged
from localmla.engine.model.mixers.mla import LatentMixer
from localmla.formats.matrix import Joined, Matrix


class _Indexer(NamedTuple):
    inputs: Joined  # of the spec's `index_inputs`
    query_up: Matrix
    keys: Compressor
    heads: IndexHeads


class IndexedLatentMixer(LatentMixer):
    def __init__(self, spec: IndexedLatentAttention, weights: MixerWeights) -> None:
        super().__init__(spec, weights)
        self._index_inputs = spec.index_inputs
        self.indexer = _load_indexer(spec, weights) if spec.chooses else None

    def __call__(
        self, kernels: Kernels, x: Tensor, caches: Sequence[Cache], batch: Batch
    ) -> Tensor:
        assert self.query_up
        (cache, *index_caches), (query_up, query_norm) = paged(caches), self.query_up
        if not (indexer := self.indexer):
            low, latents = self._project(kernels, x)
            queries = kernels.project(low, query_up, query_norm)
        else:
            inputs = self.inputs, indexer.inputs
            projected, index = kernels.project_each([(x, m, self.norm) for m in inputs])
            low, latents = projected[:, : self._query_rows], projected[:, self._query_rows :]
            ups, width = (query_up, indexer.query_up), indexer.keys.spec.input_width
            queries, index_queries = kernels.project_each([(low, m, query_norm) for m in ups])
            kernels.compress(index[:, :width], indexer.keys, index_caches, batch)
            scoring = index_queries, index[:, width:], indexer.heads, index_caches[0]
            batch.selections[:] = [kernels.select_keys(*scoring, batch)]
        [chosen] = batch.selections
        return kernels.latent_attention(queries, latents, self.heads, cache, batch, chosen)

    def matrix_inputs(self, kernels: Kernels, x: Tensor) -> dict[str, Tensor]:
        inputs = super().matrix_inputs(kernels, x)
        of_indexer = dict.fromkeys(self._index_inputs, inputs["q_a_proj"])
        return inputs | of_indexer | {"indexer.wq_b": inputs["q_b_proj"]}


def _load_indexer(spec: IndexedLatentAttention, weights: MixerWeights) -> _Indexer:
    keys = spec.indexer.keys
    table, norm = (
        weights.rope_table(keys.rope),
        weights.norm("indexer.k_norm.weight", INDEX_NORM_EPS),
    )
    gate_bias = weights.vector("indexer.index_kpool_compress_ape") if keys.gated else None
    return _Indexer(
        Joined(tuple(map(weights.matrix, spec.index_inputs))),
        weights.matrix("indexer.wq_b"),
        Compressor(keys, table, norm, weights.vector("indexer.k_norm.bias"), gate_bias),
        IndexHeads(spec.indexer, table),
    )
