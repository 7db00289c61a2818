"""Rotary position tables."""

import math

import torch
from torch import Tensor

from localmla.checkpoint.architecture import LongRope, Rope, Yarn


def rotation_table(rope: Rope, context: int, device: torch.device) -> Tensor:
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
    if isinstance(scaling, Yarn):
        stretched = _yarn_ramp(rope, scaling)
        return stretched / (scaling.factor * periods) + (1 - stretched) / periods
    return 1 / periods


def _yarn_ramp(rope: Rope, yarn: Yarn) -> Tensor:
    def pair_with(turns: float) -> float:
        period = yarn.original_context / (2 * math.pi * turns)
        return rope.width * math.log(period) / (2 * math.log(rope.theta))

    low, high = pair_with(yarn.beta_fast), pair_with(yarn.beta_slow)
    if yarn.truncate:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, rope.width - 1)
    return ((torch.arange(rope.width // 2) - low) / (high - low or 0.001)).clamp(0, 1)
