"""What the recurrent mixers' kernels share: where a head's columns lie, and its two gates.

Mamba-2 is run as a delta rule that erases nothing. Its C, B and x are the query, key and value.
"""

import functools
from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from localmla.checkpoint.mixers.channel_delta import ChannelDelta
from localmla.checkpoint.mixers.delta import GatedDelta
from localmla.checkpoint.mixers.mamba import Mamba
from localmla.engine.kernels.gpu.common import power_of_two
from localmla.engine.kernels.interface import UNIT_EPS
from localmla.engine.kernels.weights import DeltaHeads, MambaHeads

LENGTH_EPS = tl.constexpr(UNIT_EPS)


@dataclass(frozen=True, eq=False)
class RecurrentShape:
    """Compile-time numbers."""

    erases: bool  # the delta rule, whose queries and keys have length 1
    key_heads: int
    heads: int  # of values
    sharers: int  # neighbouring value heads that have the same key head
    key_width: int
    value_width: int
    block: int  # either width, padded for `tl.dot`
    taps: int
    # Among the convolution's channels:
    channels: int
    queries_at: int
    keys_at: int
    values_at: int
    # In a token's projected row:
    channels_at: int
    gates_at: int
    steps_at: int  # the delta rule's rates of writing end here
    stride: int  # from one row to the next
    floor: float  # of the logarithm of a channel's decay. It is 0 if a head has only one


@functools.cache
def shape_of(spec: GatedDelta | Mamba, stride: int) -> RecurrentShape:
    if isinstance(spec, GatedDelta):
        erases, key_heads, heads = True, spec.key_heads, spec.value_heads
        sharers = 1 if spec.tiled_values else heads // key_heads
        widths, keys = (spec.key_width, spec.value_width), spec.parts[0]
        places = 0, keys, 2 * keys, 0, spec.channels * bool(spec.parts[3])  # unless z lies apart
    else:
        erases, key_heads, heads = False, spec.groups, spec.heads
        sharers = heads // key_heads
        widths, (values, _, keys, *_) = (spec.state_width, spec.head_width), spec.parts
        places = values + keys, values, 0, values, 0
    sizes = key_heads, heads, sharers, *widths, power_of_two(max(widths), 16), spec.taps
    steps_at, floor = sum(spec.parts[:-1]), spec.floor if isinstance(spec, ChannelDelta) else 0.0
    return RecurrentShape(erases, *sizes, spec.channels, *places, steps_at, stride, floor)


def biases_and_skips(heads: DeltaHeads | MambaHeads) -> tuple[Tensor | None, Tensor | None]:
    """The convolution's bias, and how much of a value joins its head's output."""
    return (heads.tap_bias, heads.skip) if isinstance(heads, MambaHeads) else (None, None)


@triton.jit
def key_start(head: tl.tensor, D: tl.constexpr) -> tl.tensor:
    """Where a value head's key starts among the keys, and its query among the queries."""
    return head // D.sharers % D.key_heads * D.key_width


@triton.jit
def gates_of(
    rows: tl.tensor, head: tl.tensor, decay: tl.tensor, step_bias: tl.tensor, D: tl.constexpr
) -> Any:
    """For projected rows: the rate of writing, beta, and the logarithm of the decay, g."""
    step = tl.load(rows + D.steps_at + head) + step_bias
    # Softplus, as `log(1 + small)` would round away a small step, and Mamba writes at that rate.
    small = tl.exp(-tl.abs(step))
    step = tl.maximum(step, 0.0) + tl.where(
        small < 4e-3, small - small * small / 2, tl.log(1 + small)
    )
    beta = tl.sigmoid(tl.load(rows + D.steps_at - D.heads + head)) if D.erases else step
    return beta, decay * step


@triton.jit
def channel_gates_of(
    rows: tl.tensor, head: tl.tensor, decay: tl.tensor, steps: tl.tensor, D: tl.constexpr
) -> Any:
    """The same, with a g for each of `steps`, which have their bias."""
    beta = tl.sigmoid(tl.load(rows + D.steps_at - D.heads + head))
    return beta, tl.sigmoid(-decay * steps) * D.floor
