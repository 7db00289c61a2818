"""Runs passages through a model of which only one layer is in memory at a time."""

import bisect
import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from localmla.checkpoint.cache_specs import PAGE_TOKENS, CacheSpec, PagedSpec
from localmla.checkpoint.inventory import Inventory, MlpEntries
from localmla.checkpoint.layouts import mlp_layouts
from localmla.checkpoint.reader import WeightSource
from localmla.engine.cache.pages import PagedCache
from localmla.engine.cache.state import StateCache
from localmla.engine.kernels.batch import Batch, Span
from localmla.engine.kernels.weights import FeedForward, Mlps, Routing
from localmla.engine.model.decoder import Decoder
from localmla.engine.model.layer import ApartLayer, LatentLayer
from localmla.engine.model.loading import Loader, open_ngram_table
from localmla.engine.model.matrices import load_mlps
from localmla.engine.model.mixers.mixer import Cache
from localmla.engine.model.ngram_table import row_numbers
from localmla.engine.model.residual import Residual
from localmla.engine.model.rope import RopeTables
from localmla.engine.planning.footprint import Footprint
from localmla.errors import ModelError
from localmla.formats.matrix import is_finite
from localmla.platform.allocation import Arena
from localmla.quant.backends import Backend
from localmla.quant.passages import Passage
from localmla.sizes import GIB, ceil_div

_CHUNK_TOKENS = {"cpu": 2048, "cuda": 4096}
_MOST_PAGES = 512  # of a chunk of short passages, which each take a whole one
_EXPERT_BYTES = 1 * GIB  # in memory at a time
_ZERO_STATE, _UNREAD_STATE = 0, 1  # state slots: a passage runs whole, so none is continued


class Chunk(NamedTuple):
    """Whole passages that run as one batch."""

    rows: slice
    batch: Batch


class Walk:
    """Holds every token's residual. Its rows follow `passages`, which are sorted by length.

    Each chunk has a stream. A plain one is a view of `residual`. Of any other, `residual` holds
    the mix that the MLP reads.
    """

    def __init__(
        self,
        source: WeightSource,
        passages: Sequence[Passage],
        backend: Backend,
        token_ids: Sequence[int] | None = None,
    ) -> None:
        """If the source numbers its tokens anew, `token_ids` has the model's id of each."""
        self.source, self.backend = source, backend
        self.footprint = Footprint.of(source.architecture, source.format)
        self.passages = sorted(passages, key=len)  # a batch has its shortest span first
        self.rope_tables = RopeTables(len(self.passages[-1]))
        self.chunks = list(_chunks(self.passages, backend.device))
        tokens = [token for passage in self.passages for token in passage]
        ids = torch.tensor(tokens, dtype=torch.int32, device=backend.device)
        outer, kernels = load_outer(source, backend.device), backend.kernels()
        self.streams = [outer.start(kernels, ids[rows]) for rows, _ in self.chunks]
        self.residual = torch.cat([stream.read() for stream in self.streams])
        self._token_ids = token_ids or range(source.architecture.vocabulary)
        self.is_plain = not (outer.summing or source.architecture.streams)
        if self.is_plain:
            self.streams = [Residual(self.residual[rows]) for rows, _ in self.chunks]

    def fork(self) -> "Walk":
        """One that goes on from here, and leaves this one where it is."""
        fork = copy.copy(self)
        fork.residual, fork.streams = copy.deepcopy((self.residual, self.streams))
        return fork

    @property
    def openings(self) -> int:
        """How many of the first rows are passages of one token. See `openings.py`."""
        return bisect.bisect(self.passages, 1, key=len)

    def run_layer(self, number: int) -> None:
        visit = LayerVisit(self, number)
        visit.run_mixer()
        visit.run_mlps(visit.route())

    def hidden(self) -> Tensor:
        """What the head takes, after the last layer."""
        if self.is_plain:
            return self.residual
        outer, kernels = load_outer(self.source, self.backend.device), self.backend.kernels()
        return torch.cat([outer.merged(kernels, outer.end(kernels, s)) for s in self.streams])

    def with_ngrams(self) -> Iterator[Batch]:
        """Each chunk's batch, with its rows of the n-gram table."""
        table, passages = open_ngram_table(self.source), iter(self.passages)
        assert table
        for _, batch in self.chunks:
            some = ([self._token_ids[token] for token in next(passages)] for _ in batch.spans)
            rows = table.read(np.concatenate([row_numbers(table.spec, ids) for ids in some]))
            yield replace(batch, ngrams=torch.from_numpy(rows).to(self.backend.device))

    def each_chunk(self) -> Iterator[tuple[slice, Batch, Residual]]:
        for (rows, batch), stream in zip(self.chunks, self.streams, strict=True):
            yield rows, batch, stream

    def new_cache(self, spec: CacheSpec) -> Cache:
        """Large enough for any one chunk."""
        device, _, cache_type = self.backend
        if not isinstance(spec, PagedSpec):
            return StateCache.create(spec, _UNREAD_STATE + 1, device)
        pages = max(sum(map(_pages, batch.spans)) for _, batch in self.chunks)
        return PagedCache.create(spec, pages, cache_type, device)


