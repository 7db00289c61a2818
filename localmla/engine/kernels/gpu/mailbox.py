"""The GPU's side of the hand-off: it writes to pinned RAM, and waits there for the answer."""

import triton
import triton.language as tl
from triton.language.extra.cuda import globaltimer

from localmla.engine.kernels.gpu.common import INTERPRETED, begin, kernel

PATIENCE_S = 20
_PATIENCE_NS = tl.constexpr(PATIENCE_S * 10**9)


@triton.jit
def _publish(flag: tl.tensor, value: tl.tensor) -> None:
    """After all that this program has written. Not an atomic, which PCIe may not carry."""
    tl.debug_barrier()
    if INTERPRETED:
        tl.store(flag, value)
    else:
        tl.inline_asm_elementwise(
            "st.release.sys.global.b32 [$1], $2; // $0",
            "=r,l,r",
            [flag, value],
            dtype=tl.int32,
            is_pure=False,
            pack=1,
        )


@triton.jit
def _read_flag(flag: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        value = tl.load(flag)
    else:
        value = tl.inline_asm_elementwise(
            "ld.acquire.sys.global.b32 $0, [$1];",
            "=r,l",
            [flag],
            dtype=tl.int32,
            is_pure=False,
            pack=1,
        )
    return value


@triton.jit
def _now_ns() -> tl.tensor:
    return 0 if INTERPRETED else globaltimer()


@kernel
def post(
    x: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    inputs: tl.tensor,
    posted_experts: tl.tensor,
    posted_weights: tl.tensor,
    posted: tl.tensor,
    first_ticket: tl.tensor,
    turn: tl.int32,
    HIDDEN: tl.constexpr,
    TOP_K: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    begin(EARLY)
    token = tl.program_id(0)
    columns, ranks = (
        tl.arange(0, triton.next_power_of_2(HIDDEN)),
        tl.arange(0, triton.next_power_of_2(TOP_K)),
    )
    places, picks = token * HIDDEN + columns, token * TOP_K + ranks
    tl.store(inputs + places, tl.load(x + places, columns < HIDDEN), columns < HIDDEN)
    tl.store(posted_experts + picks, tl.load(experts + picks, ranks < TOP_K), ranks < TOP_K)
    tl.store(posted_weights + picks, tl.load(weights + picks, ranks < TOP_K), ranks < TOP_K)
    _publish(posted + token, tl.load(first_ticket) + turn)


@kernel
def collect(
    residual: tl.tensor,
    outputs: tl.tensor,
    answered: tl.tensor,
    gave_up: tl.tensor,
    first_ticket: tl.tensor,
    turn: tl.int32,
    HIDDEN: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A time-out sets `gave_up`, which ends every later wait at once."""
    begin(EARLY)
    ticket, start_ns = tl.load(first_ticket) + turn, _now_ns()
    waiting = _read_flag(answered) != ticket
    while waiting:
        late = _now_ns() - start_ns > _PATIENCE_NS
        tl.store(gave_up + tl.zeros((256,), tl.int32), 1, late)  # from whichever thread is late
        waiting = (_read_flag(answered) != ticket) & (_read_flag(gave_up) == 0)
    columns = tl.arange(0, triton.next_power_of_2(HIDDEN))
    places, inside = tl.program_id(0) * HIDDEN + columns, columns < HIDDEN
    answer = tl.load(outputs + places, inside, volatile=True)
    tl.store(residual + places, tl.load(residual + places, inside) + answer, inside)
