"""A layer whose residual has several streams, as `checkpoint/streams.py` describes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from localmla.checkpoint.streams import GatedStreams, SinkhornStreams
from localmla.engine.cache.state import StateCache
from localmla.engine.kernels.batch import Batch
from localmla.engine.kernels.interface import Kernels
from localmla.engine.kernels.weights import NgramNorms, Norm, ShortConvolution, SinkhornMix
from localmla.engine.model.layer import ApartLayer
from localmla.engine.model.mixers.mixer import Cache
from localmla.engine.model.residual import Residual, Streams
from localmla.formats.matrix import Matrix, Projection


class GatedMix(NamedTuple):
    """How a sublayer, or the head, reads the streams."""

    spec: GatedStreams
    norm: Norm
    down: Projection  # to the low rank, and for a sublayer to a number for each stream
    up: Matrix

    def read(self, kernels: Kernels, streams: Tensor) -> tuple[Tensor, Tensor]:
        """The input, and the weights with which the result is to join the streams."""
        count = self.spec.count
        normed = kernels.normalize_streams(streams, self.norm, count)
        lowered = kernels.project(normed, self.down, None)
        low, weights = kernels.activate_low_rank(lowered, self.spec.rank, count)
        return kernels.mean_of_gated(normed, kernels.project(low, self.up, None), count), weights


class BalancedMix(NamedTuple):
    """The same for mHC."""

    weights: SinkhornMix

    @classmethod
    def of(cls, spec: SinkhornStreams, norm: Norm, tensors: Mapping[str, Tensor]) -> "BalancedMix":
        """With no `tensors`, it gives the streams' mean."""
        if not tensors:
            matrix = norm.weight.new_zeros(spec.count, len(norm.weight))
            return cls(
                SinkhornMix(spec, norm, matrix, (matrix[:, 0] + 1 / spec.count - spec.eps).logit())
            )
        sets = zip(
            tensors["fn"].tensor_split([spec.count, 2 * spec.count]), tensors["scale"], strict=False
        )
        matrix = torch.cat([rows * scale for rows, scale in sets])
        return cls(SinkhornMix(spec, norm, matrix, tensors["base"]))

    def read(self, kernels: Kernels, streams: Tensor) -> tuple[Tensor, Tensor]:
        return kernels.weigh_streams(streams, self.weights)


StreamMix = GatedMix | BalancedMix


class NgramWeights(NamedTuple):
    keys_and_value: Projection
    norms: NgramNorms
    convolution: ShortConvolution

    def add_to(self, kernels: Kernels, streams: Tensor, state: Cache, batch: Batch) -> None:
        assert isinstance(state, StateCache) and batch.ngrams is not None
        projected = kernels.project(batch.ngrams, self.keys_and_value, None)
        normed = kernels.gate_ngrams(streams, projected, self.norms)
        convolved = kernels.convolve(normed, self.convolution, state.tensors[0], batch, None)
        kernels.add_silu(streams, convolved)


@dataclass(frozen=True)
class StreamLayer(ApartLayer):
    before_mixer: StreamMix
    before_mlp: StreamMix
    ngrams: NgramWeights | None

    def enter(
        self, kernels: Kernels, residual: Residual, caches: Sequence[Cache], batch: Batch
    ) -> None:
        assert isinstance(residual, Streams)
        if self.ngrams:
            self.ngrams.add_to(kernels, residual.streams, caches[-1], batch)
        residual.x, residual.weights = self.before_mixer.read(kernels, residual.streams)

    def join_mlp(
        self,
        kernels: Kernels,
        residual: Residual,
        parts: Tensor,
        caches: Sequence[Cache],
        batch: Batch,
    ) -> None:
        assert isinstance(residual, Streams)
        residual.join(kernels, parts.unbind())

    def _join_mixer(
        self,
        kernels: Kernels,
        residual: Residual,
        mixed: Tensor,
        caches: Sequence[Cache],
        batch: Batch,
    ) -> None:
        assert isinstance(residual, Streams)
        residual.join(kernels, [self._mixer_output(kernels, mixed)])
        residual.x, residual.weights = self.before_mlp.read(kernels, residual.streams)
