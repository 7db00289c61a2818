"""The reference for residuals of several streams, and for the n-grams that join them."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from localmla.engine.kernels.interface import UNIT_EPS
from localmla.engine.kernels.reference.pointwise import standardized
from localmla.engine.kernels.weights import NgramNorms, Norm, SinkhornMix


class StreamKernels:
    def repeat(self, x: Tensor, streams: int) -> Tensor:
        return x.repeat(1, streams)

    def normalize_streams(self, x: Tensor, norm: Norm, streams: int) -> Tensor:
        return standardized(x.unflatten(1, (streams, -1)), norm.eps).flatten(1) * norm.weight

    def activate_low_rank(self, x: Tensor, rank: int, streams: int) -> tuple[Tensor, Tensor]:
        return functional.silu(x[:, :rank] / streams), 2 * (x[:, rank:] / streams).sigmoid()

    def mean_of_gated(self, x: Tensor, gates: Tensor, streams: int) -> Tensor:
        return (x * gates.sigmoid()).view(len(x), streams, -1).mean(1)

    def weigh_streams(self, x: Tensor, mix: SinkhornMix) -> tuple[Tensor, Tensor]:
        spec, count = mix.spec, mix.spec.count
        logits = standardized(x, mix.norm.eps) @ mix.matrix.T + mix.bias
        reading, joining, table = logits.tensor_split([count, 2 * count], 1)
        mixed = ((reading.sigmoid() + spec.eps)[:, None] @ x.view(len(x), count, -1))[:, 0]
        if len(mix.bias) == count:
            return mixed, joining
        table = table.unflatten(1, (count, count)).softmax(2) + spec.eps
        for axis in (1, *(2, 1) * (spec.iterations - 1)):
            table = table / (table.sum(axis, keepdim=True) + spec.eps)
        return mixed, torch.cat((2 * joining.sigmoid(), table.flatten(1)), 1)

    def join_streams(self, x: Tensor, outputs: Sequence[Tensor], weights: Tensor) -> None:
        total = torch.stack(tuple(outputs)).sum(0)
        count = x.shape[1] // total.shape[1]
        if weights.shape[1] > count:
            table = weights[:, count:].unflatten(1, (count, count))
            x.copy_((table.mT @ x.view(len(x), count, -1)).flatten(1))
        x += (weights[:, :count, None] * total[:, None]).flatten(1)

    def gate_ngrams(self, x: Tensor, projected: Tensor, norms: NgramNorms) -> Tensor:
        keys, value = projected.tensor_split([x.shape[1]], 1)
        hidden, streams = value.shape[1], x.shape[1] // value.shape[1]
        products = self.normalize_streams(keys, norms.key, streams)
        products *= self.normalize_streams(x, norms.query, streams)
        fits = products.unflatten(1, (streams, hidden)).sum(2, keepdim=True) * hidden**-0.5
        gates = (fits.sign() * fits.abs().clamp(min=UNIT_EPS).sqrt()).sigmoid()
        x += (gated := (gates * value[:, None]).flatten(1))
        return self.normalize_streams(gated, norms.value, streams)

    def add_silu(self, x: Tensor, added: Tensor) -> None:
        x += functional.silu(added)
