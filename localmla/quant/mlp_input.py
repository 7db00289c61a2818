"""What an MLP reads at a layer of a walk, and the second moments of that."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from localmla.checkpoint.architecture import LayerSpec
from localmla.engine.kernels.reference import gated, normalize
from localmla.engine.kernels.weights import Norm, Routing
from localmla.quant.gptq import HIDDEN_DAMPING, RESIDUAL_DAMPING, Moments
from localmla.quant.openings import weight_of_opening
from localmla.quant.walk import LayerVisit

_ROWS_AT_A_TIME = 4096
_ALL = slice(None)


class MlpInput(NamedTuple):
    spec: LayerSpec
    x: Tensor  # of every token
    residual: Tensor  # the same
    rows: Tensor  # of the tokens that it gets
    shares: Tensor  # their router weights
    norm: Norm | None
    openings: int  # how many of the first rows are passages of one token
    bias: Tensor | None = None  # [2, width], of its gate and up

    @classmethod
    def of_dense(cls, visit: LayerVisit) -> "MlpInput":
        norm = visit.dense_block.dense_norm or visit.dense_block.norm
        return cls._of_every_token(visit, visit.walk.residual, norm)

    @classmethod
    def of_all_experts(cls, visit: LayerVisit) -> "MlpInput":
        return cls._of_every_token(visit, visit.expert_inputs, visit.layer.feed_forward.norm)

    @classmethod
    def of_expert(cls, visit: LayerVisit, routing: Routing, expert: int) -> "MlpInput":
        rows, picks = torch.where(routing.experts == expert)
        biases = visit.layer.feed_forward.biases
        return cls.of_all_experts(visit)._replace(
            rows=rows,
            shares=routing.weights[rows, picks].abs(),
            bias=biases.gate_up[expert] if biases else None,
        )

    @classmethod
    def _of_every_token(cls, visit: LayerVisit, x: Tensor, norm: Norm | None) -> "MlpInput":
        rows = torch.arange(len(x), device=x.device)
        walk, shares = visit.walk, torch.ones_like(rows)
        return cls(visit.layer.spec, x, walk.residual, rows, shares, norm, walk.openings)

    def moments(self, device: torch.device, columns: slice = _ALL) -> Moments:
        moments = Moments(self.x[:0, columns].shape[1], RESIDUAL_DAMPING, device)
        for inputs, factors in self._runs(device):
            moments.add(inputs[:, columns] * factors)
        return moments

    def hidden_moments(self, gate_up: Tensor, units: slice) -> Moments:
        moments = Moments(units.stop - units.start, HIDDEN_DAMPING, gate_up.device)
        for inputs, factors in self._runs(gate_up.device):
            moments.add(self._hidden(inputs, gate_up, units).mul_(factors))
        return moments

    def _hidden(self, inputs: Tensor, gate_up: Tensor, units: slice) -> Tensor:
        """Some hidden units, of which `gate_up` has the rows."""
        width = units.stop - units.start
        bias = None if self.bias is None else self.bias[:, units].flatten().to(inputs.device)
        both = functional.linear(inputs, gate_up, bias)
        return gated(self.spec.mlp.activation, both[:, :width], both[:, -width:])

    def _runs(self, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
        """Some tokens' normed inputs, and the square root of how much each counts."""
        for start in range(0, len(self.rows), _ROWS_AT_A_TIME):
            rows, shares = (part[start:][:_ROWS_AT_A_TIME] for part in (self.rows, self.shares))
            inputs = normalize(self.x[rows], self.norm) if self.norm else self.x[rows]
            # An error counts against the size of the residual that it is added to.
            counts = shares / (self.residual[rows].square().mean(1) + self.spec.norm_eps)
            counts[rows < self.openings] *= weight_of_opening(len(self.x))
            yield inputs.to(device), counts.sqrt_()[:, None].to(device)
