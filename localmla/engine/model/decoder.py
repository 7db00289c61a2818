"""The one decoder: every family is a choice of the data in it."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from localmla.checkpoint.architecture import Architecture
from localmla.engine.cache.pages import PagedCache
from localmla.engine.kernels.batch import Batch
from localmla.engine.kernels.interface import Kernels
from localmla.engine.kernels.weights import (
    FeedForward,
    GroupedHeads,
    LatentHeads,
    Mlps,
    Norm,
    Router,
    Routing,
)
from localmla.formats.matrix import Matrix


class Attention(Protocol):
    def __call__(self, kernels: Kernels, x: Tensor, cache: PagedCache, batch: Batch) -> Tensor:
        """All heads' outputs for the residual `x`, whose keys go into the cache."""


@dataclass(frozen=True)
class LatentBlock:
    norm: Norm
    inputs: Matrix  # the rows of the query, or of its low-rank form, then latent and key
    query_up: tuple[Matrix, Norm] | None
    heads: LatentHeads

    def __call__(self, kernels: Kernels, x: Tensor, cache: PagedCache, batch: Batch) -> Tensor:
        projected = kernels.project(x, self.inputs, self.norm)
        split = projected.shape[1] - sum(self.heads.spec.cache_parts)
        queries, latents = projected[:, :split], projected[:, split:]
        if self.query_up:
            queries = kernels.project(queries, *self.query_up)
        return kernels.latent_attention(queries, latents, self.heads, cache, batch)


@dataclass(frozen=True)
class GroupedBlock:
    norm: Norm
    inputs: Matrix  # the rows of queries, keys and values
    heads: GroupedHeads

    def __call__(self, kernels: Kernels, x: Tensor, cache: PagedCache, batch: Batch) -> Tensor:
        qkv = kernels.project(x, self.inputs, self.norm)
        return kernels.grouped_attention(qkv, self.heads, cache, batch)


@dataclass(frozen=True)
class Layer:
    attention: Attention
    attention_output: Matrix
    router: Router | None
    feed_forward: FeedForward
    offloaded: Mlps | None  # the experts in RAM, when the rest is on a GPU

    @property
    def kind(self) -> Hashable:
        """Layers of one kind launch the same kernels."""
        mlps = self.feed_forward.dense, self.feed_forward.experts
        return self.attention_output.layout, *(own and (own.gate_up, own.down) for own in mlps)


class Offloader(Protocol):
    """Serves the experts that the main device lacks, while that runs the others."""

    def start(self, layer: int, x: Tensor, routing: Routing) -> Routing | None:
        """Returns the routing for the main device's kernels, or None if it serves every pick."""

    def finish(self, layer: int, residual: Tensor) -> None: ...


@dataclass(frozen=True)
class Decoder:
    architecture: Architecture
    embedding: Matrix
    layers: tuple[Layer, ...]
    final_norm: Norm  # with the logits' scale folded in
    head: Matrix

    def embed(self, kernels: Kernels, tokens: Tensor) -> Tensor:
        """The residual, `[tokens, hidden]`."""
        return kernels.embed(self.embedding, tokens, self.architecture.embedding_scale)

    def run_layers(
        self,
        kernels: Kernels,
        x: Tensor,
        batch: Batch,
        caches: Sequence[PagedCache],
        numbers: Sequence[int],
        on_routing: Callable[[Routing, Batch], Routing],
        offloader: Offloader | None,
    ) -> None:
        for number in numbers:
            layer = self.layers[number]
            heads = layer.attention(kernels, x, caches[number], batch)
            kernels.add_projection(
                x, heads, layer.attention_output, self.architecture.residual_scale
            )
            block, routing = layer.feed_forward, None
            if layer.router:
                routing = on_routing(kernels.route(x, block.norm, layer.router, batch), batch)
            if offloader and routing:
                kernels.add_feed_forward(x, block, offloader.start(number, x, routing))
                offloader.finish(number, x)
            else:
                kernels.add_feed_forward(x, block, routing)

    def logits(self, kernels: Kernels, x: Tensor) -> Tensor:
        return kernels.project(x, self.head, self.final_norm)
