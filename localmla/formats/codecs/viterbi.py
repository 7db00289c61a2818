"""Finds the path bits and the multiple that round a run of int3 or int2 with the least error.

A state is two neighbouring path bits. Each state's cost is an int64 whose low half holds the path
that led there, so that a minimum picks both, and nothing has to be traced back.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from localmla.formats.trellis import LEAST_MULTIPLE, RUN

_MULTIPLES = 4
_BINS = 2048  # that weights are sorted into, to look up their errors
_REACH = 2  # of the bins, over the largest level
_MOST_ERROR, _IMPORTANCE = 2**19, 2**10  # in one bin; and a run's in all. Their product fits
_BARRED = 2**62


class Viterbi:
    def __init__(self, levels: Sequence[int], device: torch.device) -> None:
        multiples = torch.arange(_MULTIPLES, device=device) + LEAST_MULTIPLE
        points = torch.tensor(levels, device=device).view(-1, 4, 1, 1) * multiples[:, None]
        self._bin = 2 * _REACH * levels[-1] * (LEAST_MULTIPLE + _MULTIPLES - 1) / _BINS
        centres = (torch.arange(_BINS, device=device) - (_BINS - 1) / 2) * self._bin
        errors, quarters = (centres - points).square().min(0)  # [parity and path, multiple, bin]
        self._quarters = quarters.to(torch.uint8).flatten()
        errors = (errors * (_MOST_ERROR / errors.max())).round_().long().view(2, 2, _MULTIPLES, -1)
        self._errors = errors.flatten(0, 2)
        self._places = torch.arange(RUN, device=device)[:, None, None]

    def round(self, weights: Tensor, importance: Tensor) -> tuple[Tensor, Tensor]:
        """The codes of `[batch, rows, 32]` weights in units, and each row's choice of multiple.

        `importance` is `[batch, 1, 32]`.
        """
        bins = (_along_path(weights) / self._bin + _BINS / 2).nan_to_num_().clamp_(0, _BINS - 1)
        bins = bins.long()
        shares = importance * (_IMPORTANCE / importance.sum(2, keepdim=True))
        path, choices = self._search(bins, _along_path(shares).nan_to_num_(1).ceil_().long() << 32)
        pairs = (path >> self._places & 1) | ((path << 1 ^ path >> 1) >> self._places & 1) << 1
        quarters = self._quarters.take((pairs * _MULTIPLES + choices) * _BINS + bins)
        codes = quarters << 2 | pairs.to(torch.uint8)
        return codes.unflatten(0, (8, 4)).permute(2, 3, 1, 0).flatten(2), choices[..., None]

    def _search(self, bins: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
        shape = 2, _MULTIPLES, *bins.shape[1:]
        errors, from_0, costs = bins.new_zeros(3, 2, *shape)
        costs[:, 1] = _BARRED  # [this path bit, the one before, multiple, batch, rows]
        (after_0, after_1), (is_clear, is_set) = costs.unbind(1), costs.unbind(0)
        flat = errors.view(len(self._errors), -1)
        indices = bins.flatten(1)[:, None].expand(-1, len(flat), -1)
        for place, (index, share) in enumerate(zip(indices, shares, strict=True)):
            is_set += 1 << place
            torch.gather(self._errors, 1, index, out=flat)
            errors *= share
            torch.add(errors, after_0, out=from_0)
            errors += after_1
            # Both are by parity. The next path bit is the parity, or after a 1 its opposite.
            torch.minimum(from_0[0], errors[1], out=is_clear)
            torch.minimum(from_0[1], errors[0], out=is_set)
        ends = torch.minimum(*is_clear).unbind()
        best, choices = ends[0], torch.zeros_like(ends[0])
        for choice, end in enumerate(ends[1:], 1):
            choices.masked_fill_(end < best, choice)
            best = torch.minimum(best, end)
        return best & 0xFFFFFFFF, choices


def _along_path(runs: Tensor) -> Tensor:
    """From `[batch, rows, 32]` to `[32, batch, rows]`, in the order of the path's bits."""
    return torch.unflatten(runs, 2, (4, 8)).permute(3, 2, 0, 1).flatten(0, 1).contiguous()
