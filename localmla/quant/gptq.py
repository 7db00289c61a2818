"""GPTQ (Frantar et al., 2022) in steps of a whole group of columns, for many matrices at once.

A row's rounding errors `e` cost `e @ H @ e`, where `H` holds the second moments of the inputs.
Each group is first moved to make up for the errors so far, and only then gets its scale. On
Granite that beats scales fixed beforehand, and feedback inside a group of 32 adds nothing.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from localmla.formats.codecs.integer import Int4, round_groups
from localmla.formats.format import Format
from localmla.formats.matrix import Matrix
from localmla.quant.rounding import column_importance

_STRIP = 256  # columns of the moments that one product adds to


class Damping(NamedTuple):
    """The weight of `H`'s data-free diagonal: `least + scarce * columns / tokens`."""

    least: float
    scarce: float


# Both were chosen on Granite, by the error on other text than the calibration's. An MLP's hidden
# units fire rarely, so a sample says less about them.
RESIDUAL_DAMPING, HIDDEN_DAMPING = Damping(0.15, 1.2), Damping(0.5, 5.0)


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
        least, scarce = self._damping
        trust = self._tokens / (least * self._tokens + scarce * len(self._lower))
        moments = self._lower.tril().add_(self._lower.tril(-1).T)
        return moments.div_(self._lower.diagonal().mean().clamp(min=1e-30)).mul_(trust)


def round_with_feedback(weights: Tensor, evidence: Tensor, format: Format) -> list[Matrix]:
    """To int4, from float32 `[matrices, rows, columns]`. Each one's evidence is used up."""
    importance, diagonals = column_importance(weights, format), evidence.diagonal(dim1=1, dim2=2)
    assert importance is not None
    diagonals += importance
    size, columns = format.group, weights.shape[2]
    # The groups that matter most come last in this order, and are rounded first.
    ranking = diagonals.unflatten(1, (-1, size)).amax(2).argsort(stable=True)
    order = (ranking[..., None] * size + torch.arange(size, device=weights.device)).flatten(1)
    groups = [slice(start, start + size) for start in reversed(range(0, columns, size))]
    hessians = _columns(_columns(evidence, order).mT, order)
    state = _Rounding(_columns(weights, order), format)
    state.round_in_turn(groups, torch.linalg.cholesky_ex(hessians).L)
    for group in groups:
        state.round_again(group, hessians[:, :, group])
    levels = _columns(state.levels, order.argsort())
    scales = _columns(state.scales, ranking.argsort())
    words = map(Int4().pack_levels, levels)
    return [Matrix(*parts, format) for parts in zip(words, scales, strict=True)]


class _Rounding:
    def __init__(self, weights: Tensor, format: Format) -> None:
        self.weights, self.format = weights, format
        self.errors = torch.zeros_like(weights)
        self.levels = torch.zeros_like(weights, dtype=torch.int8)
        grid = len(weights), *format.grid(*weights.shape[1:])
        self.scales = weights.new_zeros(grid, dtype=getattr(torch, format.scale))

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
        weights = self.weights[..., group]
        levels, scales = round_groups(weights + shift, self.format, importance[:, None])
        return weights - levels * scales.float(), levels, scales

    def _parts(self, group: slice) -> tuple[Tensor, Tensor, Tensor]:
        number = group.start // self.format.group
        return self.errors[..., group], self.levels[..., group], self.scales[..., number, None]


def _columns(matrices: Tensor, order: Tensor) -> Tensor:
    return matrices.gather(2, order[:, None].expand(-1, matrices.shape[1], -1))
