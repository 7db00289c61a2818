"""What the delta rule's kernels share: where a head's columns lie, and its two gates."""

import functools
from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl

from localmla.checkpoint.mixers.delta import GatedDelta
from localmla.engine.kernels.gpu.common import power_of_two
from localmla.engine.kernels.interface import UNIT_EPS

LENGTH_EPS = tl.constexpr(UNIT_EPS)


@dataclass(frozen=True, eq=False)
class DeltaShape:
    """Compile-time numbers. A token's projected row is `[q | k | v | z | b | a]`."""

    key_heads: int
    heads: int  # of values
    key_width: int
    value_width: int
    block: int  # either width, padded for `tl.dot`
    taps: int
    sharers: int  # neighbouring value heads that have the same key head
    keys_at: int
    values_at: int
    channels: int  # of the convolution. `z` starts here
    rates_at: int
    stride: int  # from one row to the next


@functools.cache
def shape_of(spec: GatedDelta, stride: int) -> DeltaShape:
    heads, keys = spec.value_heads, spec.key_heads * spec.key_width
    channels = 2 * keys + heads * spec.value_width
    rates_at = channels + heads * spec.value_width
    return DeltaShape(
        spec.key_heads,
        heads,
        spec.key_width,
        spec.value_width,
        power_of_two(max(spec.key_width, spec.value_width), 16),
        spec.taps,
        1 if spec.tiled_values else heads // spec.key_heads,
        keys,
        2 * keys,
        channels,
        rates_at,
        stride,
    )


@triton.jit
def query_start(head: tl.tensor, D: tl.constexpr) -> tl.tensor:
    """The first column of a value head's query. Its key's is `D.keys_at` further on."""
    return head // D.sharers % D.key_heads * D.key_width


@triton.jit
def gates_of(
    rows: tl.tensor, head: tl.tensor, decay: tl.tensor, step_bias: tl.tensor, D: tl.constexpr
) -> Any:
    """For projected rows: the rate of writing, beta, and the logarithm of the decay, g."""
    beta = tl.sigmoid(tl.load(rows + D.rates_at + head))
    step = tl.load(rows + D.rates_at + D.heads + head) + step_bias
    return beta, decay * (tl.maximum(step, 0.0) + tl.log(1 + tl.exp(-tl.abs(step))))
