"""The kernel interface, on the C++ extension."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from localmla.checkpoint.matrix import Matrix
from localmla.engine.batch import Batch
from localmla.engine.cache import Cache
from localmla.engine.kernels.cpu import views
from localmla.engine.kernels.cpu.views import address, native, rows
from localmla.engine.request import KNOBS
from localmla.engine.weights import FeedForward, GroupedHeads, LatentHeads, Norm, Router, Routing


def instruction_sets() -> list[str]:
    """Those that this processor has, best first."""
    return list(native.instruction_sets())


class CpuKernels:
    """Between its calls no torch operation may use threads: they would spin against ours."""

    def __init__(self, threads: int, instruction_set: str | None = None) -> None:
        instruction_set = instruction_set or instruction_sets()[0]
        self.name = f"C++ ({instruction_set}, {threads} thread{'s' * (threads > 1)})"
        self.machine = native.Machine(threads, instruction_set)
        self._view = functools.cache(views.view)

    def embed(self, table: Matrix, tokens: Tensor, scale: float) -> Tensor:
        out, out_rows = _new(len(tokens), table.layout.columns)
        self.machine.embed(self._view(table), address(tokens, torch.int32), scale, out_rows)
        return out

    def project(self, x: Tensor, matrix: Matrix, norm: Norm) -> Tensor:
        height, width, _ = matrix.layout
        out, out_rows = _new(x.shape[0], height)
        self.machine.project(rows(x, width), self._view(matrix), self._view(norm), out_rows)
        return out

    def add_projection(self, residual: Tensor, x: Tensor, matrix: Matrix, scale: float) -> None:
        height, width, _ = matrix.layout
        self.machine.add_projection(
            rows(residual, height), rows(x, width), self._view(matrix), scale
        )

    def latent_attention(
        self, queries: Tensor, latents: Tensor, heads: LatentHeads, cache: Cache, batch: Batch
    ) -> Tensor:
        spec = heads.spec
        out, _ = _new(queries.shape[0], spec.heads * spec.value_width)
        weights = self._view(heads), _cache(cache, spec.cache_parts)
        for span, own_queries, own_latents, own_out in _by_span(batch, queries, latents, out):
            self.machine.latent_attention(
                rows(own_queries, spec.heads * spec.query_width),
                rows(own_latents, sum(spec.cache_parts)),
                *weights,
                span,
                rows(own_out, out.shape[1]),
            )
        return out

    def grouped_attention(
        self, qkv: Tensor, heads: GroupedHeads, cache: Cache, batch: Batch
    ) -> Tensor:
        spec = heads.spec
        width = (spec.heads + 2 * spec.cache_heads) * spec.query_width
        out, _ = _new(qkv.shape[0], spec.heads * spec.value_width)
        weights = self._view(heads), _cache(cache, spec.cache_parts)
        for span, own_qkv, own_out in _by_span(batch, qkv, out):
            self.machine.grouped_attention(
                rows(own_qkv, width), *weights, span, rows(own_out, out.shape[1])
            )
        return out

    def route(self, x: Tensor, norm: Norm, router: Router, batch: Batch) -> Routing:
        shape = x.shape[0], router.mixture.top_k
        routing = Routing(
            torch.empty(shape, dtype=torch.int32), torch.empty(shape, dtype=torch.float32)
        )
        inputs = rows(x, router.matrix.layout.columns)
        self.machine.route(inputs, self._view(norm), self._view(router), views.routing(routing))
        return routing

    def add_feed_forward(
        self, residual: Tensor, block: FeedForward, routing: Routing | None
    ) -> None:
        self.add_feed_forward_of(residual, residual, block, routing)

    def add_feed_forward_of(
        self, out: Tensor, x: Tensor, block: FeedForward, routing: Routing | None
    ) -> None:
        """`out += block(x)`."""
        hidden = block.norm.weight.shape[0]
        self.machine.add_feed_forward(
            rows(out, hidden), rows(x, hidden), self._view(block), views.routing(routing)
        )

    def sample(self, logits: Tensor, knobs: Tensor, lanes: Tensor, seen: Tensor) -> Tensor:
        count, vocabulary = logits.shape
        assert knobs.shape == (count, KNOBS) and seen.shape[1] == vocabulary
        tokens = torch.empty(count, dtype=torch.int32)
        state = (address(tensor, torch.int32) for tensor in (lanes, seen, tokens))
        self.machine.sample(
            rows(logits, vocabulary), vocabulary, address(knobs, torch.float32), *state
        )
        return tokens

    def read_memory(self, words: Tensor) -> int:
        return int(self.machine.read_memory(address(words, torch.int64), words.numel()))


def _new(count: int, width: int) -> tuple[Tensor, Any]:
    out = torch.empty(count, width, dtype=torch.float32)
    return out, native.Rows(out.data_ptr(), count, width)


def _cache(cache: Cache, parts: tuple[int, int]) -> Any:
    _, heads, _, width = cache.rows.shape
    assert width == sum(parts)
    memory = address(cache.rows), address(cache.scales, torch.float32)
    return native.Cache(*memory, native.CacheType[cache.type], heads, *parts)


def _by_span(batch: Batch, *tensors: Tensor) -> Iterator[tuple[Any, ...]]:
    """Each span, with its rows of the tensors."""
    table, lane_bytes = address(batch.page_table, torch.int32), 4 * batch.page_table.shape[1]
    rotations = address(batch.rotations, torch.float32)
    for span in batch.spans:
        own = tensors if len(batch.spans) == 1 else (tensor[span.rows] for tensor in tensors)
        yield native.Span(table + span.lane * lane_bytes, rotations, span.start), *own
