"""The reference kernels: plain torch, in float32, written to be checked by eye."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from localmla.checkpoint.architecture import (
    GATE_CAP,
    SWIGLU_ALPHA,
    SWIGLU_LIMIT,
    UP_CAP,
    Activation,
)
from localmla.checkpoint.cache_specs import PAGE_TOKENS
from localmla.checkpoint.mixers.delta import GatedDelta
from localmla.checkpoint.rope import Rope
from localmla.engine.cache.pages import FP8_MAX, PagedCache
from localmla.engine.cache.state import StateCache
from localmla.engine.kernels.batch import PADDING, Batch, Span
from localmla.engine.kernels.interface import (
    BANNED,
    NOT_FINITE,
    ROUNDING_BLOCK,
    ROUNDING_GROUP,
    UNIT_EPS,
    tensor_core_type,
)
from localmla.engine.kernels.sampler_state import SamplerState
from localmla.engine.kernels.weights import (
    DeltaHeads,
    ExpertBiases,
    FeedForward,
    GroupedHeads,
    LatentHeads,
    MambaHeads,
    MessageGates,
    Mlps,
    Norm,
    PostNorms,
    RelativeHeads,
    Router,
    Routing,
    ShortConvolution,
)
from localmla.formats.matrix import Joined, Matrix, Projection

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
}


class ReferenceKernels:
    """With `rounds`, integer weights multiply activations rounded to int8, as in decode.

    With a GPU's `capability`, activations are rounded as for its 8-bit tensor cores, for the
    weights that those take.
    """

    name = "torch"

    def __init__(self, rounds: bool = False, capability: int = 0) -> None:
        self.rounds, self.capability = rounds, capability

    def embed(self, table: Matrix, tokens: Tensor, scale: float) -> Tensor:
        return table[tokens].expand() * scale

    def normalize(self, x: Tensor, norm: Norm) -> Tensor:
        return normalize(x, norm)

    def project(self, x: Tensor, matrix: Projection, norm: Norm | None) -> Tensor:
        return self._multiply(normalize(x.float(), norm), matrix)

    def add_projection(self, residual: Tensor, x: Tensor, matrix: Matrix, scale: float) -> None:
        residual += scale * self._multiply(x.float(), matrix)

    def add_bias(self, residual: Tensor, bias: Tensor, scale: float) -> None:
        residual += scale * bias

    def add_normed(self, residual: Tensor, outputs: Sequence[Tensor], norms: PostNorms) -> None:
        if norms.parts:
            outputs = [normalize(*pair) for pair in zip(outputs, norms.parts, strict=True)]
        residual += normalize(torch.stack(tuple(outputs)).sum(0), norms.total)
        residual *= norms.scale

    def cap(self, logits: Tensor, limit: float) -> None:
        logits.copy_(torch.where(logits.isfinite(), limit * (logits / limit).tanh(), torch.nan))

    def latent_attention(
        self, queries: Tensor, latents: Tensor, heads: LatentHeads, cache: PagedCache, batch: Batch
    ) -> Tensor:
        spec, angles = heads.spec, heads.rope_table[batch.positions]
        queries = queries.unflatten(1, (spec.heads, -1))
        q_nope, q_rope = queries.split([spec.nope_width, spec.rope.width], -1)
        queries = torch.cat([q_nope, _rotate(q_rope, spec.rope, angles)], -1)
        latent, k_rope = latents[:, None].split(list(cache.parts), -1)
        parts = normalize(latent, heads.latent_norm), _rotate(k_rope, spec.rope, angles)
        _store(cache, batch, parts)
        kv_up = heads.kv_up.expand()
        outputs = []
        for span in batch.spans:
            latent, k_rope = _load(cache, batch, span, None)
            expanded = (latent[:, 0] @ kv_up.T).unflatten(1, (spec.heads, -1))
            k_nope, values = expanded.split([spec.nope_width, spec.value_width], -1)
            keys = torch.cat([k_nope, k_rope.expand(-1, spec.heads, -1)], -1)
            outputs.append(_attend(queries[span.rows], keys, values, spec.scale, None))
        return torch.cat(outputs)

    def grouped_attention(
        self, qkv: Tensor, heads: GroupedHeads, cache: PagedCache, batch: Batch
    ) -> Tensor:
        spec, angles = heads.spec, heads.rope_table[batch.positions]
        if heads.bias is not None:
            qkv = qkv + heads.bias
        parts = qkv.split(list(spec.heights.values()), 1)
        queries, keys, values = (parts[i].unflatten(1, (-1, spec.head_width)) for i in (0, 1, -1))
        if spec.output_gate:
            queries, gates = queries[:, 0::2], queries[:, 1::2]
        queries = _rotate(_normalize_heads(queries, heads.query_norm), spec.rope, angles)
        keys = _rotate(_normalize_heads(keys, heads.key_norm), spec.rope, angles)
        _store(cache, batch, (keys, _normalize_heads(values, heads.value_norm)))
        outputs = []
        for span in batch.spans:
            keys, values = (
                part.repeat_interleave(spec.heads // spec.kv_heads, 1)
                for part in _load(cache, batch, span, spec.window)
            )
            sinks = None if heads.sinks is None else heads.sinks[:, None, None]
            outputs.append(
                _attend(queries[span.rows], keys, values, spec.scale, spec.window, sinks)
            )
        mixed = torch.cat(outputs)
        return mixed * gates.flatten(1).sigmoid() if spec.output_gate else mixed

    def gated_delta(
        self, projected: Tensor, heads: DeltaHeads, cache: StateCache, batch: Batch
    ) -> Tensor:
        spec, (history, memories) = heads.spec, cache.tensors
        qkv, z, b, a = projected.split([spec.channels, *spec.parts[3:]], 1)
        convolved = (_lagged(qkv, history, batch) * heads.taps).sum(1)
        q, k, v = functional.silu(convolved).split(spec.parts[:3], 1)
        q, k = _unit_heads(q, spec) * spec.key_width**-0.5, _unit_heads(k, spec)
        v, strengths = v.unflatten(1, (spec.value_heads, 1, -1)), b.sigmoid()[..., None, None]
        keeps = (heads.decay * functional.softplus(a + heads.step_bias)).exp()[..., None, None]

        def advance(memory: Tensor, row: int) -> Tensor:
            memory = memory * keeps[row]
            error = v[row] - k[row, :, None] @ memory
            return memory + k[row, :, :, None] * (strengths[row] * error)

        outputs = _recall(q, advance, memories, batch)
        return normalize(outputs, heads.norm).flatten(1) * functional.silu(z)

    def mamba(
        self, projected: Tensor, heads: MambaHeads, cache: StateCache, batch: Batch
    ) -> Tensor:
        spec, (history, memories) = heads.spec, cache.tensors
        z, xbc, dt = projected.split([spec.parts[0], spec.channels, spec.heads], 1)
        convolved = (_lagged(xbc, history, batch) * heads.taps).sum(1) + heads.tap_bias
        x, b, c = functional.silu(convolved).split(spec.parts[1:4], 1)
        x, sharing = x.unflatten(1, (spec.heads, -1)), spec.heads // spec.groups
        b, c = (m.unflatten(1, (spec.groups, -1)).repeat_interleave(sharing, 1) for m in (b, c))
        steps = functional.softplus(dt + heads.step_bias)[..., None]
        keeps, written = (heads.decay[:, None] * steps).exp(), steps * x

        def advance(memory: Tensor, row: int) -> Tensor:
            return memory * keeps[row, :, None] + b[row, :, :, None] * written[row, :, None]

        y = _recall(c, advance, memories, batch) + heads.skip[:, None] * x
        by_group = (y.flatten(1) * functional.silu(z)).unflatten(1, (spec.groups, -1))
        return _standardized(by_group, heads.norm.eps).flatten(1) * heads.norm.weight

    def relative_attention(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        heads: RelativeHeads,
        cache: PagedCache,
        batch: Batch,
    ) -> Tensor:
        spec = heads.spec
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
            outputs.append(_attend(q[span.rows], k, v, spec.scale, spec.window, *extras))
        return torch.cat(outputs) * gates.flatten(1).sigmoid()

    def convolve(
        self,
        x: Tensor,
        convolution: ShortConvolution,
        history: Tensor,
        batch: Batch,
        onto: Tensor | None,
    ) -> Tensor:
        taps, heads, channels = convolution.taps, convolution.heads, history.shape[2]
        if heads:
            own = x[:, channels:].unflatten(1, (heads, -1))
            taps = taps + own.mT.repeat_interleave(channels // heads, 2)
        y = (_lagged(x[:, :channels], history, batch) * taps).sum(1)
        return y if onto is None else onto + y

    def mix_sums(self, sums: Sequence[Tensor], queries: Tensor) -> Tensor:
        normed = _standardized(torch.stack(tuple(sums)), UNIT_EPS)
        scores = torch.einsum("qh,sth->qts", queries, normed) * queries.shape[1] ** -0.5
        return torch.einsum("qts,sth->qth", scores.softmax(-1), normed).contiguous()

    def gate_messages(self, x: Tensor, messages: Tensor, gates: MessageGates) -> Tensor:
        x = x.expand_as(messages)
        both = torch.cat([_standardized(part, gates.eps) for part in (x, messages)], -1)
        forgotten, taken = (both @ gates.down.mT @ gates.up.mT).tanh().chunk(2, -1)
        return (1 - forgotten) * x + taken * messages

    def route(self, x: Tensor, norm: Norm, router: Router, batch: Batch) -> Routing:
        mixture = router.mixture
        logits = self.project(x, router.matrix, norm)
        if router.logit_bias is not None:
            logits += router.logit_bias
        scores = logits.sigmoid() if mixture.sigmoid else logits.softmax(-1)
        merit = scores if router.bias is None else scores + router.bias
        if mixture.groups > 1:
            grouped = merit.unflatten(1, (mixture.groups, -1))
            group_merit = grouped.topk(2 if mixture.biased else 1).values.sum(-1)
            kept = torch.zeros_like(group_merit, dtype=torch.bool)
            kept.scatter_(1, group_merit.topk(mixture.kept_groups).indices, True)
            merit = grouped.masked_fill(~kept[..., None], -torch.inf).flatten(1)
        experts = merit.topk(mixture.top_k).indices
        weights = scores.gather(1, experts)
        if mixture.normalize:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        if router.expert_scales is not None:
            weights = weights * router.expert_scales[experts]
        experts[batch.positions == PADDING] = -1
        router.usage.add_(experts[experts >= 0].bincount(minlength=mixture.experts))
        return Routing(experts.int(), weights * mixture.scale)

    def add_feed_forward(
        self, residual: Tensor, block: FeedForward, routing: Routing | None
    ) -> None:
        self._add_mlps((residual, residual), residual, block, routing)

    def feed_forward(self, x: Tensor, block: FeedForward, routing: Routing | None) -> Tensor:
        parts = x.new_zeros(2, *x.shape)
        self._add_mlps(parts.unbind(), x, block, routing)
        return parts

    def sample(self, logits: Tensor, params: Tensor, slots: Tensor, state: SamplerState) -> Tensor:
        tokens = []
        for row, (*settings, draw), slot in zip(logits, params.tolist(), slots, strict=True):
            token = NOT_FINITE
            if row.isfinite().all():
                slot_state = SamplerState(*(table[slot] for table in state))
                cumulative = sampling_weights(row, slot_state, *settings).double().cumsum(0)
                token = int((cumulative <= draw * cumulative[-1]).sum())
                token = min(token, int(cumulative.argmax()))
                state.seen[slot, token] += 2
            tokens.append(token)
        return torch.tensor(tokens, dtype=torch.int32, device=logits.device)

    def _add_mlps(
        self, outs: Sequence[Tensor], x: Tensor, block: FeedForward, routing: Routing | None
    ) -> None:
        """Adds the dense MLP's result to the first of `outs`, and the experts' to the second."""
        dense_x, x = normalize(x, block.dense_norm or block.norm), normalize(x, block.norm)
        if block.dense:
            result = block.scale * self._mlp(dense_x, block, block.dense, 0, None)
            if block.dense_gate is not None:
                result *= (dense_x @ block.dense_gate).sigmoid()[:, None]
            outs[0].add_(result)
        if block.experts and routing:
            for expert in routing.experts.unique().tolist():
                if expert >= 0 and block.experts.slots[expert] is not None:
                    rows, picks = torch.where(routing.experts == expert)
                    weights = block.scale * routing.weights[rows, picks, None]
                    result = self._mlp(x[rows], block, block.experts, expert, block.biases)
                    outs[1][rows] += weights * result

    def _mlp(
        self, x: Tensor, block: FeedForward, mlps: Mlps, number: int, biases: ExpertBiases | None
    ) -> Tensor:
        gate_up, down = mlps.matrices(number)
        both = self._multiply(x, gate_up)
        if biases:
            both += biases.gate_up[number].flatten()
        result = self._multiply(
            gated(block.activation, both[:, : mlps.width], both[:, -mlps.width :]), down
        )
        return result + biases.down[number] if biases else result

    def _multiply(self, x: Tensor, matrix: Projection) -> Tensor:
        if isinstance(matrix, Joined):
            return torch.cat([self._multiply(x, part) for part in matrix.matrices], 1)
        weights: Tensor = dataclasses.replace(matrix, order=None).expand()
        if matrix.order is not None:
            x = x[:, matrix.order]
        if self.capability and (operand := tensor_core_type(matrix.format, self.capability)):
            x = _rounded(x, ROUNDING_BLOCK, operand == "int8")
        elif self.rounds and matrix.format.integer:
            x = _rounded(x, ROUNDING_GROUP, True)
        return x @ weights.T


def gated(activation: Activation, gate: Tensor, up: Tensor) -> Tensor:
    """The input of an MLP's down matrix. In one with no gate, `gate` is not looked at."""
    match activation:
        case "clamped_swiglu":
            gate, up = gate.clamp(max=SWIGLU_LIMIT), up.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT)
            return (up + 1) * gate * (SWIGLU_ALPHA * gate).sigmoid()
        case "softcapped_swiglu":
            capped_up = UP_CAP * (up / UP_CAP).tanh()
            return GATE_CAP * (gate / GATE_CAP).tanh() * gate.sigmoid() * capped_up
        case "relu_squared":
            return up.relu().square()
    return _ACTIVATIONS[activation](gate) * up


