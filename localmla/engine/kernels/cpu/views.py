"""Tensors and weights as the C++ code sees them: addresses, checked here and trusted there."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from localmla.checkpoint.layouts import MlpLayout
from localmla.checkpoint.mixers.channel_delta import ChannelDelta
from localmla.checkpoint.rope import Rope
from localmla.engine.cache.pages import PagedCache
from localmla.engine.cache.state import StateCache
from localmla.engine.kernels.batch import Batch, Selection
from localmla.engine.kernels.cpu import _native  # type: ignore[attr-defined]
from localmla.engine.kernels.cpu.codebooks import codebook_address
from localmla.engine.kernels.weights import (
    CompressedHeads,
    Compressor,
    DeltaHeads,
    ExpertBiases,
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
from localmla.formats.format import Format, Layout, unsupported
from localmla.formats.matrix import Matrix

native: Any = _native
_NO_WINDOW = 2**31 - 1


def address(tensor: Tensor | None, dtype: torch.dtype | None = None) -> int:
    if tensor is None:
        return 0
    assert tensor.is_cpu and tensor.is_contiguous() and dtype in (None, tensor.dtype)
    return tensor.data_ptr()


def floats(tensor: Tensor | None, *shape: int) -> int:
    assert tensor is None or tensor.shape == shape
    return address(tensor, torch.float32)


def rows(x: Tensor, width: int | None = None) -> Any:
    (count, columns), (stride, step) = x.shape, x.stride()
    assert x.is_cpu and x.dtype == torch.float32 and width in (None, columns) and step == 1
    return native.Rows(x.data_ptr(), count, stride)


def table(tensor: Tensor, height: int, width: int) -> Any:
    """Rows with no gaps, so that their stride tells their width."""
    return native.Rows(floats(tensor, height, width), height, width)


def planes(tensors: Iterable[Tensor], count: int, width: int) -> list[Any]:
    """Each has `count` rows."""
    tensors = list(tensors)
    assert tensors and all(len(tensor) == count for tensor in tensors)
    return [rows(tensor, width) for tensor in tensors]


def routing(picks: Routing | None) -> Any:
    if picks is None:
        return native.Routing(0, 0, 0)
    experts, weights = address(picks.experts, torch.int32), address(picks.weights, torch.float32)
    return native.Routing(experts, weights, picks.experts.shape[1])


def batch(batch: Batch, cache: PagedCache) -> Any:
    block_table = batch.block_tables[cache.group]
    tables = (address(t, torch.int32) for t in (batch.positions, batch.slots, block_table))
    return native.Batch([span.size for span in batch.spans], *tables, block_table.shape[1])


def pooled(cache: PagedCache, step: Batch) -> Any:
    assert cache.rows.shape[1] == len(cache.parts) == 1 and cache.scales is None
    return native.PooledCache(view(cache), batch(step, cache), cache.pool)


def selection(chosen: Selection | None, tokens: int) -> Any:
    if chosen is None:
        return native.Selection(0, 0, 1)
    assert len(chosen.keys) == tokens
    return native.Selection(address(chosen.keys, torch.int32), chosen.keys.shape[1], chosen.pool)


def streams(x: Tensor, count: int) -> Any:
    assert x.shape[1] % count == 0
    return native.Streams(count, x.shape[1] // count)


def state_batch(batch: Batch) -> Any:
    slots = (address(t, torch.int32) for t in (batch.state_reads, batch.state_writes))
    return native.StateBatch([span.size for span in batch.spans], *slots)


def states(cache: StateCache, heads: DeltaHeads | MambaHeads) -> Any:
    [spec] = heads.spec.caches
    parts = zip(cache.tensors, spec.shapes, strict=True)
    return native.StateCache(*(floats(tensor, len(tensor), *shape) for tensor, shape in parts))


@functools.singledispatch
def view(weights: object) -> Any:
    """It holds no reference, so `weights` must outlive it."""
    raise TypeError(type(weights))


@view.register
def _norm(norm: Norm | None) -> Any:
    if norm is None:
        return native.Norm(0, 0.0)
    return native.Norm(address(norm.weight, torch.float32), norm.eps)


@view.register
def _matrix(matrix: Matrix) -> Any:
    scale_type = torch.uint8 if matrix.format.block else getattr(torch, matrix.format.scale)
    assert matrix.scales is None or matrix.scales.dtype == scale_type
    return _placed(matrix.layout, *map(address, matrix.parts))


@view.register
def _cache(cache: PagedCache) -> Any:
    memory = address(cache.rows), address(cache.scales, torch.float32)
    parts = (*cache.parts, 0)[:2]
    return native.Cache(*memory, native.CacheType[cache.type], cache.rows.shape[1], *parts)


@view.register
def _compressor(compressor: Compressor) -> Any:
    spec = compressor.spec
    assert len(compressor.norm.weight) == spec.width
    assert spec.gated == (compressor.gate_bias is not None)
    return native.Compressor(
        _rope(spec.rope, compressor.rope_table),
        spec.first_rotated,
        view(compressor.norm),
        floats(compressor.norm_bias, spec.width),
        floats(compressor.gate_bias, spec.pool, spec.input_width // 2),
        spec.overlaps,
        spec.norms_inputs,
    )


@view.register
def _index_heads(heads: IndexHeads) -> Any:
    keys, norm = heads.spec.keys, heads.query_norm
    assert norm is None or len(norm.weight) == keys.width
    rope = _rope(keys.rope, heads.rope_table)
    return native.IndexHeads(heads.spec.heads, rope, keys.first_rotated, view(norm))


@view.register
def _compressed_heads(heads: CompressedHeads) -> Any:
    spec, keys = heads.spec, heads.spec.keys
    assert len(heads.query_norm.weight) == keys.width
    rope, norm = _rope(keys.rope, heads.rope_table), view(heads.query_norm)
    queries = native.IndexHeads(spec.heads, rope, keys.first_rotated, norm)
    return native.CompressedHeads(queries, spec.window, spec.scale, floats(heads.sinks, spec.heads))


@view.register
def _sinkhorn_mix(mix: SinkhornMix) -> Any:
    spec, (height, width) = mix.spec, mix.matrix.shape
    assert height in (spec.count, spec.count * (2 + spec.count)) and len(mix.norm.weight) == width
    weights = view(mix.norm), _float_matrix(mix.matrix), floats(mix.bias, height)
    return native.SinkhornMix(*weights, spec.iterations, spec.eps)


@view.register
def _ngram_norms(norms: NgramNorms) -> Any:
    return native.NgramNorms(view(norms.key), view(norms.query), view(norms.value))


@view.register
def _latent_heads(heads: LatentHeads) -> Any:
    spec = heads.spec
    shape = spec.heads, spec.nope_width, spec.value_width
    up = heads.kv_up
    halves = (view(up.values), view(up.keys)) if isinstance(up, SplitKvUp) else (view(up), None)
    return native.LatentHeads(
        *shape, _rope(spec.rope, heads.rope_table), spec.scale, view(heads.latent_norm), *halves
    )


@view.register
def _grouped_heads(heads: GroupedHeads) -> Any:
    spec, norms = heads.spec, (view(heads.query_norm), view(heads.key_norm))
    shape = spec.heads, spec.window or _NO_WINDOW
    return native.GroupedHeads(
        *shape,
        _rope(spec.rope, heads.rope_table),
        spec.scale,
        *norms,
        spec.qk_norm == "all heads",
        floats(heads.bias, spec.qkv_width),
        view(heads.value_norm),
        floats(heads.sinks, spec.heads),
        spec.output_gate,
        spec.keys_as_values,
    )


@view.register
def _delta_heads(heads: DeltaHeads) -> Any:
    spec = heads.spec
    assert spec.value_heads % spec.key_heads == 0 and len(heads.norm.weight) == spec.value_width
    shape = spec.key_heads, spec.value_heads, spec.key_width, spec.value_width
    taps = table(heads.taps, spec.taps, spec.channels)
    floor = spec.floor if isinstance(spec, ChannelDelta) else 0.0
    steps = spec.value_heads * (spec.key_width if floor else 1)
    vectors = floats(heads.decay, spec.value_heads), floats(heads.step_bias, steps)
    return native.DeltaHeads(
        *shape, spec.tiled_values, taps, *vectors, view(heads.norm), spec.sigmoid_gate, floor
    )


@view.register
def _mamba_heads(heads: MambaHeads) -> Any:
    spec = heads.spec
    assert spec.heads % spec.groups == 0 and len(heads.norm.weight) == spec.parts[0]
    return native.MambaHeads(
        spec.heads,
        spec.groups,
        spec.head_width,
        spec.state_width,
        table(heads.taps, spec.taps, spec.channels),
        floats(heads.tap_bias, spec.channels),
        *(floats(vector, spec.heads) for vector in (heads.decay, heads.step_bias, heads.skip)),
        view(heads.norm),
    )


@view.register
def _relative_heads(heads: RelativeHeads) -> Any:
    spec = heads.spec
    assert len(heads.value_norm.weight) == spec.head_width
    return native.RelativeHeads(
        spec.heads,
        spec.window or _NO_WINDOW,
        spec.scale,
        spec.longest_key,
        spec.longest_relative,
        spec.log_gain,
        spec.log_floor,
        floats(heads.query_gains, spec.heads, spec.head_width),
        floats(heads.relative_gains, spec.heads, spec.relative_width),
        table(heads.distances, spec.extent, spec.relative_width),
        view(heads.value_norm),
    )


@view.register
def _convolution(convolution: ShortConvolution) -> Any:
    taps, heads = convolution.taps, convolution.heads
    assert not heads or taps.shape[1] % heads == 0
    return native.ShortConvolution(table(taps, *taps.shape), heads)


@view.register
def _message_gates(gates: MessageGates) -> Any:
    """A list, of one for each gate."""
    count, rank, width = gates.down.shape
    assert gates.up.shape == (count, width, rank)
    pairs = zip(gates.down.unbind(), gates.up.unbind(), strict=True)
    return [native.MessageGate(*map(_float_matrix, pair), gates.eps) for pair in pairs]


def _float_matrix(weights: Tensor) -> Any:
    layout = Layout(len(weights), weights.shape[1], Format("float32"))
    return _placed(layout, address(weights, torch.float32), 0, 0, 0)


@view.register
def _post_norms(norms: PostNorms) -> Any:
    return native.PostNorms(view(norms.total), list(map(view, norms.parts)), norms.scale)


def _rope(rope: Rope, angles: Tensor) -> Any:
    return native.Rope(address(angles, torch.float32), rope.width, rope.interleaved)


@view.register
def _router(router: Router) -> Any:
    mixture, vectors = router.mixture, (router.bias, router.logit_bias, router.expert_scales)
    return native.Router(
        view(router.matrix),
        *(floats(vector, mixture.experts) for vector in vectors),
        address(router.usage, torch.int64),
        mixture.sigmoid,
        mixture.groups,
        mixture.kept_groups,
        mixture.normalize,
        mixture.scale,
        mixture.root_softplus,
        address(router.picks, torch.int32),
    )


def input_width(block: FeedForward) -> int | None:
    """None if no MLP is held here."""
    mlps = block.dense or block.experts
    return mlps.layouts.distinct[0].down.rows if mlps else None


def _mlps(mlps: Mlps | None, hidden: int, biases: ExpertBiases | None) -> Any:
    if not mlps:
        return None
    layouts, count = mlps.layouts, len(mlps.slots)
    numbers = layouts.numbers if len(layouts.distinct) > 1 else ()
    gate_up, down = biases or (None, None)
    vectors = floats(gate_up, count, 2, mlps.width), floats(down, count, hidden)
    addresses = address(mlps.addresses, torch.int64)
    placed = _mlp_layouts(layouts.distinct)
    return native.Mlps(placed, numbers, addresses, count, *vectors, mlps.cached)


@view.register
def _feed_forward(block: FeedForward) -> Any:
    hidden, gate = input_width(block) or 0, block.dense_gate if block.dense else None
    return native.FeedForward(
        view(block.norm),
        native.Activation[block.activation],
        block.scale,
        _mlps(block.dense, hidden, None),
        _mlps(block.experts, hidden, block.biases),
        view(block.dense_norm or block.norm),
        None if gate is None else _float_matrix(gate.view(1, hidden)),
    )


@functools.cache
def _mlp_layouts(layouts: tuple[MlpLayout, ...]) -> list[Any]:
    """Their matrices' addresses count from the start of an MLP."""
    views = []
    for layout in layouts:
        places = zip((*layout.gate_up, layout.down), layout.offsets, strict=False)
        *gate_up, down = (_placed(m, *(start + at for at in m.offsets[:4])) for m, start in places)
        width = layout.down.columns
        if len(gate_up) == 1 and layout.gate_up[0].rows == width:  # no gate
            gate_up.insert(0, gate_up[0].slice(0, 0))
        elif len(gate_up) == 1:
            gate_up = [gate_up[0].slice(first, width) for first in (0, width)]
        views.append(native.MlpLayout(*gate_up, down))
    return views


def _placed(layout: Layout, codes: int, scales: int, zeros: int, order: int) -> Any:
    rows, columns, format = layout
    parts = codes, scales, zeros * format.zeros, order * format.ordered
    addresses = *parts, codebook_address(format.element)
    elements = element(format.element), element(format.scale)
    return native.Matrix(*addresses, rows, columns, *elements, format.group, format.band)


@functools.cache
def element(name: str) -> Any:
    if name not in native.Element.__members__:
        raise unsupported(name, "the C++ kernels")
    return native.Element[name]
