"""Runs multi-head latent attention (MLA)."""

from collections.abc import Sequence

from torch import Tensor

from localmla.checkpoint.mixers.mla import LatentAttention
from localmla.engine.cache.pages import PagedCache
from localmla.engine.kernels.batch import Batch
from localmla.engine.kernels.interface import Kernels
from localmla.engine.kernels.reference import normalize
from localmla.engine.kernels.weights import LatentHeads, Norm, SplitKvUp
from localmla.engine.model.matrices import sort_rows
from localmla.engine.model.mixers.mixer import Cache, MixerWeights
from localmla.formats.matrix import Matrix


class LatentMixer:
    output_bias: Tensor | None = None

    def __init__(self, spec: LatentAttention, weights: MixerWeights) -> None:
        self.norm = weights.input_norm()
        # The rows of the query, or of its low-rank form, then of the latent and the rotated key.
        self.inputs = weights.joined(*spec.inputs)
        self._query_rows = self.inputs.rows - spec.row_width
        self.query_up: tuple[Matrix, Norm] | None = None
        if spec.query_rank:
            query_norm = weights.norm("q_a_layernorm.weight", spec.latent_eps)
            self.query_up = weights.matrix("q_b_proj"), query_norm
        latent_norm = weights.norm("kv_a_layernorm.weight", spec.latent_eps)
        kv_up: Matrix | SplitKvUp
        if spec.split_kv_up:
            kv_up = SplitKvUp(weights.matrix("k_b_proj"), weights.matrix("v_b_proj"))
        else:
            kv_up, order = weights.presorted_matrix("kv_b_proj")
            if order is not None:
                sort_rows(self.inputs, self._query_rows, order)
                latent_norm.weight.copy_(latent_norm.weight[order])
        self.heads = LatentHeads(spec, weights.rope_table(spec.rope), latent_norm, kv_up)
        self.output = weights.matrix("o_proj")

    def __call__(
        self, kernels: Kernels, x: Tensor, caches: Sequence[Cache], batch: Batch
    ) -> Tensor:
        [cache] = caches
        assert isinstance(cache, PagedCache)
        queries, latents = self._project(kernels, x)
        if self.query_up:
            queries = kernels.project(queries, *self.query_up)
        return kernels.latent_attention(queries, latents, self.heads, cache, batch)

    def matrix_inputs(self, kernels: Kernels, x: Tensor) -> dict[str, Tensor]:
        spec, (queries, latents) = self.heads.spec, self._project(kernels, x)
        inputs = dict.fromkeys(spec.inputs, normalize(x, self.norm))
        inputs["kv_b_proj"] = normalize(latents[:, : spec.rank], self.heads.latent_norm)
        if self.query_up:
            inputs["q_b_proj"] = normalize(queries, self.query_up[1])
        return inputs

    def _project(self, kernels: Kernels, x: Tensor) -> tuple[Tensor, Tensor]:
        projected = kernels.project(x, self.inputs, self.norm)
        return projected[:, : self._query_rows], projected[:, self._query_rows :]
