"""GPTQ (Frantar et al., 2022) in steps of a whole group of columns, for many matrices at once.

A row's rounding errors `e` cost `e @ H @ e`, where `H` holds the second moments of the inputs.
Each group is first moved to make up for the errors so far, and only then gets its scale. On
Granite that beats scales fixed beforehand, and feedback inside a group of 32 adds nothing.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from localmla.formats.codecs import codec_of
from localmla.formats.codecs.base import Fitted
from localmla.formats.format import Format
from localmla.formats.matrix import Matrix
from localmla.quant.rounding import column_importance

_STRIP = 256  # columns of the moments that one product adds to
# Chosen on Granite. Theory says 1/4, but the search for a scale favours such columns already.
_BALANCE, _MOST_FACTOR = 0.15, 2


class Damping(NamedTuple):
    """The weight of `H`'s data-free diagonal is `least + scarce * columns / tokens`."""

    least: float
    scarce: float
    measured: float = 0  # the share of the measured diagonal that is added once more


# Both were chosen on Granite, by the error on other text than the calibration's. An MLP's hidden
# units fire rarely, so a sample says less about which of them fire together.
RESIDUAL_DAMPING, HIDDEN_DAMPING = Damping(0.1, 0.6), Damping(0.2, 0.6, 0.8)


class Moments:
    """The second moments of one matrix's inputs."""

    def __init__(self, columns: int, damping: Damping, device: torch.device) -> None:
        self._lower = torch.zeros(columns, columns, device=device)  # the triangle that counts
        self._damping = damping
        self._tokens = 0

    def add(self, inputs: Tensor) -> None:
        for start in range(0, len(self._lower), _STRIP):
            strip = slice(start, start + _STRIP)
            self._lower[start:, strip].addmm_(inputs[:, start:].T, inputs[:, strip])
        self._tokens += len(inputs)

    def evidence(self) -> Tensor:
        """What they add to `H`. With fewer tokens it fades, which leaves the data-free result."""
        least, scarce, measured = self._damping
        trust = self._tokens / (least * self._tokens + scarce * len(self._lower))
        weight = trust / self._lower.diagonal().mean().clamp(min=1e-30)
        moments = (self._lower * weight).nan_to_num_(0, 0, 0)  # all 0 after an overflow
        for start in range(0, len(moments), _STRIP):
            end = start + _STRIP
            moments[start:end, end:] = moments[end:, start:end].T
        moments.diagonal().mul_(1 + measured)
        return moments


def round_with_feedback(
    weights: Tensor, evidence: Tensor, format: Format, importance: Tensor | None = None
) -> list[Matrix]:
    """In two passes, from float32 `[matrices, rows, columns]`. The evidence is used up."""
    if importance is None:
        importance = column_importance(weights, format)
    feedback = Feedback(evidence, importance, format, second_pass=True)
    return as_matrices(*feedback.round(weights), format)


