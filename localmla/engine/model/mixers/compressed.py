"""Runs DeepSeek-V4's attention to a window and to compressed entries."""

from collections.abc import Sequence

from torch import Tensor

from localmla.checkpoint.mixers.compressed import CompressedAttention
from localmla.engine.kernels.batch import Batch
from localmla.engine.kernels.interface import Kernels
from localmla.engine.kernels.reference import normalize
from localmla.engine.kernels.weights import CompressedHeads, Compressor, IndexHeads
from localmla.engine.model.mixers.mixer import Cache, MixerWeights, paged


class CompressedMixer:
    output_bias: Tensor | None = None

    def __init__(self, spec: CompressedAttention, weights: MixerWeights) -> None:
        self.norm, self.inputs = weights.input_norm(), weights.joined(*spec.inputs)
        self.query_norm, table = weights.norm("q_norm.weight"), weights.rope_table(spec.keys.rope)
        self.query_ups = [
            weights.matrix(n) for n in ("wq_b", "indexer.wq_b")[: 1 + bool(spec.indexer)]
        ]
        self.compressors = [Compressor(spec.keys, table, weights.norm("kv_norm.weight"))]
        for module, each in spec.compressors.items():
            norm, ape = weights.norm(f"{module}.norm.weight"), weights.vector(f"{module}.ape")
            self.compressors.append(Compressor(each, table, norm, gate_bias=ape))
        self.index_heads = IndexHeads(spec.indexer, table) if spec.indexer else None
        head_norm, sinks = weights.weightless_norm(spec.keys.width), weights.vector("attn_sink")
        self.heads = CompressedHeads(spec, table, head_norm, sinks)
        self.by_group, self.output = weights.matrix("wo_a"), weights.matrix("wo_b")
        # Of the low-rank query, each compressor's input, and any weights of the indexer's heads.
        widths = [spec.query_rank, *(each.spec.input_width for each in self.compressors)]
        self._widths = [*widths, self.inputs.rows - sum(widths)]

    def __call__(
        self, kernels: Kernels, x: Tensor, caches: Sequence[Cache], batch: Batch
    ) -> Tensor:
        low, *inputs, weights = kernels.project(x, self.inputs, self.norm).split(self._widths, 1)
        queries = kernels.project_each([(low, up, self.query_norm) for up in self.query_ups])
        every = paged(caches)
        by_compressor = every[:1], every[1:3], every[3:]
        for arguments in zip(inputs, self.compressors, by_compressor, strict=False):
            kernels.compress(*arguments, batch)
        chosen = None
        if self.index_heads:
            chosen = kernels.select_keys(queries[1], weights, self.index_heads, every[3], batch)
        mixed = kernels.compressed_attention(queries[0], self.heads, every[:2], batch, chosen)
        return kernels.project_groups(mixed, self.by_group)

    def matrix_inputs(self, kernels: Kernels, x: Tensor) -> dict[str, Tensor]:
        """`wo_a` gets no rows, since each group of its rows has another input."""
        low = kernels.project(x, self.inputs, self.norm)[:, : self._widths[0]]
        return {
            **dict.fromkeys(self.heads.spec.inputs, normalize(x, self.norm)),
            **dict.fromkeys(("wq_b", "indexer.wq_b"), normalize(low, self.query_norm)),
            "wo_a": x.new_zeros(0, self.by_group.layout.columns),
        }
