"""One layer: a token mixer, then an MLP. Inference, calibration and `eval` all run this code."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from localmla.checkpoint.architecture import LayerSpec
from localmla.engine.kernels.batch import Batch
from localmla.engine.kernels.interface import Kernels
from localmla.engine.kernels.weights import FeedForward, Mlps, Norm, PostNorms, Router, Routing
from localmla.engine.model.mixers.mixer import Cache, Mixer
from localmla.engine.model.residual import Residual


class LayerPostNorms(NamedTuple):
    mixer: PostNorms
    mlp: PostNorms


@dataclass(frozen=True)
class Layer:
    spec: LayerSpec
    mixer: Mixer
    router: Router | None
    feed_forward: FeedForward
    offloaded: Mlps | None  # the experts in RAM, when the rest of the layer is on a GPU
    kind: Hashable  # layers of one kind launch the same kernels
    router_norm: Norm
    post_norms: LayerPostNorms | None

    @property
    def device(self) -> torch.device:
        return self.mixer.output.codes.device

    def add_mixer(
        self, kernels: Kernels, residual: Residual, caches: Sequence[Cache], batch: Batch
    ) -> Tensor:
        """Returns the input of the mixer's output matrix, which calibration needs."""
        mixer, scale = self.mixer, self.spec.residual_scale
        mixed = mixer(kernels, residual.read(), caches, batch)
        if self.post_norms:
            output = kernels.project(mixed, mixer.output, None)
            if mixer.output_bias is not None:
                kernels.add_bias(output, mixer.output_bias, 1.0)
            residual.add(kernels.add_normed, [output], self.post_norms.mixer)
        else:
            residual.add(_add_output, kernels, mixer, mixed, scale)
        return mixed

    def route(self, kernels: Kernels, residual: Residual, batch: Batch) -> Routing | None:
        if not self.router:
            return None
        return kernels.route(residual.read(), self.router_norm, self.router, batch)

    def add_mlp(self, kernels: Kernels, residual: Residual, routing: Routing | None) -> None:
        """Adds the MLPs that `feed_forward` holds, and leaves out experts that are elsewhere."""
        if self.post_norms:
            self.join_mlp(kernels, residual, self.mlp_parts(kernels, residual.read(), routing))
        else:
            residual.add(kernels.add_feed_forward, self.feed_forward, routing)

    def mlp_parts(self, kernels: Kernels, x: Tensor, routing: Routing | None) -> Tensor:
        """With post-norms, the results wait apart until the experts from elsewhere have joined."""
        return kernels.feed_forward(x, self.feed_forward, routing)

    def join_mlp(self, kernels: Kernels, residual: Residual, parts: Tensor) -> None:
        assert self.post_norms
        outputs = parts.unbind() if self.router else [parts[0]]
        residual.add(kernels.add_normed, outputs, self.post_norms.mlp)


def _add_output(x: Tensor, kernels: Kernels, mixer: Mixer, mixed: Tensor, scale: float) -> None:
    kernels.add_projection(x, mixed, mixer.output, scale)
    if mixer.output_bias is not None:
        kernels.add_bias(x, mixer.output_bias, scale)
