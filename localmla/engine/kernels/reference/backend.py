"""The reference for products, routing and MLPs, joined with the others into one back end."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from localmla.engine.cache.pages import FP8_MAX
from localmla.engine.kernels.batch import PADDING, Batch
from localmla.engine.kernels.interface import (
    ROUNDING_BLOCK,
    ROUNDING_GROUP,
    UNIT_EPS,
    Projecting,
    tensor_core_type,
)
from localmla.engine.kernels.reference.pointwise import gated, normalize, standardized
from localmla.engine.kernels.reference.sampling import SamplingKernels
from localmla.engine.kernels.reference.sparse import SparseKernels
from localmla.engine.kernels.reference.streams import StreamKernels
from localmla.engine.kernels.weights import (
    ExpertBiases,
    FeedForward,
    MessageGates,
    Mlps,
    Norm,
    PostNorms,
    Router,
    Routing,
)
from localmla.formats.matrix import Joined, Matrix, Projection


class ReferenceKernels(SparseKernels, StreamKernels, SamplingKernels):
    """With `rounds`, integer weights multiply activations rounded to int8, as in decode.

    With a GPU's `capability`, activations are rounded as for its 8-bit tensor cores, for the
    weights that those take.
    """

    name = "torch"

    def __init__(self, rounds: bool = False, capability: int = 0) -> None:
        self.rounds, self.capability = rounds, capability

    def embed(self, table: Matrix, tokens: Tensor, scale: float) -> Tensor:
        return table[tokens].expand() * scale

    def normalize(self, x: Tensor, norm: Norm) -> Tensor:
        return normalize(x, norm)

    def project(self, x: Tensor, matrix: Projection, norm: Norm | None) -> Tensor:
        return self._multiply(normalize(x.float(), norm), matrix)

    def project_each(self, projections: Sequence[Projecting]) -> list[Tensor]:
        return [self.project(*arguments) for arguments in projections]

    def project_groups(self, x: Tensor, matrix: Matrix) -> Tensor:
        inputs = x.split(matrix.layout.columns, 1)
        step = matrix.rows // len(inputs)
        shares = (matrix[first : first + step] for first in range(0, matrix.rows, step))
        return torch.cat(
            [self.project(*each, None) for each in zip(inputs, shares, strict=True)], 1
        )

    def add_projection(self, residual: Tensor, x: Tensor, matrix: Matrix, scale: float) -> None:
        residual += scale * self._multiply(x.float(), matrix)

    def add_bias(self, residual: Tensor, bias: Tensor, scale: float) -> None:
        residual += scale * bias

    def add_normed(self, residual: Tensor, outputs: Sequence[Tensor], norms: PostNorms) -> None:
        if norms.parts:
            outputs = [normalize(*pair) for pair in zip(outputs, norms.parts, strict=True)]
        residual += normalize(torch.stack(tuple(outputs)).sum(0), norms.total)
        residual *= norms.scale

    def cap(self, logits: Tensor, limit: float) -> None:
        logits.copy_(torch.where(logits.isfinite(), limit * (logits / limit).tanh(), torch.nan))

    def mix_sums(self, sums: Sequence[Tensor], queries: Tensor) -> Tensor:
        normed = standardized(torch.stack(tuple(sums)), UNIT_EPS)
        scores = torch.einsum("qh,sth->qts", queries, normed) * queries.shape[1] ** -0.5
        return torch.einsum("qts,sth->qth", scores.softmax(-1), normed).contiguous()

    def gate_messages(
        self,
        sums: Sequence[Tensor],
        queries: Tensor,
        previous: Sequence[Tensor],
        gates: MessageGates,
    ) -> Tensor:
        x, messages = self.mix_sums(sums, queries), self.mix_sums(previous, gates.queries)
        x = x.expand_as(messages)
        both = torch.cat([standardized(part, gates.eps) for part in (x, messages)], -1)
        forgotten, taken = (both @ gates.down.mT @ gates.up.mT).tanh().chunk(2, -1)
        return (1 - forgotten) * x + taken * messages

    def route(
        self, x: Tensor, norm: Norm, router: Router, batch: Batch, tokens: Tensor | None = None
    ) -> Routing:
        mixture = router.mixture
        logits = self.project(x, router.matrix, norm)
        if router.logit_bias is not None:
            logits += router.logit_bias
        scores = logits.sigmoid() if mixture.sigmoid else logits.softmax(-1)
        if mixture.root_softplus:
            scores = torch.nn.functional.softplus(logits).sqrt()
        merit = scores if router.bias is None else scores + router.bias
        if router.picks is not None and tokens is not None:
            numbers = torch.arange(mixture.experts, device=x.device)
            listings = (router.picks[tokens][..., None] == numbers).sum(1)
            scores, merit = scores * listings, listings * mixture.experts - numbers
        if mixture.groups > 1:
            grouped = merit.unflatten(1, (mixture.groups, -1))
            group_merit = grouped.topk(2 if mixture.biased else 1).values.sum(-1)
            kept = torch.zeros_like(group_merit, dtype=torch.bool)
            kept.scatter_(1, group_merit.topk(mixture.kept_groups).indices, True)
            merit = grouped.masked_fill(~kept[..., None], -torch.inf).flatten(1)
        experts = merit.topk(mixture.top_k).indices
        weights = scores.gather(1, experts)
        if mixture.normalize:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        if router.expert_scales is not None:
            weights = weights * router.expert_scales[experts]
        experts[batch.positions == PADDING] = -1
        router.usage.add_(experts[experts >= 0].bincount(minlength=mixture.experts))
        return Routing(experts.int(), weights * mixture.scale)

    def add_feed_forward(
        self, residual: Tensor, block: FeedForward, routing: Routing | None
    ) -> None:
        self._add_mlps((residual, residual), residual, block, routing)

    def feed_forward(self, x: Tensor, block: FeedForward, routing: Routing | None) -> Tensor:
        parts = x.new_zeros(2, *x.shape)
        self._add_mlps(parts.unbind(), x, block, routing)
        return parts

    def _add_mlps(
        self, outs: Sequence[Tensor], x: Tensor, block: FeedForward, routing: Routing | None
    ) -> None:
        """Adds the dense MLP's result to the first of `outs`, and the experts' to the second."""
        dense_x, x = normalize(x, block.dense_norm or block.norm), normalize(x, block.norm)
        if block.dense:
            result = block.scale * self._mlp(dense_x, block, block.dense, 0, None)
            if block.dense_gate is not None:
                result *= (dense_x @ block.dense_gate).sigmoid()[:, None]
            outs[0].add_(result)
        if block.experts and routing:
            for expert in routing.experts.unique().tolist():
                if expert >= 0 and block.experts.slots[expert] is not None:
                    rows, picks = torch.where(routing.experts == expert)
                    weights = block.scale * routing.weights[rows, picks, None]
                    result = self._mlp(x[rows], block, block.experts, expert, block.biases)
                    outs[1][rows] += weights * result

    def _mlp(
        self, x: Tensor, block: FeedForward, mlps: Mlps, number: int, biases: ExpertBiases | None
    ) -> Tensor:
        gate_up, down = mlps.matrices(number)
        both = self._multiply(x, gate_up)
        if biases:
            both += biases.gate_up[number].flatten()
        gate, up = both[:, : mlps.width], both[:, -mlps.width :]
        result = self._multiply(gated(block.activation, gate, up), down)
        return result + biases.down[number] if biases else result

    def _multiply(self, x: Tensor, matrix: Projection) -> Tensor:
        if isinstance(matrix, Joined):
            return torch.cat([self._multiply(x, part) for part in matrix.matrices], 1)
        weights: Tensor = dataclasses.replace(matrix, order=None).expand()
        if matrix.order is not None:
            x = x[:, matrix.order]
        if self.capability and (operand := tensor_core_type(matrix.format, self.capability)):
            x = _rounded(x, ROUNDING_BLOCK, operand == "int8")
        elif self.rounds and matrix.format.integer:
            x = _rounded(x, ROUNDING_GROUP, True)
        return x @ weights.T


def _rounded(x: Tensor, group: int, integer: bool) -> Tensor:
    """To int8 or e4m3, with a step for each group of columns."""
    groups = functional.pad(x, (0, -x.shape[1] % group)).unflatten(1, (-1, group))
    step = groups.abs().amax(-1, keepdim=True).clamp(min=1e-30) / (127 if integer else FP8_MAX)
    levels = (groups / step).round() if integer else (groups / step).to(torch.float8_e4m3fn).float()
    rounded: Tensor = levels * step
    return rounded.flatten(1)[:, : x.shape[1]]