def _rounded(x: Tensor, group: int, integer: bool) -> Tensor:
    """To int8 or e4m3, with a step for each group of columns."""
    groups = functional.pad(x, (0, -x.shape[1] % group)).unflatten(1, (-1, group))
    step = groups.abs().amax(-1, keepdim=True).clamp(min=1e-30) / (127 if integer else FP8_MAX)
    levels = (groups / step).round() if integer else (groups / step).to(torch.float8_e4m3fn).float()
    rounded: Tensor = levels * step
    return rounded.flatten(1)[:, : x.shape[1]]


def sampling_weights(logits: Tensor, slot: SamplerState, *params: float) -> Tensor:
    """Each token's chance, up to a common factor. Tokens that tie are kept or cut together."""
    temperature, top_k, top_p, min_p, repetition, presence, frequency = params
    seen, bias, allowed = slot
    penalized = torch.where(logits > 0, logits / repetition, logits * repetition)
    logits = torch.where(seen > 0, penalized, logits)
    logits = logits - frequency * (seen >> 1) - presence * (seen > 1) + bias
    tokens = torch.arange(len(logits), device=logits.device)
    logits = torch.where(allowed[tokens // 32] >> tokens % 32 & 1 == 1, logits, BANNED)
    if temperature == 0:
        return functional.one_hot(logits.argmax(), len(logits)).float()
    weights = ((logits - logits.max()) / temperature).exp()
    ranked = weights.sort(descending=True).values
    if 0 < top_k < len(ranked):
        ranked = ranked[ranked >= ranked[int(top_k) - 1]]
    if top_p < 1:
        cumulative = ranked.double().cumsum(0)
        ranked = ranked[: int((cumulative < top_p * cumulative[-1]).sum()) + 1]
    return weights * (weights >= max(float(ranked[-1]), min_p))


def normalize(x: Tensor, norm: Norm | None) -> Tensor:
    return _standardized(x, norm.eps) * norm.weight if norm else x


def _standardized(x: Tensor, eps: float) -> Tensor:
    """An RMS norm with no weights."""
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def _shortened(x: Tensor, longest: float) -> Tensor:
    return x * (longest / (x.square().sum(-1, keepdim=True).sqrt() + UNIT_EPS)).clamp(max=1)


def _normalize_heads(x: Tensor, norm: Norm | None) -> Tensor:
    """`x` is `[tokens, heads, width]`. A norm spans one head or all, as its weight does."""
    if norm is None:
        return x
    return normalize(x.reshape(len(x), -1, len(norm.weight)), norm).view(x.shape)


def _rotate(x: Tensor, rope: Rope, angles: Tensor) -> Tensor:
    """Rotates the first channels of `x`, `[tokens, heads, width]`, by rows of the rope table."""
    cos, sin = angles[:, :, None].unbind(1)
    x, rest = x[..., : rope.width], x[..., rope.width :]
    a, b = (x[..., 0::2], x[..., 1::2]) if rope.interleaved else x.chunk(2, -1)
    pair = a * cos - b * sin, b * cos + a * sin
    rotated = torch.stack(pair, -1).flatten(-2) if rope.interleaved else torch.cat(pair, -1)
    return torch.cat([rotated, rest], -1)


def _store(cache: PagedCache, batch: Batch, parts: tuple[Tensor, Tensor]) -> None:
    pages = batch.block_tables[cache.group][batch.slots, batch.positions // PAGE_TOKENS]
    places = pages, slice(None), batch.positions % PAGE_TOKENS
    if cache.scales is None:
        cache.rows[places] = torch.cat(parts, -1).to(cache.rows.dtype)
        return
    scales = [part.abs().amax(-1, keepdim=True).clamp(min=1e-30) / FP8_MAX for part in parts]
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


def _attend(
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


def _unit_heads(x: Tensor, spec: GatedDelta) -> Tensor:
    """Queries or keys of length 1, one for each value head."""
    x = x.unflatten(1, (spec.key_heads, -1))
    x = x * torch.rsqrt(x.square().sum(-1, keepdim=True) + UNIT_EPS)
    sharing = spec.value_heads // spec.key_heads
    return x.repeat(1, sharing, 1) if spec.tiled_values else x.repeat_interleave(sharing, 1)


def _lagged(x: Tensor, history: Tensor, batch: Batch) -> Tensor:
    """`[tokens, taps, channels]`: the inputs that end in each token's. It keeps the last ones."""
    windows = []
    for span in batch.spans:
        inputs = torch.cat((history[int(batch.state_reads[span.row])], x[span.rows]))
        history[int(batch.state_writes[span.row])] = inputs[span.size :]
        windows.append(inputs.unfold(0, history.shape[1] + 1, 1).mT)
    return torch.cat(windows)


def _recall(
    queries: Tensor, advance: Callable[[Tensor, int], Tensor], memories: Tensor, batch: Batch
) -> Tensor:
    """What each row's queries read from a memory, `[heads, key, value]`, once it has written."""
    outputs = []
    for span in batch.spans:
        memory = memories[int(batch.state_reads[span.row])]
        for row in range(span.row, span.rows.stop):
            memory = advance(memory, row)
            outputs.append((queries[row, :, None] @ memory)[:, 0])
        memories[int(batch.state_writes[span.row])] = memory
    return torch.stack(outputs)