class LayerVisit:
    """Call `run_mixer`, `route` and `run_mlps`, which is `run_experts` in batches and `finish`."""

    def __init__(self, walk: Walk, number: int) -> None:
        self.walk, self.number, self.kernels = walk, number, walk.backend.kernels()
        self.inventory = inventory = Inventory(walk.source.architecture)
        self.experts, self.dense = inventory.experts(number), inventory.dense_mlp(number)
        arena = Arena(walk.footprint.layer_bytes[number], walk.backend.device)
        loader = Loader(walk.source, arena, arena, resident=0, offloaded=0)
        self.layer = loader.layer(number, walk.rope_tables)
        self._caches = list(map(walk.new_cache, inventory.architecture.caches_of(self.layer.spec)))
        self.expert_inputs = walk.residual  # or their projection, once the mixer has run
        planes = (2,) if isinstance(self.layer, ApartLayer) else ()  # the dense MLP's, the experts'
        width = walk.source.architecture.expert_input if self._is_latent else walk.residual.shape[1]
        self._mlp_outputs = walk.residual.new_zeros(*planes, len(walk.residual), width)

    @property
    def _is_latent(self) -> bool:
        return isinstance(self.layer, LatentLayer)

    @property
    def dense_block(self) -> FeedForward:
        """The one that holds the MLP which every token takes."""
        return self.layer.shared if isinstance(self.layer, LatentLayer) else self.layer.feed_forward

    def run_mixer(self, listen: Callable[[dict[str, Tensor]], None] | None = None) -> None:
        """For each chunk, `listen` gets what each of the mixer's matrices multiplies, by name."""
        walk, layer, kernels = self.walk, self.layer, self.kernels
        batches = walk.with_ngrams() if layer.spec.ngrams else (batch for _, batch in walk.chunks)
        for (rows, _, stream), batch in zip(walk.each_chunk(), batches, strict=True):
            layer.enter(kernels, stream, self._caches, batch)
            inputs = {}
            if listen:
                inputs = layer.mixer.matrix_inputs(kernels, layer.mixer_input(kernels, stream))
            inputs[layer.spec.mixer.output] = layer.add_mixer(kernels, stream, self._caches, batch)
            if not walk.is_plain:
                walk.residual[rows] = stream.read()
            if listen:
                listen(inputs)
        self._check_finite()
        if self._is_latent:
            self.expert_inputs = torch.cat([layer.expert_input(kernels, s) for s in walk.streams])

    def route(self) -> Routing | None:
        if not self.layer.router:
            return None
        parts = [self.layer.route(self.kernels, s, batch) for _, batch, s in self.walk.each_chunk()]
        return Routing(*map(torch.cat, zip(*parts, strict=True)))

    def run_mlps(self, routing: Routing | None) -> None:
        walk = self.walk
        if routing:
            most = _EXPERT_BYTES // walk.footprint.one_expert_bytes
            for held in in_batches(range(len(self.experts)), most):
                self.run_experts(walk.source, held, routing)
        self.finish(walk.source)

    def run_experts(self, source: WeightSource, held: range, routing: Routing) -> None:
        experts = self._load(source, self.experts, held)
        block = replace(self.layer.feed_forward, dense=None, dense_gate=None, experts=experts)
        self._run_mlps(block, routing)

    def finish(self, source: WeightSource) -> None:
        """Runs the MLP that every token takes, as `source` has it, and ends the layer."""
        layer, kernels = self.layer, self.walk.backend.kernels()
        if self.dense:
            dense = self._load(source, [self.dense], range(1))
            block = replace(self.dense_block, dense=dense, experts=None, biases=None)
            if isinstance(layer, LatentLayer):  # which runs it as it joins the experts
                layer = replace(layer, shared=block)
            else:
                self._run_mlps(block, None)
        if isinstance(layer, ApartLayer):
            for rows, batch, stream in self.walk.each_chunk():
                parts = self._mlp_outputs[:, rows].contiguous()
                layer.join_mlp(kernels, stream, parts, self._caches, batch)
        else:
            self.walk.residual += self._mlp_outputs
        self._check_finite()

    def _check_finite(self) -> None:
        if not is_finite(self.walk.residual):
            raise ModelError(
                f"Layer {self.number} gives NaN or infinite numbers, so its weights are damaged. "
                "Download the model again."
            )

    def _load(self, source: WeightSource, every: list[MlpEntries], held: range) -> Mlps:
        nbytes = len(held) * mlp_layouts(every, source.format).slot_bytes
        arena = Arena(nbytes, self.walk.backend.device)
        return load_mlps(source, every, held, arena, arena.device)

    def _run_mlps(self, block: FeedForward, routing: Routing | None) -> None:
        """Their outputs are summed apart, so that all MLPs of the layer read the same input."""
        kernels = self.walk.backend.kernels()
        for rows, _ in self.walk.chunks:
            x = self.expert_inputs[rows]
            picks = Routing(routing.experts[rows], routing.weights[rows]) if routing else None
            if isinstance(self.layer, ApartLayer):
                self._mlp_outputs[:, rows] += kernels.feed_forward(x, block, picks)
            else:
                kernels.add_feed_forward(total := x.clone(), block, picks)
                self._mlp_outputs[rows] += total.sub_(x)


