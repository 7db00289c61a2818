"""What all kernels share."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from localmla.checkpoint.architecture import (
    GATE_CAP,
    PLAIN_LIMIT,
    SWIGLU_ALPHA,
    SWIGLU_LIMIT,
    UP_CAP,
)

# Triton's interpreter runs no inline assembly, so each piece has a plain equivalent.
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
LOG2_E = tl.constexpr(math.log2(math.e))
_PLAIN_LIMIT = tl.constexpr(PLAIN_LIMIT)
_LIMIT, _ALPHA = tl.constexpr(SWIGLU_LIMIT), tl.constexpr(SWIGLU_ALPHA)
_GATE_CAP, _UP_CAP = tl.constexpr(GATE_CAP), tl.constexpr(UP_CAP)
# Rows of one upload, and columns of a projection:
_UNALIGNED = "tokens", "positions", "slots", "state_reads", "state_writes", "sampling", "sinks"


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit`, except that no count or offset can cause a compile in mid-reply."""
    parameters = inspect.signature(function).parameters.values()
    # Triton's launcher has variables of these names, which its interpreter would not reveal.
    assert not {p.name for p in parameters} & {"options", "params", "specialization"}
    varying = [p.name for p in parameters if p.annotation is tl.int32 or p.name in _UNALIGNED]
    return triton.jit(function, do_not_specialize=varying, do_not_specialize_on_alignment=varying)


def power_of_two(count: int, least: int = 1) -> int:
    return max(least, 1 << (count - 1).bit_length())


@triton.jit
def release_next(EARLY: tl.constexpr) -> None:
    """Lets the next kernel start, once all programs of this one have come here."""
    if EARLY:
        gdc_launch_dependents()


@triton.jit
def wait(EARLY: tl.constexpr) -> None:
    """Waits until the kernel before has ended and its writes can be seen."""
    if EARLY:
        gdc_wait()


@triton.jit
def begin(EARLY: tl.constexpr) -> None:
    release_next(EARLY)
    wait(EARLY)


@triton.jit
def prefetch(start: tl.tensor, nbytes: tl.tensor, EARLY: tl.constexpr) -> None:
    """Starts a run of bytes on its way into the L2 cache, less its unaligned ends."""
    if EARLY:
        first = (start.to(tl.int64) + 15) & -16
        size = ((start.to(tl.int64) + nbytes - first) & -16).to(tl.int32)
        tl.inline_asm_elementwise(
            "{ .reg .pred p; mov.u32 $0, %tid.x; setp.eq.u32 p, $0, 0; setp.gt.and.s32 p, $2, 0, p;"
            " @p cp.async.bulk.prefetch.L2.global [$1], $2; }",
            "=&r,l,r",
            [first, size],
            dtype=tl.int32,
            is_pure=False,
            pack=1,
        )


@triton.jit
def pointer(address: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    return tl.multiple_of(address.to(tl.pointer_type(ELEMENT)), 16)


@triton.jit
def along_first_axis(pointers: tl.tensor, RUN: tl.constexpr = 1) -> tl.tensor:
    """Lays a warp's threads along the first axis of a load, each with RUN aligned elements.

    Triton orders axes by their contiguity, and its versions break ties differently. Calling the
    first axis contiguous but unaligned settles the order, and widens no load along it.

    The claim is false, so no thread may hold two neighbours along such an axis: in a masked load,
    Triton 3.9 would address the second from the first.
    """
    if not INTERPRETED:  # a hint on a function's argument is lost, so it goes on a copy
        pointers = tl.inline_asm_elementwise(
            "mov.b64 $0, $1;", "=l,l", [pointers.to(tl.int64)], dtype=tl.int64, is_pure=True, pack=1
        ).to(pointers.dtype)
    if len(pointers.shape) == 2:
        pointers = tl.multiple_of(tl.max_contiguous(pointers, (2, 1)), (1, 1))
    elif pointers.shape[2] == 1:
        pointers = tl.multiple_of(tl.max_contiguous(pointers, (2, 1, 1)), (1, 1, 1))
    elif RUN == 1:  # a thread may hold neighbouring rows, so this is for loads with no mask
        pointers = tl.multiple_of(tl.max_contiguous(pointers, (4, 2, 1)), (1, 1, 1))
    else:
        pointers = tl.multiple_of(tl.max_contiguous(pointers, (2, 1, RUN)), (1, 1, 16))
    return pointers


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    return 2 * tl.sigmoid(2 * x) - 1


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        x = x * tl.sigmoid(x)
    elif ACTIVATION == "gelu":
        x = x * (0.5 + 0.5 * tl.erf(x * 0.70710678))
    elif ACTIVATION == "gelu_tanh":
        x = x * tl.sigmoid(1.59576912 * (x + 0.044715 * x * x * x))
    else:
        x = tl.where(x < 0, 0.0, x)
    return x


@triton.jit
def gated(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """The input of an MLP's down matrix."""
    if ACTIVATION == "clamped_swiglu":  # `tl.minimum` would lose a NaN
        gate, up = tl.where(gate > _LIMIT, _LIMIT, gate), tl.where(up > _LIMIT, _LIMIT, up)
        hidden = (tl.where(up < -_LIMIT, -_LIMIT, up) + 1) * gate * tl.sigmoid(gate * _ALPHA)
    elif ACTIVATION == "softcapped_swiglu":
        capped_up = tanh(up / _UP_CAP) * _UP_CAP
        hidden = tanh(gate / _GATE_CAP) * _GATE_CAP * tl.sigmoid(gate) * capped_up
    elif ACTIVATION == "limited_swiglu":
        up = tl.where(
            up > _PLAIN_LIMIT, _PLAIN_LIMIT, tl.where(up < -_PLAIN_LIMIT, -_PLAIN_LIMIT, up)
        )
        hidden = activate(tl.where(gate > _PLAIN_LIMIT, _PLAIN_LIMIT, gate), "silu") * up
    elif ACTIVATION == "relu_squared":  # there is no gate
        hidden = tl.where(up < 0, 0.0, up * up)
    else:
        hidden = activate(gate, ACTIVATION) * up
    return hidden


@triton.jit
def largest_size(x: tl.tensor) -> tl.tensor:
    """The largest magnitude along the last axis, which is kept. Compared as bits, a NaN wins."""
    bits = tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, -1, keep_dims=True)
    return tl.maximum(bits, 0x0DA24260).to(tl.float32, bitcast=True)  # at least 1e-30


def numbers_below(count: int) -> tuple[tl.constexpr, ...]:
    """For a kernel's list comprehension, which takes a tuple but no `range`."""
    return tuple(map(tl.constexpr, range(count)))
