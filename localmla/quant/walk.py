"""Runs passages through a model of which only one layer is in memory at a time."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Concatenate, NamedTuple, ParamSpec

import torch
from torch import Tensor

from localmla.checkpoint.cache_specs import PAGE_TOKENS, CacheSpec, PagedSpec
from localmla.checkpoint.inventory import Inventory, MlpEntries
from localmla.checkpoint.layouts import mlp_layouts
from localmla.checkpoint.reader import WeightSource
from localmla.engine.cache.pages import PagedCache
from localmla.engine.cache.state import StateCache
from localmla.engine.kernels.batch import Batch, Span
from localmla.engine.kernels.weights import Routing
from localmla.engine.model.decoder import Decoder
from localmla.engine.model.layer import ApartLayer
from localmla.engine.model.loading import Loader
from localmla.engine.model.matrices import load_mlps
from localmla.engine.model.mixers.mixer import Cache
from localmla.engine.model.residual import Residual
from localmla.engine.model.rope import RopeTables
from localmla.engine.planning.footprint import Footprint
from localmla.errors import ModelError
from localmla.formats.matrix import is_finite
from localmla.platform.allocation import Arena
from localmla.quant.backends import Backend
from localmla.quant.passages import Passage
from localmla.sizes import GIB, ceil_div

P = ParamSpec("P")

_CHUNK_TOKENS = {"cpu": 2048, "cuda": 4096}
_EXPERT_BYTES = 1 * GIB  # in memory at a time
_ZERO_STATE, _UNREAD_STATE = 0, 1  # state slots: a passage runs whole, so none is continued


class Chunk(NamedTuple):
    """Whole passages that run as one batch."""

    rows: slice
    batch: Batch


class Walk:
    """Holds every token's residual. Its rows follow `passages`, which are sorted by length."""

    def __init__(self, source: WeightSource, passages: Sequence[Passage], backend: Backend) -> None:
        self.source, self.backend = source, backend
        self.footprint = Footprint.of(source.architecture, source.format)
        self.passages = sorted(passages, key=len)  # a batch has its shortest span first
        self.rope_tables = RopeTables(len(self.passages[-1]))
        self.chunks = list(_chunks(self.passages, backend.device))
        tokens = [token for passage in self.passages for token in passage]
        ids = torch.tensor(tokens, dtype=torch.int32, device=backend.device)
        outer, kernels = load_outer(source, backend.device), backend.kernels()
        self.residual = torch.cat([outer.embed(kernels, ids[rows]) for rows, _ in self.chunks])

    def run_layer(self, number: int) -> None:
        visit = LayerVisit(self, number)
        visit.run_mixer()
        routing, experts = visit.route(), range(len(visit.experts))
        if routing:
            for held in in_batches(experts, _EXPERT_BYTES // self.footprint.one_expert_bytes):
                visit.run_experts(self.source, held, routing)
        visit.finish(self.source)

    def new_cache(self, spec: CacheSpec) -> Cache:
        """Large enough for any one chunk."""
        device, _, cache_type = self.backend
        if not isinstance(spec, PagedSpec):
            return StateCache.create(spec, _UNREAD_STATE + 1, device)
        pages = max(sum(map(_pages, batch.spans)) for _, batch in self.chunks)
        return PagedCache.create(spec, pages, cache_type, device)


class LayerVisit:
    """Call `run_mixer`, `route`, `run_experts` for each batch of experts, and `finish`."""

    def __init__(self, walk: Walk, number: int) -> None:
        self.walk, self.number, self.kernels = walk, number, walk.backend.kernels()
        self.inventory = inventory = Inventory(walk.source.architecture)
        self.experts, self.dense = inventory.experts(number), inventory.dense_mlp(number)
        arena = Arena(walk.footprint.layer_bytes[number], walk.backend.device)
        loader = Loader(walk.source, arena, arena, resident=0, offloaded=0)
        self.layer = loader.layer(number, walk.rope_tables)
        # With post-norms, the dense MLP's outputs and the experts' are kept apart.
        self._caches = [walk.new_cache(cache) for cache in self.layer.spec.mixer.caches]
        sums = (2,) if isinstance(self.layer, ApartLayer) else ()
        self._mlp_outputs = walk.residual.new_zeros(*sums, *walk.residual.shape)

    def run_mixer(self, listen: Callable[[dict[str, Tensor]], None] | None = None) -> None:
        """For each chunk, `listen` gets what each of the mixer's matrices multiplies, by name."""
        walk, layer, spec = self.walk, self.layer, self.layer.spec.mixer
        for rows, batch in walk.chunks:
            residual = Residual(walk.residual[rows])
            inputs = layer.mixer.matrix_inputs(self.kernels, residual.read()) if listen else {}
            inputs[spec.output] = layer.add_mixer(self.kernels, residual, self._caches, batch)
            if listen:
                listen(inputs)
        self._check_finite()

    def route(self) -> Routing | None:
        if not self.layer.router:
            return None
        parts = [
            self.layer.route(self.kernels, Residual(self.walk.residual[rows]), batch)
            for rows, batch in self.walk.chunks
        ]
        return Routing(*map(torch.cat, zip(*parts, strict=True)))

    def run_experts(self, source: WeightSource, held: range, routing: Routing) -> None:
        self._run_mlps(source, self.experts, held, routing)

    def finish(self, source: WeightSource) -> None:
        """Runs the MLP that every token takes, as `source` has it, and ends the layer."""
        if self.dense:
            self._run_mlps(source, [self.dense], range(1), None)
        if isinstance(self.layer, ApartLayer):
            for rows, batch in self.walk.chunks:
                parts = self._mlp_outputs[:, rows].contiguous()
                self.layer.join_mlp(
                    self.kernels, Residual(self.walk.residual[rows]), parts, self._caches, batch
                )
        else:
            self.walk.residual += self._mlp_outputs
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
        nbytes = len(held) * mlp_layouts(every, source.format).slot_bytes
        arena, kernels = Arena(nbytes, self.walk.backend.device), self.walk.backend.kernels()
        mlps = load_mlps(source, every, held, arena, arena.device)
        block = self.layer.feed_forward
        if routing:
            block = dataclasses.replace(block, dense=None, dense_gate=None, experts=mlps)
        else:
            block = dataclasses.replace(block, dense=mlps, experts=None, biases=None)
        layer = dataclasses.replace(self.layer, feed_forward=block)
        for rows, _ in self.walk.chunks:
            x = self.walk.residual[rows]
            picks = Routing(routing.experts[rows], routing.weights[rows]) if routing else None
            if isinstance(layer, ApartLayer):
                self._mlp_outputs[:, rows] += layer.mlp_parts(kernels, x, picks)
            else:
                layer.add_mlp(kernels, _DeferredResidual(x, self._mlp_outputs[rows]), picks)


class _DeferredResidual(Residual):
    """Sums the outputs apart, so that MLPs that run one after another all read the same input."""

    def __init__(self, x: Tensor, outputs: Tensor) -> None:
        super().__init__(x)
        self._outputs = outputs

    def add(
        self, kernel: Callable[Concatenate[Tensor, P], None], *args: P.args, **kwargs: P.kwargs
    ) -> None:
        kernel(total := self.x.clone(), *args, **kwargs)
        self._outputs += total.sub_(self.x)


def load_outer(source: WeightSource, device: torch.device) -> Decoder:
    arena = Arena(Footprint.of(source.architecture, source.format).outer_bytes, device)
    return Loader(source, arena, arena, resident=0).outer()


def in_batches(numbers: range, most: int) -> list[range]:
    """Batches of about equal size, none larger than `most`."""
    size = ceil_div(len(numbers), ceil_div(len(numbers), max(1, most)))
    return [numbers[first : first + size] for first in range(0, len(numbers), size)]


def _chunks(passages: Sequence[Passage], device: torch.device) -> Iterator[Chunk]:
    spans: list[Span] = []
    first, room = 0, 0
    for passage in passages:
        pages = ceil_div(len(passage), PAGE_TOKENS)
        if pages > room:
            if spans:
                yield _chunk(first, spans, device)
                first += spans[-1].rows.stop
            spans, room = [], _CHUNK_TOKENS[device.type] // PAGE_TOKENS
        spans.append(Span(spans[-1].rows.stop if spans else 0, len(passage), len(spans), 0))
        room -= pages
    yield _chunk(first, spans, device)


def _chunk(first: int, spans: Sequence[Span], device: torch.device) -> Chunk:
    def upload(numbers: Sequence[object]) -> Tensor:
        return torch.tensor(numbers, dtype=torch.int32, device=device)

    positions = [position for span in spans for position in range(span.size)]
    slots = [span.slot for span in spans for _ in range(span.size)]
    starts = itertools.accumulate(map(_pages, spans), initial=0)
    table = [
        [min(start + page, end - 1) for page in range(_pages(spans[-1]))]
        for start, end in itertools.pairwise(starts)
    ]
    reads, writes = (upload([slot] * len(slots)) for slot in (_ZERO_STATE, _UNREAD_STATE))
    batch = Batch(tuple(spans), upload(positions), upload(slots), reads, writes, (upload(table),))
    return Chunk(slice(first, first + len(positions)), batch)


def _pages(span: Span) -> int:
    return ceil_div(span.size, PAGE_TOKENS)
