"""One layer: a token mixer, then an MLP. Inference, calibration and `eval` all run this code."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from localmla.checkpoint.architecture import LayerSpec
from localmla.engine.kernels.batch import Batch
from localmla.engine.kernels.interface import Kernels
from localmla.engine.kernels.weights import FeedForward, Mlps, Norm, PostNorms, Router, Routing
from localmla.engine.model.mixers.mixer import Cache, Mixer
from localmla.engine.model.residual import Residual
from localmla.formats.matrix import Matrix


@dataclass(frozen=True)
class Layer:
    """Its kernels add each result straight to the residual."""

    spec: LayerSpec
    mixer: Mixer
    router: Router | None
    feed_forward: FeedForward
    offloaded: Mlps | None  # the experts in RAM, when the rest of the layer is on a GPU
    kind: Hashable  # layers of one kind launch the same kernels
    router_norm: Norm | None

    mlps_keep_state: ClassVar[bool] = False  # if so, they run even where nothing reads the result

    def enter(
        self, kernels: Kernels, residual: Residual, caches: Sequence[Cache], batch: Batch
    ) -> None:
        """Once in each visit, before anything else."""

    def mixer_input(self, kernels: Kernels, residual: Residual) -> Tensor:
        return residual.read()

    def add_mixer(
        self, kernels: Kernels, residual: Residual, caches: Sequence[Cache], batch: Batch
    ) -> Tensor:
        """Returns the input of the mixer's output matrix, which calibration needs."""
        own = caches[: len(self.spec.mixer.caches)]
        mixed = self.mixer(kernels, self.mixer_input(kernels, residual), own, batch)
        self._join_mixer(kernels, residual, mixed, caches, batch)
        return mixed

    def route(self, kernels: Kernels, residual: Residual, batch: Batch) -> Routing | None:
        if not self.router:
            return None
        assert self.router_norm
        tokens = residual.tokens if self.spec.mlp.hashed else None
        return kernels.route(residual.read(), self.router_norm, self.router, batch, tokens)

    def expert_input(self, kernels: Kernels, residual: Residual) -> Tensor:
        """What `feed_forward` reads, and so do experts that are held elsewhere."""
        return residual.read()

    def add_mlps(
        self,
        kernels: Kernels,
        residual: Residual,
        x: Tensor,
        routing: Routing | None,
        add_offloaded: Callable[[Tensor], None] | None,
        caches: Sequence[Cache],
        batch: Batch,
    ) -> None:
        """`x` is the `expert_input`. `add_offloaded` adds the experts from elsewhere to a sum."""
        residual.add(kernels.add_feed_forward, self.feed_forward, routing)
        if add_offloaded:
            add_offloaded(x)

    def _join_mixer(
        self,
        kernels: Kernels,
        residual: Residual,
        mixed: Tensor,
        caches: Sequence[Cache],
        batch: Batch,
    ) -> None:
        mixer, scale = self.mixer, self.spec.residual_scale
        residual.add(kernels.add_projection, mixed, mixer.output, scale)
        if mixer.output_bias is not None:
            residual.add(kernels.add_bias, mixer.output_bias, scale)


@dataclass(frozen=True)
class ApartLayer(Layer, ABC):
    """Its MLPs' results wait apart until those from elsewhere have come."""

    def add_mlps(
        self,
        kernels: Kernels,
        residual: Residual,
        x: Tensor,
        routing: Routing | None,
        add_offloaded: Callable[[Tensor], None] | None,
        caches: Sequence[Cache],
        batch: Batch,
    ) -> None:
        parts = kernels.feed_forward(x, self.feed_forward, routing)
        if add_offloaded:
            add_offloaded(parts[1])
        self.join_mlp(kernels, residual, parts, caches, batch)

    @abstractmethod
    def join_mlp(
        self,
        kernels: Kernels,
        residual: Residual,
        parts: Tensor,
        caches: Sequence[Cache],
        batch: Batch,
    ) -> None: ...

    def _mixer_output(self, kernels: Kernels, mixed: Tensor) -> Tensor:
        output = kernels.project(mixed, self.mixer.output, None)
        if self.mixer.output_bias is not None:
            kernels.add_bias(output, self.mixer.output_bias, 1.0)
        return output


@dataclass(frozen=True)
class PostNormLayer(ApartLayer):
    after_mixer: PostNorms
    after_mlp: PostNorms

    def join_mlp(
        self,
        kernels: Kernels,
        residual: Residual,
        parts: Tensor,
        caches: Sequence[Cache],
        batch: Batch,
    ) -> None:
        outputs = parts.unbind() if self.router else [parts[0]]
        residual.add(kernels.add_normed, outputs, self.after_mlp)

    def _join_mixer(
        self,
        kernels: Kernels,
        residual: Residual,
        mixed: Tensor,
        caches: Sequence[Cache],
        batch: Batch,
    ) -> None:
        residual.add(kernels.add_normed, [self._mixer_output(kernels, mixed)], self.after_mixer)


@dataclass(frozen=True)
class LatentLayer(ApartLayer):
    """`feed_forward` has only the routed experts, which work between two projections."""

    shared: FeedForward
    to_latent: Matrix
    from_latent: Matrix

    def expert_input(self, kernels: Kernels, residual: Residual) -> Tensor:
        return kernels.project(residual.read(), self.to_latent, self.shared.norm)

    def join_mlp(
        self,
        kernels: Kernels,
        residual: Residual,
        parts: Tensor,
        caches: Sequence[Cache],
        batch: Batch,
    ) -> None:
        residual.add(kernels.add_feed_forward, self.shared, None)
        residual.add(kernels.add_projection, parts[1], self.from_latent, 1.0)
