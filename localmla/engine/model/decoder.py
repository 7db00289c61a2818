"""The one decoder: every family is a choice of the data in it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from localmla.checkpoint.architecture import Architecture
from localmla.engine.kernels.batch import Batch
from localmla.engine.kernels.interface import Kernels
from localmla.engine.kernels.weights import Norm, Routing
from localmla.engine.model.layer import Layer
from localmla.engine.model.mixers.mixer import Cache
from localmla.engine.model.residual import Residual
from localmla.engine.model.rope import RopeTables
from localmla.formats.matrix import Matrix


class Offloader(Protocol):
    """Serves the experts that a layer's device lacks, while that device runs the others."""

    def start(self, layer: int, x: Tensor, routing: Routing) -> Routing | None:
        """Returns the routing for the device's own kernels, or None if it serves every pick."""

    def finish(self, layer: int, residual: Tensor) -> None:
        """Adds its experts' results to `residual`, which need not be the `x` that they read."""


class Visit(NamedTuple):
    """One pass through a layer."""

    number: int  # the layer's
    layer: Layer
    caches: slice  # of the flat list that `Architecture.cache_specs` describes


@dataclass(frozen=True)
class Decoder:
    architecture: Architecture
    embedding: Matrix
    layers: tuple[Layer, ...]
    final_norm: Norm  # with the logits' scale folded in
    head: Matrix
    rope_tables: RopeTables

    @cached_property
    def visits(self) -> tuple[Visit, ...]:
        visits, first = [], 0
        for number in self.architecture.visits:
            layer = self.layers[number]
            visits.append(Visit(number, layer, slice(first, first + len(layer.spec.mixer.caches))))
            first = visits[-1].caches.stop
        return tuple(visits)

    @property
    def cache_devices(self) -> list[torch.device]:
        """Where each cache of `Architecture.cache_specs` must be: with its layer."""
        return [visit.layer.device for visit in self.visits for _ in visit.layer.spec.mixer.caches]

    @property
    def distinct_visits(self) -> list[int]:
        """The first visit to each kind of layer. Between them they launch every kernel."""
        numbered = reversed(list(enumerate(self.visits)))
        return sorted({visit.layer.kind: index for index, visit in numbered}.values())

    def embed(self, kernels: Kernels, tokens: Tensor) -> Tensor:
        """The residual stream before the first layer, `[tokens, hidden]`."""
        return kernels.embed(self.embedding, tokens, self.architecture.embedding_scale)

    def run_layers(
        self,
        kernels: Kernels,
        x: Tensor,
        batch: Batch,
        caches: Sequence[Cache],
        visits: Iterable[int],
        on_routing: Callable[[Routing, Batch], Routing],
        offloader: Offloader | None,
    ) -> None:
        """Takes the residual stream `x` through some of `self.visits`, in place."""
        residual = Residual(x)
        for index in visits:
            number, layer, cache_range = self.visits[index]
            layer.add_mixer(kernels, residual, caches[cache_range], batch)
            if routing := layer.route(kernels, residual, batch):
                routing = on_routing(routing, batch)
            if offloader and routing:
                residual.add(_add_offloaded_mlp, kernels, layer, number, routing, offloader)
            else:
                layer.add_mlp(kernels, residual, routing)

    def logits(self, kernels: Kernels, x: Tensor) -> Tensor:
        logits = kernels.project(x, self.head, self.final_norm)
        if limit := self.architecture.logit_cap:
            kernels.cap(logits, limit)
        return logits


def _add_offloaded_mlp(
    x: Tensor, kernels: Kernels, layer: Layer, number: int, routing: Routing, offloader: Offloader
) -> None:
    own = offloader.start(number, x, routing)
    if layer.post_norms:
        parts = layer.mlp_parts(kernels, x, own)
        offloader.finish(number, parts[1])
        layer.join_mlp(kernels, Residual(x), parts)
    else:
        kernels.add_feed_forward(x, layer.feed_forward, own)
        offloader.finish(number, x)
