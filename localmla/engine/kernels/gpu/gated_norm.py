"""The end of a recurrent mixer: a gate, and an RMS norm over each group of columns."""

import triton
import triton.language as tl
from torch import Tensor

from localmla.engine.kernels.gpu.common import activate, kernel, power_of_two, release_next, wait
from localmla.engine.kernels.gpu.device import Device
from localmla.engine.kernels.gpu.recurrent_heads import shape_of
from localmla.engine.kernels.weights import DeltaHeads, MambaHeads
from localmla.sizes import ceil_div

_NUMBERS = 2048  # of one program


@kernel
def _norm_and_gate(
    x: tl.tensor,
    norm: tl.tensor,
    eps: float,
    out: tl.tensor,
    count: tl.int32,
    D: tl.constexpr,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
    SIGMOID: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """The delta rule's heads share one norm, which comes first. Mamba's gate comes first."""
    release_next(EARLY)
    tokens = tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)[:, None]
    members = tl.arange(0, triton.next_power_of_2(WIDTH))[None, :]
    columns, inside = tl.program_id(0) * WIDTH + members, (tokens < count) & (members < WIDTH)
    gains = tl.load(norm + (members if D.erases else columns), inside, 0.0)
    wait(EARLY)
    places = out + tokens * (D.heads * D.value_width) + columns
    results = tl.load(places, inside, 0.0)
    gates = tl.load(x + tokens * D.stride + D.gates_at + columns, inside, 0.0)
    if D.erases:
        results *= D.key_width**-0.5
        gains *= tl.sigmoid(gates) if SIGMOID else activate(gates, "silu")
    else:
        results *= activate(gates, "silu")
    shrink = tl.rsqrt(tl.sum(results * results, 1, keep_dims=True) / WIDTH + eps)
    tl.store(places, results * shrink * gains, inside)


def norm_and_gate(device: Device, x: Tensor, heads: DeltaHeads | MambaHeads, out: Tensor) -> None:
    """In place, on `out`. `x` has the projected rows, or the gates if they lie apart."""
    shape, count = shape_of(heads.spec, x.stride(0)), len(out)
    groups = shape.heads if shape.erases else shape.key_heads
    width = out.shape[1] // groups
    tokens = max(1, _NUMBERS // power_of_two(width))
    operands = x, heads.norm.weight, heads.norm.eps, out, count
    constants = shape, width, tokens, isinstance(heads, DeltaHeads) and heads.spec.sigmoid_gate
    device.launch(_norm_and_gate, (groups, ceil_div(count, tokens)), *operands, *constants)