def load_outer(source: WeightSource, device: torch.device) -> Decoder:
    arena = Arena(Footprint.of(source.architecture, source.format).outer_bytes, device)
    return Loader(source, arena, arena, resident=0).outer()


def in_batches(numbers: range, most: int) -> list[range]:
    """Batches of about equal size, none larger than `most`."""
    size = ceil_div(len(numbers), ceil_div(len(numbers), max(1, most)))
    return [numbers[first : first + size] for first in range(0, len(numbers), size)]


def _chunks(passages: Sequence[Passage], device: torch.device) -> Iterator[Chunk]:
    spans: list[Span] = []
    first, room, pages_left = 0, 0, 0
    for passage in passages:
        pages = ceil_div(len(passage), PAGE_TOKENS)
        # A lone token takes no more work for its page, and a few would not repay a layer's reading.
        work = pages if len(passage) > 1 else 0
        if work > room or pages > pages_left:
            if spans:
                yield _chunk(first, spans, device)
                first += spans[-1].rows.stop
            spans, room = [], _CHUNK_TOKENS[device.type] // PAGE_TOKENS
            pages_left = _MOST_PAGES
        spans.append(Span(spans[-1].rows.stop if spans else 0, len(passage), len(spans), 0))
        room, pages_left = room - work, pages_left - pages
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