def round_balanced(
    weights: Tensor, evidence: Tensor, format: Format
) -> tuple[list[Matrix], Tensor]:
    """The same, after each column has been multiplied by a factor, in place.

    A column with small weights or large inputs is enlarged, and so gets more of its group's levels,
    as in AWQ (Lin et al., 2023). The inputs must be divided by the factors that it returns.
    """
    importance = column_importance(weights, format)
    assert importance is not None
    needs = (evidence.diagonal(dim1=1, dim2=2) + importance) / weights.square().mean(1)
    usual = needs.sort().values[:, needs.shape[1] // 2, None]
    factors = (needs / usual).pow_(_BALANCE).nan_to_num_(1).clamp_(1 / _MOST_FACTOR, _MOST_FACTOR)
    weights *= factors[:, None]
    evidence.div_(factors[:, None]).div_(factors[:, :, None])
    return round_with_feedback(weights, evidence, format, importance / factors.square()), factors


def as_matrices(codes: Tensor, scales: Tensor, format: Format) -> list[Matrix]:
    return [Matrix(*parts, format) for parts in map(_codec(format).assemble, codes, scales)]


def _codec(format: Format) -> Fitted:
    codec = codec_of(format)
    assert isinstance(codec, Fitted)
    return codec


class Feedback:
    """How errors pass between the columns of some matrices. It serves any of their rows."""

    def __init__(
        self, evidence: Tensor, importance: Tensor | None, format: Format, second_pass: bool = False
    ) -> None:
        """`importance` is the data-free diagonal, which is added to `evidence` in place."""
        assert importance is not None
        diagonals, size = evidence.diagonal(dim1=1, dim2=2), _codec(format).step(format)
        diagonals += importance
        self._importance = diagonals[:, None].clone()
        # The groups that matter most come last in this order, and are rounded first.
        self._ranking = diagonals.unflatten(1, (-1, size)).amax(2).argsort(stable=True)
        hessians = _in_order(_in_order(evidence, self._ranking).mT, self._ranking)
        self._factors = torch.linalg.cholesky_ex(hessians).L
        self._hessians = hessians if second_pass else None
        self._format = format

    def round(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """The codes and scales of float32 `[matrices, rows, columns]`."""
        codec, columns = _codec(self._format), weights.shape[2]
        size = codec.step(self._format)
        scales = codec.first_scales(weights, self._importance, self._format)
        groups = [slice(start, start + size) for start in reversed(range(0, columns, size))]
        state = _Rounding(
            _in_order(weights, self._ranking), _in_order(scales, self._ranking), self._format
        )
        state.round_in_turn(groups, self._factors)
        if self._hessians is not None:
            for group in groups:
                state.round_again(group, self._hessians[:, :, group])
        places = self._ranking.argsort()
        return _in_order(state.codes, places), _in_order(state.scales, places)


class _Rounding:
    def __init__(self, weights: Tensor, scales: Tensor, format: Format) -> None:
        self.weights, self.scales, self.format, self.codec = weights, scales, format, _codec(format)
        self.errors = torch.zeros_like(weights)
        self.codes = torch.zeros_like(weights, dtype=torch.uint8)

    def round_in_turn(self, groups: list[slice], factors: Tensor) -> None:
        """With `H = L @ L.T` the cost is `|e @ L|²`, where a column depends only on later ones."""
        for group in groups:
            block, done = factors[:, group, group], slice(group.stop, None)
            pull = self.errors[..., done] @ factors[:, done, group]
            shift = torch.linalg.solve_triangular(block, pull, upper=False, left=False)
            tried = self._try(group, shift, block.square().sum(2))
            for kept, new in zip(self._parts(group), tried, strict=True):
                kept.copy_(new)

    def round_again(self, group: slice, coupling: Tensor) -> None:
        """Rounds a group against the errors of all others. A row keeps its cheaper result."""
        block, before = coupling[:, group], self.errors[..., group].clone()
        self.errors[..., group] = 0
        shift = self.errors @ coupling @ torch.linalg.inv_ex(block).inverse
        self.errors[..., group] = before
        tried = self._try(group, shift, block.diagonal(dim1=1, dim2=2))
        old_cost, new_cost = (
            (miss @ block).mul_(miss).sum(2, keepdim=True)
            for miss in (before + shift, tried[0] + shift)
        )
        for kept, new in zip(self._parts(group), tried, strict=True):
            kept.copy_(torch.where(new_cost < old_cost, new, kept))

    def _try(
        self, group: slice, shift: Tensor, importance: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        weights, scales = self.weights[..., group], self._parts(group)[2]
        rounded, codes, scales = self.codec.round_step(
            weights + shift, scales, importance[:, None], self.format
        )
        return weights - rounded, codes, scales

    def _parts(self, group: slice) -> tuple[Tensor, Tensor, Tensor]:
        number = group.start // (group.stop - group.start)
        return self.errors[..., group], self.codes[..., group], self.scales[..., number, None]


def _in_order(matrices: Tensor, ranking: Tensor) -> Tensor:
    """Each matrix with its groups of columns in the order of its row of `ranking`."""
    groups = matrices.unflatten(2, (ranking.shape[1], -1))
    ordered: Tensor = groups.new_empty(groups.shape)
    for source, order, target in zip(groups, ranking, ordered, strict=True):
        torch.index_select(source, 1, order, out=target)
    return ordered.flatten(2)
