"""The one decoder: every family is a choice of the data in it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from localmla.checkpoint.architecture import Architecture
from localmla.engine.kernels.batch import Batch
from localmla.engine.kernels.interface import Kernels
from localmla.engine.kernels.weights import Norm, Routing
from localmla.engine.model.layer import Layer
from localmla.engine.model.mixers.mixer import Cache
from localmla.engine.model.ngram_table import NgramTable
from localmla.engine.model.residual import BlockSums, Residual, Streams
from localmla.engine.model.rope import RopeTables
from localmla.engine.model.stream_layer import StreamMix
from localmla.formats.matrix import Matrix


class Offloader(Protocol):
    """Serves the experts that a layer's device lacks, while that device runs the others.

    `visit` is a place in `Decoder.visits`.
    """

    def start(self, visit: int, x: Tensor, routing: Routing) -> Routing | None:
        """Returns the routing for the device's own kernels, or None if it serves every pick."""

    def finish(self, visit: int, residual: Tensor) -> None:
        """Adds its experts' results to `residual`, which need not be the `x` that they read."""


class Visit(NamedTuple):
    """One pass through a layer."""

    place: int  # in `Decoder.visits`
    number: int  # the layer's
    layer: Layer
    caches: slice  # of the flat list that `Architecture.cache_specs` describes


class OuterSumming(NamedTuple):
    """What a model whose residual is a list of block sums has outside its layers."""

    embedding_norm: Norm
    query: Tensor  # [1, hidden], of the last sums


@dataclass(frozen=True)
class Decoder:
    architecture: Architecture
    embedding: Matrix
    layers: tuple[Layer, ...]
    final_norm: Norm  # with the logits' scale folded in
    head: Matrix
    rope_tables: RopeTables
    summing: OuterSumming | None = None
    last_mix: StreamMix | None = None  # of the streams, for the head
    ngram_table: NgramTable | None = None

    @cached_property
    def visits(self) -> tuple[Visit, ...]:
        visits, first = [], 0
        for place, number in enumerate(self.architecture.visits):
            layer = self.layers[number]
            caches = slice(first, first := first + len(self.architecture.caches_of(layer.spec)))
            visits.append(Visit(place, number, layer, caches))
        return tuple(visits)

    @property
    def device(self) -> torch.device:
        """On which it runs. Some of its matrices may lie in RAM, but no norm does."""
        return self.final_norm.weight.device

    @property
    def distinct_visits(self) -> list[int]:
        """The first visit to each kind of layer. Between them they launch every kernel."""
        if self.summing:  # what a layer launches then depends on the visits before it
            return list(range(len(self.visits)))
        numbered = reversed(list(enumerate(self.visits)))
        return sorted({visit.layer.kind: index for index, visit in numbered}.values())

    @property
    def visits_before_ngrams(self) -> range:
        """Those that can run while the n-gram table's rows are read. With no table, none."""
        return range(self.architecture.ngram_layer or 0)

    def embed(self, kernels: Kernels, tokens: Tensor) -> Tensor:
        return kernels.embed(self.embedding, tokens, self.architecture.embedding_scale)

    def start(self, kernels: Kernels, tokens: Tensor) -> Residual:
        """The residual stream before the first layer."""
        x = self.embed(kernels, tokens)
        if self.summing:
            return BlockSums(kernels.normalize(x, self.summing.embedding_norm))
        if streams := self.architecture.streams:
            return Streams(kernels.repeat(x, streams.count), x, tokens)
        return Residual(x)

    def end(self, kernels: Kernels, residual: Residual) -> Tensor:
        """What `logits` takes, `[tokens, residual width]`."""
        if isinstance(residual, Streams):
            return residual.streams
        if self.summing and isinstance(residual, BlockSums):
            return kernels.mix_sums(residual.sums, self.summing.query)[0]
        return residual.read()

    def run_layers(
        self,
        kernels: Kernels,
        residual: Residual,
        batch: Batch,
        caches: Sequence[Cache],
        visits: Iterable[int],
        on_routing: Callable[[Routing, Batch], Routing],
        offloader: Offloader | None,
        is_read: bool = True,
    ) -> None:
        """Takes the residual stream through some of `self.visits`, in place.

        Unless it `is_read` after the last layer, that one's MLPs are left out.
        """
        for index in visits:
            visit = self.visits[index]
            layer = visit.layer
            layer.enter(kernels, residual, caches[visit.caches], batch)
            layer.add_mixer(kernels, residual, caches[visit.caches], batch)
            if routing := layer.route(kernels, residual, batch):
                routing = on_routing(routing, batch)
            is_needed = is_read or visit is not self.visits[-1] or layer.mlps_keep_state
            if layer.spec.mlp.exists and is_needed:
                add_mlps(kernels, visit, residual, routing, offloader, caches[visit.caches], batch)

    def logits(self, kernels: Kernels, x: Tensor) -> Tensor:
        return self.head_logits(kernels, self.merged(kernels, x))

    def merged(self, kernels: Kernels, x: Tensor) -> Tensor:
        """The input of the final norm, `[tokens, hidden]`."""
        return self.last_mix.read(kernels, x)[0] if self.last_mix else x

    def head_logits(self, kernels: Kernels, x: Tensor) -> Tensor:
        logits = kernels.project(x, self.head, self.final_norm)
        if limit := self.architecture.logit_cap:
            kernels.cap(logits, limit)
        return logits


def add_mlps(
    kernels: Kernels,
    visit: Visit,
    residual: Residual,
    routing: Routing | None,
    offloader: Offloader | None,
    caches: Sequence[Cache],
    batch: Batch,
) -> None:
    """The second half of a visit, with the experts that `offloader` serves."""
    x, add_offloaded = visit.layer.expert_input(kernels, residual), None
    if offloader and routing:
        routing = offloader.start(visit.place, x, routing)
        add_offloaded = partial(offloader.finish, visit.place)
    visit.layer.add_mlps(kernels, residual, x, routing, add_offloaded, caches, batch)
