"""The kernel interface, on Triton: picks the kernel that suits the number of tokens."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from localmla.checkpoint.mixers.gqa import GroupedAttention
from localmla.checkpoint.mixers.relative import RelativeAttention
from localmla.engine.cache.pages import PagedCache
from localmla.engine.cache.state import StateCache
from localmla.engine.kernels.batch import Batch, Selection, Span
from localmla.engine.kernels.gpu import (
    block_sums,
    channel_recurrence,
    decode_attention,
    decode_recurrence,
    fused_moe,
    grouped_moe,
    prompt_attention,
    prompt_recurrence,
    rowwise,
    sampler,
    sparse_attention,
    tiles,
)
from localmla.engine.kernels.gpu import streams as stream_kernels
from localmla.engine.kernels.gpu.bias import add_bias
from localmla.engine.kernels.gpu.common import power_of_two
from localmla.engine.kernels.gpu.compression import compress
from localmla.engine.kernels.gpu.device import Device
from localmla.engine.kernels.gpu.extras import Extras
from localmla.engine.kernels.gpu.gated_norm import norm_and_gate
from localmla.engine.kernels.gpu.gemm import gemm
from localmla.engine.kernels.gpu.gemv import gemv
from localmla.engine.kernels.gpu.kv_up import join_kv_up
from localmla.engine.kernels.gpu.post_norm import add_normed
from localmla.engine.kernels.gpu.prepare import prepare_grouped, prepare_latent
from localmla.engine.kernels.gpu.prepare_relative import prepare_relative
from localmla.engine.kernels.gpu.router import route
from localmla.engine.kernels.gpu.selection import select_keys
from localmla.engine.kernels.gpu.short_convolution import convolve
from localmla.engine.kernels.gpu.side_by_side import gemv_side_by_side
from localmla.engine.kernels.gpu.sinkhorn import weigh_streams
from localmla.engine.kernels.gpu.soft_cap import cap
from localmla.engine.kernels.gpu.sparse_attention import Source, row_blocks
from localmla.engine.kernels.interface import Projecting
from localmla.engine.kernels.sampler_state import SamplerState
from localmla.engine.kernels.weights import (
    CompressedHeads,
    Compressor,
    DeltaHeads,
    FeedForward,
    GroupedHeads,
    IndexHeads,
    LatentHeads,
    MambaHeads,
    MessageGates,
    Mlps,
    NgramNorms,
    Norm,
    PostNorms,
    RelativeHeads,
    Router,
    Routing,
    ShortConvolution,
    SinkhornMix,
    SplitKvUp,
)
from localmla.engine.options import MAX_SEQUENCES
from localmla.formats.matrix import Joined, Matrix, Projection

MOST_FOR_GEMV = 4  # tokens; beyond that, tensor cores are worth their extra launches
LONGEST_DECODED_SPAN = 8  # tokens; up to here each attends alone, and reads the cache again


class GpuKernels:
    """Its attention takes a bf16 or an fp8 cache, not a float32 one."""

    def __init__(self, device: Device, torch_device: torch.device) -> None:
        self.device = device
        self.torch_device = torch_device
        self.name = f"Triton ({device.name})"
        self._arrivals = torch.zeros(MAX_SEQUENCES, dtype=torch.int32, device=torch_device)

    def embed(self, table: Matrix, tokens: Tensor, scale: float) -> Tensor:
        return rowwise.embed(self.device, table, tokens, scale)

    def normalize(self, x: Tensor, norm: Norm) -> Tensor:
        return rowwise.normalize(self.device, x, norm)

    def project(self, x: Tensor, matrix: Projection, norm: Norm | None) -> Tensor:
        if isinstance(matrix, Joined):
            return self.project_each([(x, matrix, norm)])[0]
        out = x.new_empty(len(x), matrix.layout.rows)
        self._multiply(x, matrix, norm, out, None)
        return out

    def project_each(self, projections: Sequence[Projecting]) -> list[Tensor]:
        device, count = self.device, len(projections[0][0])
        outs, products = [], []
        for x, projection, norm in projections:
            joined = projection if isinstance(projection, Joined) else Joined((projection,))
            outs.append(x.new_empty(count, joined.rows))
            targets = zip(joined.matrices, outs[-1].split(joined.heights, 1), strict=True)
            if count <= MOST_FOR_GEMV:
                products += [(x, matrix, norm, columns) for matrix, columns in targets]
                continue
            operands = rowwise.to_operands(device, x, norm, (m.format for m in joined.matrices))
            for matrix, columns in targets:
                gemm(device, operands[rowwise.operand_type(device, matrix.format)], matrix, columns)
        if products:
            gemv_side_by_side(device, products)
        return outs

    def project_groups(self, x: Tensor, matrix: Matrix) -> Tensor:
        out, inputs = x.new_empty(len(x), matrix.rows), x.split(matrix.layout.columns, 1)
        if len(x) <= MOST_FOR_GEMV:
            gemv(self.device, x, matrix, None, out, heads=len(inputs))
            return out
        step = matrix.rows // len(inputs)
        for group, own in enumerate(inputs):
            rows = slice(group * step, (group + 1) * step)
            operand = rowwise.to_operand(self.device, own, None, matrix.format)
            gemm(self.device, operand, matrix[rows], out[:, rows])
        return out

    def add_projection(self, residual: Tensor, x: Tensor, matrix: Matrix, scale: float) -> None:
        self._multiply(x, matrix, None, residual, scale)

    def add_bias(self, residual: Tensor, bias: Tensor, scale: float) -> None:
        add_bias(self.device, residual, bias, scale)

    def add_normed(self, residual: Tensor, outputs: Sequence[Tensor], norms: PostNorms) -> None:
        add_normed(self.device, residual, outputs, norms)

    def cap(self, logits: Tensor, limit: float) -> None:
        cap(self.device, logits, limit)

    def latent_attention(
        self,
        queries: Tensor,
        latents: Tensor,
        heads: LatentHeads,
        cache: PagedCache,
        batch: Batch,
        selection: Selection | None = None,
    ) -> Tensor:
        if selection:
            return self._attend_to_chosen_latents(
                queries, latents, heads, Source(cache, selection), batch
            )
        device, spec, kv_up = self.device, heads.spec, heads.kv_up
        out = queries.new_empty(len(queries), spec.heads * spec.value_width)
        operands = device, queries, latents, heads, cache, batch
        decoded, prompts = _divide(batch)
        if decoded:
            absorbed = prepare_latent(*operands, range(decoded), absorb=True)
            mixed = out.new_empty(decoded, spec.heads * spec.rank)
            decode_attention.attend(device, absorbed, cache, batch, mixed, spec.scale, None)
            value_up = kv_up.values if isinstance(kv_up, SplitKvUp) else kv_up
            gemv(device, mixed, value_up, None, out, heads=spec.heads)
        for span in prompts:
            if isinstance(kv_up, SplitKvUp):
                kv_up = join_kv_up(device, kv_up, spec.heads)
            rotated = prepare_latent(*operands, range(span.row, span.rows.stop), absorb=False)
            shape = prompt_attention.Heads.latent(spec)
            prompt_attention.attend(
                device, rotated, shape, spec.scale, kv_up, cache, batch, span, out[span.rows]
            )
        return out

    def grouped_attention(
        self,
        qkv: Tensor,
        heads: GroupedHeads,
        cache: PagedCache,
        batch: Batch,
        selection: Selection | None = None,
    ) -> Tensor:
        queries, gates = prepare_grouped(self.device, qkv, heads, cache, batch)
        extras = Extras(heads.sinks, gates)
        if not selection:
            return self._attend(queries, heads.spec, extras, cache, batch)
        out, sources = qkv.new_empty(queries.shape).flatten(1), [Source(cache, selection)]
        for rows in row_blocks(*out.shape):
            operands = queries[rows], sources, batch, rows, out[rows], heads.spec.scale
            sparse_attention.attend(self.device, *operands, extras.of_rows(rows))
        return out

    def compress(
        self, x: Tensor, compressor: Compressor, caches: Sequence[PagedCache], batch: Batch
    ) -> None:
        compress(self.device, x, compressor, caches, batch)

    def select_keys(
        self,
        queries: Tensor,
        weights: Tensor | None,
        heads: IndexHeads,
        cache: PagedCache,
        batch: Batch,
    ) -> Selection:
        return select_keys(self.device, queries, weights, heads, cache, batch, *_divide(batch))

    def compressed_attention(
        self,
        queries: Tensor,
        heads: CompressedHeads,
        caches: Sequence[PagedCache],
        batch: Batch,
        selection: Selection | None,
    ) -> Tensor:
        return sparse_attention.attend_compressed(
            self.device, queries, heads, caches, batch, selection
        )

    def relative_attention(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        heads: RelativeHeads,
        cache: PagedCache,
        state: StateCache,
        batch: Batch,
    ) -> Tensor:
        prepared = prepare_relative(
            self.device, queries, (keys, values), heads, cache, state, batch, *_divide(batch)
        )
        extras = Extras(queries[:, -heads.spec.heads :], prepared.gates, prepared.biases)
        return self._attend(prepared.queries, heads.spec, extras, cache, batch)

    def gated_delta(
        self,
        projected: Tensor,
        heads: DeltaHeads,
        cache: StateCache,
        batch: Batch,
        apart: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        return self._recur(projected, heads, cache, batch, apart)

    def mamba(
        self, projected: Tensor, heads: MambaHeads, cache: StateCache, batch: Batch
    ) -> Tensor:
        return self._recur(projected, heads, cache, batch)

    def convolve(
        self,
        x: Tensor,
        convolution: ShortConvolution,
        history: Tensor,
        batch: Batch,
        onto: Tensor | None,
    ) -> Tensor:
        return convolve(self.device, x, convolution, history, batch, onto, *_divide(batch))

    def mix_sums(self, sums: Sequence[Tensor], queries: Tensor) -> Tensor:
        return block_sums.mix_sums(self.device, sums, queries)

    def gate_messages(
        self,
        sums: Sequence[Tensor],
        queries: Tensor,
        previous: Sequence[Tensor],
        gates: MessageGates,
    ) -> Tensor:
        return block_sums.gate_messages(self.device, sums, queries, previous, gates)

    def repeat(self, x: Tensor, streams: int) -> Tensor:
        return stream_kernels.repeat(self.device, x, streams)

    def normalize_streams(self, x: Tensor, norm: Norm, streams: int) -> Tensor:
        return stream_kernels.normalize_streams(self.device, x, norm, streams)

    def activate_low_rank(self, x: Tensor, rank: int, streams: int) -> tuple[Tensor, Tensor]:
        return stream_kernels.activate_low_rank(self.device, x, rank, streams)

    def mean_of_gated(self, x: Tensor, gates: Tensor, streams: int) -> Tensor:
        return stream_kernels.mean_of_gated(self.device, x, gates, streams)

    def weigh_streams(self, x: Tensor, mix: SinkhornMix) -> tuple[Tensor, Tensor]:
        return weigh_streams(self.device, x, mix)

    def join_streams(self, x: Tensor, outputs: Sequence[Tensor], weights: Tensor) -> None:
        stream_kernels.join_streams(self.device, x, outputs, weights)

    def gate_ngrams(self, x: Tensor, projected: Tensor, norms: NgramNorms) -> Tensor:
        return stream_kernels.gate_ngrams(self.device, x, projected, norms)

    def add_silu(self, x: Tensor, added: Tensor) -> None:
        stream_kernels.add_silu(self.device, x, added)

    def route(
        self, x: Tensor, norm: Norm, router: Router, batch: Batch, tokens: Tensor | None = None
    ) -> Routing:
        return route(self.device, x, norm, router, batch.positions, tokens)

    def add_feed_forward(
        self, residual: Tensor, block: FeedForward, routing: Routing | None
    ) -> None:
        if not fuses(block, len(residual)):
            self._add_mlps(residual, residual, residual, block, routing)
        elif block.dense or block.experts:
            fused_moe.add_feed_forward(self.device, residual, residual, block, routing)

    def feed_forward(self, x: Tensor, block: FeedForward, routing: Routing | None) -> Tensor:
        if fuses(block, len(x)) and (block.dense or (block.experts and routing)):
            parts = x.new_empty(2, *x.shape)
            fused_moe.add_feed_forward(self.device, parts[1], x, block, routing, parts[0])
        else:
            parts = x.new_zeros(2, *x.shape)
            self._add_mlps(parts[0], parts[1], x, block, routing)
        return parts

    def sample(self, logits: Tensor, params: Tensor, slots: Tensor, state: SamplerState) -> Tensor:
        return sampler.sample(self.device, logits, params, slots, state, self._arrivals)

    def fill_in(self, tokens: Tensor, slots: Tensor, sampled: Tensor) -> Tensor:
        return sampler.fill_in(self.device, tokens, slots, sampled)

    def _attend(
        self,
        queries: Tensor,
        spec: GroupedAttention | RelativeAttention,
        extras: Extras,
        cache: PagedCache,
        batch: Batch,
    ) -> Tensor:
        device, out = self.device, queries.new_empty(queries.shape, dtype=torch.float32).flatten(1)
        decoded, prompts = _divide(batch)
        if decoded:
            singles = queries[:decoded]
            decode_attention.attend(
                device, singles, cache, batch, out, spec.scale, spec.window, extras
            )
        for span in prompts:
            shape, rows = prompt_attention.Heads.grouped(spec), span.rows
            operands = queries[rows], shape, spec.scale, None, cache, batch, span, out[rows]
            prompt_attention.attend(device, *operands, extras.of_rows(rows))
        return out

    def _attend_to_chosen_latents(
        self, queries: Tensor, latents: Tensor, heads: LatentHeads, source: Source, batch: Batch
    ) -> Tensor:
        """Always absorbed, since no two tokens need share a key that could be expanded for both."""
        device, spec = self.device, heads.spec
        value_up = heads.kv_up.values if isinstance(heads.kv_up, SplitKvUp) else heads.kv_up
        out = queries.new_empty(len(queries), spec.heads * spec.value_width)
        operands = device, queries, latents, heads, source.cache, batch
        for rows in row_blocks(len(out), spec.heads * spec.rank):
            absorbed = prepare_latent(*operands, range(rows.start, rows.stop), absorb=True)
            mixed = out.new_empty(len(absorbed), spec.heads * spec.rank)
            sparse_attention.attend(device, absorbed, [source], batch, rows, mixed, spec.scale)
            if len(out) <= LONGEST_DECODED_SPAN:
                gemv(device, mixed, value_up, None, out, heads=spec.heads)
            else:
                sparse_attention.raise_values(device, mixed, value_up, out[rows], spec.heads)
        return out

    def _recur(
        self,
        x: Tensor,
        heads: DeltaHeads | MambaHeads,
        cache: StateCache,
        batch: Batch,
        apart: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        steps, gates = apart or (None, x)
        _, count, _, width = cache.tensors[1].shape
        out, (decoded, prompts) = x.new_empty(len(x), count * width), _divide(batch)
        if decoded:
            decode_recurrence.step(self.device, x, heads, cache, batch, out, decoded, steps)
        for span in prompts:
            if steps is not None and isinstance(heads, DeltaHeads):
                channel_recurrence.scan(self.device, x, heads, cache, batch, out, span, steps)
            else:
                prompt_recurrence.scan(self.device, x, heads, cache, batch, out, span)
        norm_and_gate(self.device, gates, heads, out)
        return out

    def _add_mlps(
        self, dense_out: Tensor, out: Tensor, x: Tensor, block: FeedForward, routing: Routing | None
    ) -> None:
        """On tensor cores, as far as that pays. Either target may be `x` itself."""
        device, dense, experts = self.device, block.dense, block.experts
        grouped = experts if experts and routing and _worth_grouping(experts, routing) else None
        readers = (grouped,) if block.dense_norm else (grouped, dense)
        formats = (f for mlps in readers if mlps for f in mlps.layouts.input_formats)
        normed = dense_normed = rowwise.to_operands(device, x, block.norm, formats)
        if dense and (norm := block.dense_norm):
            dense_normed = rowwise.to_operands(device, x, norm, dense.layouts.input_formats)
        gates = grouped_moe.dense_gates(device, x, block)
        if grouped and routing:
            grouped_moe.add_experts(device, out, normed, block, grouped, routing)
        elif experts and routing:
            only_experts = dataclasses.replace(block, dense=None)
            fused_moe.add_feed_forward(device, out, x, only_experts, routing)
        if dense:
            grouped_moe.add_dense(device, dense_out, dense_normed, gates, block, dense)

    def _multiply(
        self, x: Tensor, matrix: Matrix, norm: Norm | None, out: Tensor, add_scale: float | None
    ) -> None:
        assert x.dtype == out.dtype == torch.float32 and x.stride(1) == 1 and out.is_contiguous()
        if len(x) <= MOST_FOR_GEMV:
            gemv(self.device, x, matrix, norm, out, add_scale)
        else:
            gemm(
                self.device,
                rowwise.to_operand(self.device, x, norm, matrix.format),
                matrix,
                out,
                add_scale,
            )


def fuses(block: FeedForward, tokens: int) -> bool:
    return tokens <= MOST_FOR_GEMV and _packed(block.dense) and _packed(block.experts)


def _worth_grouping(experts: Mlps, routing: Routing) -> bool:
    """With few picks for each expert, the fused kernels are faster, if they take the formats."""
    tokens, top_k = routing.experts.shape
    many = power_of_two(tokens) * top_k > tiles.MOST_PICKS_EACH * len(experts.slots)
    return many or not _packed(experts)


def _packed(mlps: Mlps | None) -> bool:
    return not mlps or mlps.layouts.quantized


def _divide(batch: Batch) -> tuple[int, list[Span]]:
    """How many leading rows attend as single tokens, and the spans after them."""
    prompts = [span for span in batch.spans if span.size > LONGEST_DECODED_SPAN]
    return (prompts[0].row if prompts else len(batch.positions)), prompts
