"""The tables of cosines and sines that attention kernels rotate queries and keys by."""

import math
import threading

import torch
from torch import Tensor

from localmla.checkpoint.rope import Linear, Llama3, LongRope, Proportional, Rope, Yarn


class RopeTables:
    """One table for each distinct rope and device, for the positions below `context`."""

    def __init__(self, context: int) -> None:
        self.context = context
        self._tables: dict[tuple[Rope, torch.device], Tensor] = {}
        self._lock = threading.Lock()  # layers load on several threads

    def get(self, rope: Rope, device: torch.device) -> Tensor:
        with self._lock:
            if (rope, device) not in self._tables:
                self._tables[rope, device] = rope_table(rope, self.context, device)
            return self._tables[rope, device]


def rope_table(rope: Rope, context: int, device: torch.device) -> Tensor:
    """float32 `[context, cos and sin, width / 2]`."""
    frequencies = _frequencies(rope, context).to(device)
    angles = torch.arange(context, dtype=torch.float32, device=device)[:, None] * frequencies
    return torch.stack([angles.cos(), angles.sin()], 1).mul_(rope.gain)


def _frequencies(rope: Rope, context: int) -> Tensor:
    periods = rope.theta ** (torch.arange(0, rope.width, 2, dtype=torch.float32) / rope.width)
    scaling = rope.scaling
    if isinstance(scaling, LongRope):
        factors = scaling.long_factors if scaling.is_long(context) else scaling.short_factors
        return 1 / (periods * torch.tensor(factors))
    match scaling:  # how far each pair is stretched, from 0 to 1
        case None:
            return 1 / periods
        case Proportional():
            return (torch.arange(len(periods)) < scaling.pairs) / periods
        case Linear():
            stretched = torch.ones_like(periods)
        case Llama3():
            turns = scaling.original_context / (2 * math.pi * periods)
            stretched = (scaling.high_turns - turns) / (scaling.high_turns - scaling.low_turns)
        case Yarn():
            stretched = _yarn_ramp(rope, scaling)
    stretched = stretched.clamp(0, 1)
    return stretched / (scaling.factor * periods) + (1 - stretched) / periods


def _yarn_ramp(rope: Rope, yarn: Yarn) -> Tensor:
    def pair_with(turns: float) -> float:
        period = yarn.original_context / (2 * math.pi * turns)
        return rope.width * math.log(period) / (2 * math.log(rope.theta))

    low, high = pair_with(yarn.beta_fast), pair_with(yarn.beta_slow)
    if yarn.truncate:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, rope.width - 1)
    return (torch.arange(rope.width // 2) - low) / (high - low or 0.001)
