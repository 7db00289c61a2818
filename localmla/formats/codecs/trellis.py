"""int3 and int2, as `formats/trellis.py` lays them out. A code is the number of a level."""

import functools

import torch
from torch import Tensor
from torch.nn import functional

from localmla.formats.codecs.base import Fitted
from localmla.formats.codecs.viterbi import Viterbi
from localmla.formats.format import Format
from localmla.formats.trellis import GROUP, LEAST_MULTIPLE, LEVELS, RUN, UNIT

_RUNS = GROUP // RUN
_BASE_BITS = ~0xFF
_USUAL_MULTIPLE = LEAST_MULTIPLE + 1.5
_LARGEST_BASE = 57344.0
_WIDENINGS = (0.0, 0.25, 0.5, 0.75, 1.0)  # from the usual scale to the one that clips nothing


class Trellis(Fitted):
    weighs_columns = True

    def __init__(self, element: str, usual_rms: float, noise: float, gain: float = 1) -> None:
        """In levels: the RMS that weights are scaled to, and their mean squared error then.

        The nearest levels are on average smaller than the weights, and such shrinking adds up
        through the layers. So the search is for `gain` times the weights.
        """
        self._gain = gain
        self._levels, self._usual_rms, self._noise = LEVELS[element], usual_rms, noise
        self._planes = len(self._levels).bit_length() - 2  # the words of a run
        self.random_rms = (sum(level**2 for level in self._levels) / len(self._levels)) ** 0.5
        self._viterbi = functools.cache(functools.partial(Viterbi, self._levels))

    def pack(self, codes: Tensor) -> Tensor:
        by_k = codes.unflatten(1, (-1, 4, 8)).unbind(2)
        path = sum((each & 1) << k for k, each in enumerate(by_k))
        quarters = [each >> 2 << self._shift(k) for k, each in enumerate(by_k)]
        words = self._planes - 1
        nibbles = torch.cat([path, *(sum(quarters[word::words]) for word in range(words))], 1)  # type: ignore[list-item]
        octets = nibbles[..., 0::2] | nibbles[..., 1::2] << 4
        return octets.flatten(1).contiguous().view(torch.int32)

    def unpack(self, words: Tensor) -> Tensor:
        planes = words.unflatten(1, (self._planes, -1))
        path, *quarters = planes.unbind(1)
        parity = path << 1 ^ path >> 1 & 0x7FFFFFFF
        path, parity, *quarters = map(_nibbles, (path, parity, *quarters))
        by_k = [
            (quarters[k % len(quarters)] >> self._shift(k) & 2 * len(quarters) - 1) << 2
            | (parity >> k & 1) << 1
            | path >> k & 1
            for k in range(4)
        ]
        return torch.stack(by_k, 2).flatten(1)

    def _shift(self, k: int) -> int:
        """Where in a nibble the quarters of the columns from `8 * k` on lie."""
        return k ^ 2 if self._planes == 2 else k & 2 ^ 2

    def levels(self, codes: Tensor) -> Tensor:
        table = torch.tensor(self._levels, dtype=torch.float32, device=codes.device)
        return table.expand(*codes.shape[:-1], -1).gather(-1, codes.long())

    def step(self, format: Format) -> int:
        return RUN

    def step_scales(self, scales: Tensor) -> Tensor:
        bits = scales.view(torch.int16)[..., None]
        shifts = torch.arange(0, 2 * _RUNS, 2, dtype=torch.int16, device=scales.device)
        return _scales_of(bits & _BASE_BITS | bits >> shifts & 3).flatten(1)

    def random_scales(self, scales: Tensor) -> Tensor:
        return (_bases_for(scales.float()) | 0b11100100).view(torch.float16)

    def encode(
        self, weights: Tensor, format: Format, importance: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        importance = weights.new_ones(weights.shape[1]) if importance is None else importance
        importance = importance.to(weights.device)[None]
        bases = self.first_scales(weights, importance, format)
        runs, weighing = (x.unflatten(1, (-1, RUN)).transpose(0, 1) for x in (weights, importance))
        _, codes, scales = self.round_step(runs, bases.T[..., None], weighing, format)
        return self.assemble(codes.transpose(0, 1).flatten(1), scales[..., 0].T)

    def first_scales(self, weights: Tensor, importance: Tensor, format: Format) -> Tensor:
        """Each run's base. It suits its group's RMS, unless clipping would cost more."""
        columns, top = weights.shape[-1], self._levels[-1]
        sizes, importance = (
            functional.pad(x, (0, -columns % GROUP)).unflatten(-1, (-1, GROUP))
            for x in (weights.abs(), importance)
        )
        counts = (importance > 0).sum(-1, keepdim=True).clamp_(min=1)
        usual = sizes.norm(dim=-1, keepdim=True) / (counts.sqrt() * self._usual_rms)
        reach = top * (LEAST_MULTIPLE + 3) / _USUAL_MULTIPLE
        widest = (sizes.amax(-1, keepdim=True) / reach / usual).nan_to_num_(1, 1).clamp_(min=1)
        tried = [usual * widest**power for power in _WIDENINGS]
        costs = [
            (sizes - reach * scale).clamp_(min=0).square_().mul_(importance).sum(-1, keepdim=True)
            + self._noise * scale.square() * importance.sum(-1, keepdim=True)
            for scale in tried
        ]
        best = torch.cat(tried, -1).gather(-1, torch.cat(costs, -1).argmin(-1, keepdim=True))
        bits = _bases_for(best)
        return bits.expand(*bits.shape[:-1], _RUNS).flatten(-2)[..., : columns // RUN]

    def round_step(
        self, weights: Tensor, scales: Tensor, importance: Tensor, format: Format
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Its scales are a base, with the run's own two bits as the lowest."""
        bases = scales & _BASE_BITS
        units = bases.view(torch.float16).float() * UNIT
        viterbi = self._viterbi(weights.device)
        wanted = weights * self._gain / torch.where(units == 0, 1, units)
        codes, choices = viterbi.round(wanted, importance)
        scales = bases | choices.to(torch.int16)
        return self.levels(codes) * _scales_of(scales), codes, scales

    def assemble(self, codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
        runs = functional.pad(scales, (0, -scales.shape[1] % _RUNS)).unflatten(1, (-1, _RUNS))
        bits = runs[..., 0]
        for run in range(1, _RUNS):
            bits = bits | (runs[..., run] & 3) << 2 * run
        return self.pack(codes), bits.contiguous().view(torch.float16)


def _bases_for(scales: Tensor) -> Tensor:
    """The bits of the nearest bases whose runs have about these scales."""
    bases = (scales / (_USUAL_MULTIPLE * UNIT)).clamp_(-_LARGEST_BASE, _LARGEST_BASE)
    return (bases.half().view(torch.int16) + 0x80) & _BASE_BITS


def _scales_of(bits: Tensor) -> Tensor:
    return (bits & _BASE_BITS).view(torch.float16).float() * ((LEAST_MULTIPLE + (bits & 3)) * UNIT)


def _nibbles(words: Tensor) -> Tensor:
    """`[rows, runs, 8]`. Each has junk in its upper four bits."""
    octets = words.contiguous().view(-1).view(torch.uint8)
    return torch.stack((octets, octets >> 4), -1).view(*words.shape, 8)
