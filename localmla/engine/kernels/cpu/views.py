"""Tensors and weights as the C++ code sees them: addresses, checked here and trusted there."""

import functools
from typing import Any

import torch
from torch import Tensor

from localmla.checkpoint.layouts import MlpLayout
from localmla.engine.cache.pages import PagedCache
from localmla.engine.kernels.batch import Batch
from localmla.engine.kernels.cpu import _native  # type: ignore[attr-defined]
from localmla.engine.kernels.weights import (
    FeedForward,
    GroupedHeads,
    LatentHeads,
    Mlps,
    Norm,
    Router,
    Routing,
    SplitKvUp,
)
from localmla.formats.codecs.ggml import codebook
from localmla.formats.format import Layout, unsupported
from localmla.formats.matrix import Matrix

native: Any = _native
_NO_WINDOW = 2**31 - 1


def address(tensor: Tensor | None, dtype: torch.dtype | None = None) -> int:
    if tensor is None:
        return 0
    assert tensor.is_cpu and tensor.is_contiguous() and dtype in (None, tensor.dtype)
    return tensor.data_ptr()


def rows(x: Tensor, width: int | None = None) -> Any:
    (count, columns), (stride, step) = x.shape, x.stride()
    assert x.is_cpu and x.dtype == torch.float32 and width in (None, columns) and step == 1
    return native.Rows(x.data_ptr(), count, stride)


def routing(picks: Routing | None) -> Any:
    if picks is None:
        return native.Routing(0, 0, 0)
    experts, weights = address(picks.experts, torch.int32), address(picks.weights, torch.float32)
    return native.Routing(experts, weights, picks.experts.shape[1])


def batch(batch: Batch, cache: PagedCache) -> Any:
    block_table = batch.block_tables[cache.group]
    tables = (address(t, torch.int32) for t in (batch.positions, batch.slots, block_table))
    return native.Batch([span.size for span in batch.spans], *tables, block_table.shape[1])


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
    return native.Cache(*memory, native.CacheType[cache.type], cache.rows.shape[1], *cache.parts)


@view.register
def _latent_heads(heads: LatentHeads) -> Any:
    spec = heads.spec
    shape = spec.heads, spec.nope_width, spec.value_width
    up = heads.kv_up
    halves = (view(up.values), view(up.keys)) if isinstance(up, SplitKvUp) else (view(up), None)
    return native.LatentHeads(*shape, _rope(heads), spec.scale, view(heads.latent_norm), *halves)


@view.register
def _grouped_heads(heads: GroupedHeads) -> Any:
    spec, norms = heads.spec, (view(heads.query_norm), view(heads.key_norm))
    shape = spec.heads, spec.window or _NO_WINDOW
    spans_all, bias = spec.qk_norm == "all heads", address(heads.bias, torch.float32)
    return native.GroupedHeads(*shape, _rope(heads), spec.scale, *norms, spans_all, bias)


def _rope(heads: LatentHeads | GroupedHeads) -> Any:
    rope = heads.spec.rope
    return native.Rope(address(heads.rope_table, torch.float32), rope.width, rope.interleaved)


@view.register
def _router(router: Router) -> Any:
    mixture = router.mixture
    return native.Router(
        view(router.matrix),
        address(router.bias, torch.float32),
        address(router.usage, torch.int64),
        mixture.sigmoid,
        mixture.groups,
        mixture.kept_groups,
        mixture.normalize,
        mixture.scale,
    )


@view.register
def _mlps(mlps: Mlps) -> Any:
    layouts = mlps.layouts
    numbers = layouts.numbers if len(layouts.distinct) > 1 else ()
    addresses = address(mlps.addresses, torch.int64)
    return native.Mlps(_mlp_layouts(layouts.distinct), numbers, addresses, len(mlps.slots))


@view.register
def _feed_forward(block: FeedForward) -> Any:
    mlps = (view(mlps) if mlps else None for mlps in (block.dense, block.experts))
    activation = native.Activation[block.activation]
    return native.FeedForward(view(block.norm), activation, block.scale, *mlps)


@functools.cache
def _mlp_layouts(layouts: tuple[MlpLayout, ...]) -> list[Any]:
    """Their matrices' addresses count from the start of an MLP."""
    views = []
    for layout in layouts:
        places = zip((*layout.gate_up, layout.down), layout.offsets, strict=False)
        *gate_up, down = (_placed(m, *(start + at for at in m.offsets[:4])) for m, start in places)
        if len(gate_up) == 1:
            width = layout.down.columns
            gate_up = [gate_up[0].slice(first, width) for first in (0, width)]
        views.append(native.MlpLayout(*gate_up, down))
    return views


def _placed(layout: Layout, codes: int, scales: int, zeros: int, order: int) -> Any:
    rows, columns, format = layout
    parts = codes, scales, zeros * format.zeros, order * format.ordered, _codebook(format.element)
    elements = element(format.element), element(format.scale)
    return native.Matrix(*parts, rows, columns, *elements, format.group, format.band)


def _codebook(element: str) -> int:
    """`codebook` keeps what it returns, so the address stays valid."""
    return codebook(element).ctypes.data if element.startswith("iq") or "fp4" in element else 0


@functools.cache
def element(name: str) -> Any:
    if name not in native.Element.__members__:
        raise unsupported(name, "the C++ kernels")
    return native.Element[name]
