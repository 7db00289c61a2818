"""The reference for attention of each kind, and for its paged cache."""

import torch
from torch import Tensor
from torch.nn import functional

from localmla.checkpoint.cache_specs import PAGE_TOKENS
from localmla.checkpoint.rope import Rope
from localmla.engine.cache.pages import FP8_MAX, PagedCache
from localmla.engine.cache.state import StateCache
from localmla.engine.kernels.batch import Batch, Selection, Span
from localmla.engine.kernels.interface import (
    UNIT_EPS,
)
from localmla.engine.kernels.reference.pointwise import normalize
from localmla.engine.kernels.reference.recurrence import RecurrentKernels
from localmla.engine.kernels.weights import (
    GroupedHeads,
    LatentHeads,
    Norm,
    RelativeHeads,
)


class AttentionKernels(RecurrentKernels):
    def latent_attention(
        self,
        queries: Tensor,
        latents: Tensor,
        heads: LatentHeads,
        cache: PagedCache,
        batch: Batch,
        selection: Selection | None = None,
    ) -> Tensor:
        spec, angles = heads.spec, heads.rope_table[batch.positions]
        queries = queries.unflatten(1, (spec.heads, -1))
        q_nope, q_rope = queries.split([spec.nope_width, spec.rope.width], -1)
        queries = torch.cat([q_nope, rotate(q_rope, spec.rope, angles)], -1)
        latent, k_rope = latents[:, None].split(list(cache.parts), -1)
        parts = normalize(latent, heads.latent_norm), rotate(k_rope, spec.rope, angles)
        _store(cache, batch, parts)
        kv_up = heads.kv_up.expand()
        outputs = []
        for span in batch.spans:
            latent, k_rope = _load(cache, batch, span, None)
            expanded = (latent[:, 0] @ kv_up.T).unflatten(1, (spec.heads, -1))
            k_nope, values = expanded.split([spec.nope_width, spec.value_width], -1)
            keys = torch.cat([k_nope, k_rope.expand(-1, spec.heads, -1)], -1)
            bias = _unless_chosen(selection, span, len(keys))
            outputs.append(attend(queries[span.rows], keys, values, spec.scale, None, None, bias))
        return torch.cat(outputs)

    def grouped_attention(
        self,
        qkv: Tensor,
        heads: GroupedHeads,
        cache: PagedCache,
        batch: Batch,
        selection: Selection | None = None,
    ) -> Tensor:
        spec, angles = heads.spec, heads.rope_table[batch.positions]
        if heads.bias is not None:
            qkv = qkv + heads.bias
        parts = qkv.split(list(spec.heights.values()), 1)
        queries, keys, values = (parts[i].unflatten(1, (-1, spec.head_width)) for i in (0, 1, -1))
        if spec.output_gate:
            queries, gates = queries[:, 0::2], queries[:, 1::2]
        queries = rotate(_normalize_heads(queries, heads.query_norm), spec.rope, angles)
        keys = rotate(_normalize_heads(keys, heads.key_norm), spec.rope, angles)
        _store(cache, batch, (keys, _normalize_heads(values, heads.value_norm)))
        outputs = []
        for span in batch.spans:
            keys, values = (
                part.repeat_interleave(spec.heads // spec.kv_heads, 1)
                for part in _load(cache, batch, span, spec.window)
            )
            sinks = None if heads.sinks is None else heads.sinks[:, None, None]
            extras = sinks, _unless_chosen(selection, span, len(keys))
            outputs.append(
                attend(queries[span.rows], keys, values, spec.scale, spec.window, *extras)
            )
        mixed = torch.cat(outputs)
        return mixed * gates.flatten(1).sigmoid() if spec.output_gate else mixed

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
        spec = heads.spec
        keys, values = (
            self.convolve(*operands, batch, None)
            for operands in zip((keys, values), heads.convolutions, state.tensors, strict=False)
        )
        q, gates, r, sinks = (
            p.unflatten(1, (spec.heads, -1)) for p in queries.split(spec.parts, 1)
        )
        gain = 1 + spec.log_gain * ((batch.positions + 1) / spec.log_floor).clamp(min=1).log()
        q = _shortened(q * heads.query_gains, spec.longest_key) * gain[:, None, None]
        r = _shortened(r * heads.relative_gains, spec.longest_relative) * gain[:, None, None]
        k, v = (part.unflatten(1, (spec.kv_heads, -1)) for part in (keys, values))
        _store(cache, batch, (_shortened(k, spec.longest_key), normalize(v, heads.value_norm)))
        outputs = []
        for span in batch.spans:
            k, v = (
                part.repeat_interleave(spec.heads // spec.kv_heads, 1)
                for part in _load(cache, batch, span, spec.window)
            )
            by_distance = functional.pad(r[span.rows] @ heads.distances.T, (0, 1)).transpose(0, 1)
            places = _distances(span.size, k).clamp(0, spec.extent).expand(spec.heads, -1, -1)
            extras = sinks[span.rows].transpose(0, 1), by_distance.gather(2, places)
            outputs.append(attend(q[span.rows], k, v, spec.scale, spec.window, *extras))
        return torch.cat(outputs).mul(gates.flatten(1).sigmoid())


def chosen_mask(selection: Selection, span: Span, groups: int) -> Tensor:
    """`[tokens, groups]`: whether each of the span's tokens has chosen that group."""
    keys = selection.keys[span.rows].long()
    complete = torch.arange(span.start + 1, span.end + 1, device=keys.device) // selection.pool
    keys = keys.masked_fill(
        torch.arange(keys.shape[1], device=keys.device) >= complete[:, None], -1
    )
    chosen = keys.new_zeros(span.size, 1 + groups, dtype=torch.bool)
    return chosen.scatter_(1, keys + 1, True)[:, 1:]


def _unless_chosen(selection: Selection | None, span: Span, keys: int) -> Tensor | float:
    """A bias for the scores, `[tokens, keys]`, which hides the complete groups not chosen."""
    if selection is None:
        return 0.0
    groups = torch.arange(keys, device=selection.keys.device) // selection.pool
    complete = torch.arange(span.start + 1, span.end + 1, device=groups.device) // selection.pool
    seen = chosen_mask(selection, span, keys)[:, groups] | (groups >= complete[:, None])
    return torch.where(seen, 0.0, -torch.inf)


def _shortened(x: Tensor, longest: float) -> Tensor:
    return x * (longest / (x.square().sum(-1, keepdim=True).sqrt() + UNIT_EPS)).clamp(max=1)


def _normalize_heads(x: Tensor, norm: Norm | None) -> Tensor:
    """`x` is `[tokens, heads, width]`. A norm spans one head or all, as its weight does."""
    if norm is None:
        return x
    return normalize(x.reshape(len(x), -1, len(norm.weight)), norm).view(x.shape)


def rotate(x: Tensor, rope: Rope, angles: Tensor, first: int = 0) -> Tensor:
    """Rotates `x`, `[tokens, heads, width]`, from the channel `first` on, by rows of a table."""
    cos, sin = angles[:, :, None].unbind(1)
    before, x, rest = x.tensor_split([first, first + rope.width], -1)
    a, b = (x[..., 0::2], x[..., 1::2]) if rope.interleaved else x.chunk(2, -1)
    pair = a * cos - b * sin, b * cos + a * sin
    rotated = torch.stack(pair, -1).flatten(-2) if rope.interleaved else torch.cat(pair, -1)
    return torch.cat([before, rotated, rest], -1)


def _store(cache: PagedCache, batch: Batch, parts: tuple[Tensor, Tensor]) -> None:
    pages = batch.block_tables[cache.group][batch.slots, batch.positions // PAGE_TOKENS]
    places = pages, slice(None), batch.positions % PAGE_TOKENS
    if cache.scales is None:
        cache.rows[places] = torch.cat(parts, -1).to(cache.rows.dtype)
        return
    sizes = (functional.pad(part.abs(), (0, 1), value=1e-30) for part in parts)  # some are empty
    scales = [each.amax(-1, keepdim=True) / FP8_MAX for each in sizes]
    rows = torch.cat([part / scale for part, scale in zip(parts, scales, strict=True)], -1)
    cache.rows[places] = rows.to(torch.float8_e4m3fn).view(torch.uint8)
    cache.scales[places] = torch.cat(scales, -1)


def _load(cache: PagedCache, batch: Batch, span: Span, window: int | None) -> list[Tensor]:
    """Both parts of the rows that a span sees, each `[keys, cache heads, width]`."""
    first = max(0, span.start + 1 - window) if window else 0
    positions = torch.arange(first, span.end, device=cache.rows.device)
    pages = batch.block_tables[cache.group][span.slot, positions // PAGE_TOKENS]
    places = pages, slice(None), positions % PAGE_TOKENS
    if cache.scales is None:
        return list(cache.rows[places].float().split(list(cache.parts), -1))
    parts = cache.rows[places].view(torch.float8_e4m3fn).float().split(list(cache.parts), -1)
    return [part * cache.scales[places][..., i, None] for i, part in enumerate(parts)]


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    window: int | None,
    sinks: Tensor | None = None,
    bias: Tensor | float = 0.0,
) -> Tensor:
    """The queries are those of the last positions. Axes: token or key, head, feature.

    `sinks` and `bias` have the axes of the scores: head, token, key.
    """
    distance = _distances(len(q), k)
    hidden = (distance < 0) | (distance >= (window or len(k)))
    scores = torch.einsum("thf,khf->htk", q, k).mul_(scale).add_(bias)
    scores.masked_fill_(hidden, -torch.inf)
    if sinks is not None:
        scores = torch.cat((scores, sinks.expand(-1, len(q), 1)), -1)
    return torch.einsum("htk,khf->thf", scores.softmax(-1)[..., : len(k)], v).flatten(1)


def _distances(tokens: int, keys: Tensor) -> Tensor:
    """`[tokens, keys]`: how far each key lies behind each of the last tokens."""
    positions = torch.arange(len(keys), device=keys.device)
    return positions[-tokens:, None] - positions
