"""The reference for sparse attention's compressed keys, and for the choice among them."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from localmla.checkpoint.cache_specs import PAGE_TOKENS
from localmla.engine.cache.pages import PagedCache
from localmla.engine.kernels.batch import Batch, Selection, Span
from localmla.engine.kernels.reference.attention import AttentionKernels, chosen_mask, rotate
from localmla.engine.kernels.reference.pointwise import normalize
from localmla.engine.kernels.weights import CompressedHeads, Compressor, IndexHeads


class SparseKernels(AttentionKernels):
    def compress(
        self, x: Tensor, compressor: Compressor, caches: Sequence[PagedCache], batch: Batch
    ) -> None:
        spec, [cache, *inputs] = compressor.spec, caches
        closing = (batch.positions + 1) % spec.pool == 0
        slots, lasts = batch.slots[closing], batch.positions[closing]
        if spec.norms_inputs:
            x = torch.cat((_normed(x[:, : spec.width], compressor), x[:, spec.width :]), 1)
        if inputs:
            _write(inputs[0], batch, batch.slots, batch.positions, x)
            positions = lasts[:, None] + torch.arange(1 - spec.span, 1, device=x.device)
            places = _places(inputs[0], batch, slots[:, None], positions.clamp(min=0))
            x = _mean(inputs[0].rows[places].float(), positions, compressor)
        keys = x if spec.norms_inputs else _normed(x, compressor)
        angles = compressor.rope_table[lasts + 1 - spec.pool]
        keys = rotate(keys[:, None], spec.rope, angles, spec.first_rotated)[:, 0]
        _write(cache, batch, slots, lasts, keys)

    def select_keys(
        self,
        queries: Tensor,
        weights: Tensor | None,
        heads: IndexHeads,
        cache: PagedCache,
        batch: Batch,
    ) -> Selection:
        budget, chosen = heads.spec.budget, []
        for scores in index_scores(queries, weights, heads, cache, batch):
            best = scores.sort(dim=1, descending=True, stable=True).indices[:, :budget]
            chosen.append(functional.pad(best.sort().values, (0, budget - best.shape[1])))
        return Selection(torch.cat(chosen).int(), heads.spec.keys.pool)

    def compressed_attention(
        self,
        queries: Tensor,
        heads: CompressedHeads,
        caches: Sequence[PagedCache],
        batch: Batch,
        selection: Selection | None,
    ) -> Tensor:
        spec, angles, outputs = heads.spec, heads.rope_table[batch.positions], []
        rope, first_rotated = spec.keys.rope, spec.keys.first_rotated
        queries = normalize(queries.unflatten(1, (spec.heads, -1)), heads.query_norm)
        queries = rotate(queries, rope, angles, first_rotated)
        for span in batch.spans:
            first = max(0, span.start + 1 - spec.window)
            keys = compressed_keys(caches[0], batch, span, first)
            places = torch.arange(first, span.end, device=keys.device)
            distances = places[-span.size :, None] - places
            seen = (distances >= 0) & (distances < spec.window)
            for cache in caches[1:]:
                keys = torch.cat((keys, entries := compressed_keys(cache, batch, span)))
                chosen = chosen_mask(selection, span, len(entries)) if selection else True
                seen = torch.cat((seen, complete_groups(span, cache) & chosen), 1)
            scores = (queries[span.rows] @ keys.T * spec.scale).where(seen[:, None], -torch.inf)
            scores = torch.cat((scores, heads.sinks.expand(span.size, -1)[..., None]), 2)
            outputs.append(scores.softmax(2)[..., :-1] @ keys)
        back = angles * angles.new_tensor([[1], [-1]])
        return rotate(torch.cat(outputs), rope, back, first_rotated).flatten(1)


def index_scores(
    queries: Tensor, weights: Tensor | None, heads: IndexHeads, cache: PagedCache, batch: Batch
) -> list[Tensor]:
    """For each span, `[tokens, keys]`. A group that a token does not see complete has -inf."""
    spec, scores = heads.spec.keys, []
    queries = normalize(queries.unflatten(1, (-1, spec.width)), heads.query_norm)
    queries = rotate(queries, spec.rope, heads.rope_table[batch.positions], spec.first_rotated)
    for span in batch.spans:
        keys = compressed_keys(cache, batch, span)
        total = queries.new_zeros(span.size, len(keys))
        for head, query in enumerate(queries[span.rows].unbind(1)):
            weight = 1.0 if weights is None else weights[span.rows, head, None]
            total += weight * (query @ keys.T).relu()
        scores.append(total.masked_fill(~complete_groups(span, cache), -torch.inf))
    return scores


def compressed_keys(cache: PagedCache, batch: Batch, span: Span, first: int = 0) -> Tensor:
    """Those from `first` on, of the groups that are complete at the span's end."""
    groups = torch.arange(first, span.end // cache.pool, device=cache.rows.device)
    return cache.rows[_places(cache, batch, span.slot, (groups + 1) * cache.pool - 1)].float()


def complete_groups(span: Span, cache: PagedCache) -> Tensor:
    """`[tokens, groups]`: whether a token is that group's last, or comes after it."""
    counts = torch.arange(span.start + 1, span.end + 1, device=cache.rows.device) // cache.pool
    return torch.arange(span.end // cache.pool, device=counts.device) < counts[:, None]


def _normed(x: Tensor, compressor: Compressor) -> Tensor:
    if compressor.norm_bias is None:
        return normalize(x, compressor.norm)
    return normalize(x - x.mean(1, keepdim=True), compressor.norm) + compressor.norm_bias


def _mean(inputs: Tensor, positions: Tensor, compressor: Compressor) -> Tensor:
    """From `[groups, tokens, input width]`. The first group has none before it to overlap."""
    spec = compressor.spec
    if compressor.gate_bias is None:
        return inputs.mean(1)
    values, gates = inputs.chunk(2, -1)
    gates = gates + compressor.gate_bias[positions % spec.pool]
    gates = gates.masked_fill(positions[..., None] < 0, -torch.inf)
    if spec.overlaps:
        values, gates = (
            torch.cat((x[:, : spec.pool, : spec.width], x[:, spec.pool :, spec.width :]), 1)
            for x in (values, gates)
        )
    return (values * gates.softmax(1)).sum(1)


def _places(
    cache: PagedCache, batch: Batch, slots: Tensor | int, positions: Tensor
) -> tuple[Tensor, int, Tensor]:
    """Of the rows whose groups end at these positions."""
    pages = batch.block_tables[cache.group][slots, positions // PAGE_TOKENS]
    return pages, 0, positions % PAGE_TOKENS // cache.pool


def _write(cache: PagedCache, batch: Batch, slots: Tensor, positions: Tensor, x: Tensor) -> None:
    cache.rows[_places(cache, batch, slots, positions)] = x.to(cache.rows.dtype)
