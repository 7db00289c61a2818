"""Runs passages through a model of which only one layer is in memory at a time."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from localmla.checkpoint.cache_specs import PAGE_TOKENS
from localmla.checkpoint.inventory import Inventory, MlpEntries
from localmla.checkpoint.layouts import mlp_layouts
from localmla.checkpoint.reader import WeightSource
from localmla.engine.cache.pages import PagedCache
from localmla.engine.kernels.batch import Batch, Span
from localmla.engine.kernels.weights import Routing
from localmla.engine.model.decoder import Decoder
from localmla.engine.model.loading import Loader
from localmla.engine.model.rope import rotation_table
from localmla.engine.planning.footprint import Footprint
from localmla.errors import ModelError
from localmla.formats.matrix import is_finite
from localmla.platform.allocation import Arena
from localmla.quant.backends import Backend
from localmla.quant.passages import Passage
from localmla.sizes import GIB, ceil_div

_CHUNK_TOKENS = {"cpu": 2048, "cuda": 4096}
_EXPERT_BYTES = 1 * GIB  # in memory at a time


class Chunk(NamedTuple):
    """Whole passages that run as one batch."""

    rows: slice
    batch: Batch


class Walk:
    """Holds every token's residual. Its rows follow `passages`, which are sorted by length."""

    def __init__(self, source: WeightSource, passages: Sequence[Passage], backend: Backend) -> None:
        self.source, self.backend = source, backend
        self.footprint = Footprint.of(source.architecture, source.format)
        self.passages = sorted(passages, key=len)  # as a batch wants its spans
        longest = len(self.passages[-1])
        rotations = rotation_table(source.architecture.attention.rope, longest, backend.device)
        self.chunks = list(_chunks(self.passages, rotations))
        tokens = [token for passage in self.passages for token in passage]
        ids = torch.tensor(tokens, dtype=torch.int32, device=backend.device)
        outer, kernels = load_outer(source, backend.device), backend.kernels()
        self.residual = torch.cat([outer.embed(kernels, ids[rows]) for rows, _ in self.chunks])

    def run_layer(self, number: int) -> None:
        visit = Visit(self, number)
        visit.attend()
        routing, experts = visit.route(), range(len(visit.experts))
        if routing:
            for held in in_batches(experts, _EXPERT_BYTES // self.footprint.one_expert_bytes):
                visit.run_experts(self.source, held, routing)
        visit.finish(self.source)


class Visit:
    """One layer of a walk: `attend`, `route`, `run_experts` for each batch of them, `finish`."""

    def __init__(self, walk: Walk, number: int) -> None:
        self.walk, self.number, self.kernels = walk, number, walk.backend.kernels()
        self.inventory = inventory = Inventory(walk.source.architecture)
        self.experts, self.dense = inventory.experts(number), inventory.dense_mlp(number)
        arena = Arena(walk.footprint.layer_bytes[number], walk.backend.device)
        self.layer = Loader(walk.source, arena, arena, resident=0, spilled=0).layer(number)
        self._added = torch.zeros_like(walk.residual)  # all MLPs must see the same input

    def attend(self, listen: Callable[[Tensor, Tensor], None] | None = None) -> None:
        """`listen` gets each chunk's residual before attention, and the heads' outputs."""
        walk, layer, architecture = self.walk, self.layer, self.walk.source.architecture
        pages = max(sum(map(_pages, batch.spans)) for _, batch in walk.chunks)
        device, _, cache_type = walk.backend
        cache = PagedCache.create(architecture.attention.cache, pages, cache_type, device)
        scale = architecture.residual_scale
        for rows, batch in walk.chunks:
            x = walk.residual[rows]
            heads = layer.attention(self.kernels, x, cache, batch)
            if listen:
                listen(x, heads)
            self.kernels.add_projection(x, heads, layer.attention_output, scale)
        self._check_finite()

    def route(self) -> Routing | None:
        walk, norm, router = self.walk, self.layer.feed_forward.norm, self.layer.router
        if not router:
            return None
        parts = [self.kernels.route(walk.residual[r], norm, router, b) for r, b in walk.chunks]
        return Routing(*map(torch.cat, zip(*parts, strict=True)))

    def run_experts(self, source: WeightSource, held: range, routing: Routing) -> None:
        self._run_mlps(source, self.experts, held, routing)

    def finish(self, source: WeightSource) -> None:
        """Runs the MLP that every token takes, as `source` has it, and ends the layer."""
        if self.dense:
            self._run_mlps(source, [self.dense], range(1), None)
        self.walk.residual += self._added
        self._check_finite()

    def _check_finite(self) -> None:
        if not is_finite(self.walk.residual):
            raise ModelError(
                f"Layer {self.number} gives NaN or infinite numbers, so its weights are damaged. "
                "Download the model again."
            )

    def _run_mlps(
        self, source: WeightSource, every: list[MlpEntries], held: range, routing: Routing | None
    ) -> None:
        nbytes = len(held) * sum(layout.nbytes for layout in mlp_layouts(every[0], source.format))
        arena, kernels = Arena(nbytes, self.walk.backend.device), self.walk.backend.kernels()
        mlps = Loader(source, arena, arena, resident=0).mlps(every, held, arena)
        dense, experts = (None, mlps) if routing else (mlps, None)
        block = dataclasses.replace(self.layer.feed_forward, dense=dense, experts=experts)
        for rows, _ in self.walk.chunks:
            x = self.walk.residual[rows]
            own = Routing(routing.experts[rows], routing.weights[rows]) if routing else None
            kernels.add_feed_forward(moved := x.clone(), block, own)
            self._added[rows] += moved.sub_(x)


def load_outer(source: WeightSource, device: torch.device) -> Decoder:
    arena = Arena(Footprint.of(source.architecture, source.format).outer_bytes, device)
    return Loader(source, arena, arena, resident=0).outer()


def in_batches(numbers: range, most: int) -> list[range]:
    """Of about equal size."""
    size = ceil_div(len(numbers), ceil_div(len(numbers), max(1, most)))
    return [numbers[first : first + size] for first in range(0, len(numbers), size)]


def _chunks(passages: Sequence[Passage], rotations: Tensor) -> Iterator[Chunk]:
    spans: list[Span] = []
    first, room = 0, 0
    for passage in passages:
        pages = ceil_div(len(passage), PAGE_TOKENS)
        if pages > room:
            if spans:
                yield _chunk(first, spans, rotations)
                first += spans[-1].rows.stop
            spans, room = [], _CHUNK_TOKENS[rotations.device.type] // PAGE_TOKENS
        spans.append(Span(spans[-1].rows.stop if spans else 0, len(passage), len(spans), 0))
        room -= pages
    yield _chunk(first, spans, rotations)


def _chunk(first: int, spans: Sequence[Span], rotations: Tensor) -> Chunk:
    def upload(numbers: Sequence[object]) -> Tensor:
        return torch.tensor(numbers, dtype=torch.int32, device=rotations.device)

    positions = [position for span in spans for position in range(span.size)]
    slots = [span.slot for span in spans for _ in range(span.size)]
    starts = itertools.accumulate(map(_pages, spans), initial=0)
    table = [
        [min(start + page, end - 1) for page in range(_pages(spans[-1]))]
        for start, end in itertools.pairwise(starts)
    ]
    rows = upload(positions), upload(slots), upload(slots), upload(slots)
    batch = Batch(tuple(spans), *rows, (upload(table),), rotations)
    return Chunk(slice(first, first + len(positions)), batch)


def _pages(span: Span) -> int:
    return ceil_div(span.size, PAGE_TOKENS)
