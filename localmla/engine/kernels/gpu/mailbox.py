"""The GPU's side of a mailbox: it writes to pinned RAM, and waits there for the answer."""

from typing import Any

import triton
import triton.language as tl
from triton.language.extra.cuda import globaltimer

from localmla.engine.kernels.gpu.common import INTERPRETED, begin, kernel, wait

TIMEOUT_S = 1  # half of what a display's watchdog allows a kernel
WHOLE_SHARE = 1024
# Programs of `collect` that read the flag themselves. More would starve the uploads, so they follow
# `await_answer`, and never read it.
MOST_POLLING = 4
_WHOLE_SHARE, _MOST_POLLING = tl.constexpr(WHOLE_SHARE), tl.constexpr(MOST_POLLING)
# The clock: the current layer's start and picks across PCIe (in WHOLE_SHARE), then running totals.
CLOCK_SIZE = 5
_START_NS, _PICKS, _GPU_NS, _PCIE_NS, _PCIE_PICKS = map(tl.constexpr, range(CLOCK_SIZE))
_TIMEOUT_NS = tl.constexpr(TIMEOUT_S * 10**9)


@triton.jit
def _publish(flag: tl.tensor, value: tl.tensor) -> None:
    """Stores a flag after all of this program's writes, with no atomic: PCIe may carry none."""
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
def _pinned_addresses(
    chosen: tl.tensor, addresses: tl.tensor, in_ram: tl.tensor, EXPERTS: tl.constexpr
) -> Any:
    """Which picks are misses, and their addresses in pinned RAM, or 0.

    If experts are read from disk, `in_ram` is the CPU's own table of those, which changes.
    """
    missing = tl.load(addresses + chosen, chosen >= 0, 1) == 0
    if in_ram is None:
        found = tl.load(addresses + EXPERTS + chosen, missing, 0)
    elif INTERPRETED:
        found = tl.load(in_ram + chosen, missing, 0)
    else:
        found = tl.inline_asm_elementwise(
            "ld.acquire.sys.global.b64 $0, [$1];",
            "=l,l",
            [in_ram + tl.maximum(chosen, 0)],
            dtype=tl.int64,
            is_pure=False,
            pack=1,
        )
    return missing, tl.where(missing, found, 0)


@triton.jit
def _now_ns() -> tl.tensor:
    return 0 if INTERPRETED else globaltimer()


@triton.jit
def _divide(
    chosen: tl.tensor,
    missing: tl.tensor,
    pinned: tl.tensor,
    orders: tl.tensor,
    GROUPS: tl.constexpr,
    USES_PCIE: tl.constexpr,
) -> Any:
    """The groups of each pick that the GPU reads across PCIe, and the CPU's picks."""
    share = tl.load(orders + 1) if USES_PCIE else 0
    # The GPU's picks, in WHOLE_SHARE, for an equal finish. The CPU reads all of a shared pick's
    # down matrix, so what it is spared is two thirds of what the GPU takes.
    due = tl.sum(missing.to(tl.int32)) * share
    whole, part = (
        due // _WHOLE_SHARE,
        due % _WHOLE_SHARE * _WHOLE_SHARE // (_WHOLE_SHARE - share // 3),
    )
    if tl.num_programs(0) > 1:  # the CPU joins several tokens' picks of an expert
        whole, part = (due + share) // _WHOLE_SHARE, 0
    groups = tl.minimum(part * GROUPS // _WHOLE_SHARE, GROUPS)
    # The GPU takes the last picks, since the CPU has most likely prefetched the first ones.
    place = tl.sum(pinned.to(tl.int32)) + 1 - tl.cumsum(pinned.to(tl.int32))
    taken = tl.where(pinned, tl.where(place <= whole, GROUPS, (place == whole + 1) * groups), 0)
    return taken, tl.where(missing & (taken < GROUPS), chosen + (taken << 16), -1)


@kernel
def post(
    x: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    addresses: tl.tensor,
    in_ram: tl.tensor,
    seen: tl.tensor,
    gpu_experts: tl.tensor,
    inputs: tl.tensor,
    posted_experts: tl.tensor,
    posted_weights: tl.tensor,
    posted: tl.tensor,
    clock: tl.tensor,
    orders: tl.tensor,
    turn: tl.int32,
    HIDDEN: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    GROUPS: tl.constexpr,
    USES_PCIE: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Gives each pick to one side, or shares it. `orders` has the first ticket and PCIe's share.

    A pick that the GPU reads from pinned RAM goes by its number in the table's second half. One
    of a lone token's may be shared: each side's pick then has, in its upper half, how many of the
    expert's GROUPS of hidden columns are the other's. The GPU has the first ones.
    """
    begin(EARLY)
    token = tl.program_id(0)
    columns = tl.arange(0, triton.next_power_of_2(HIDDEN))
    ranks = tl.arange(0, triton.next_power_of_2(TOP_K))
    places, picks = token * HIDDEN + columns, token * TOP_K + ranks
    tl.store(inputs + places, tl.load(x + places, columns < HIDDEN), columns < HIDDEN)
    chosen = tl.load(experts + picks, ranks < TOP_K, -1)
    missing, found = _pinned_addresses(chosen, addresses, in_ram, EXPERTS)
    if in_ram is not None:  # an expert may arrive between two warps' reads, and all must agree
        tl.store(seen + picks, found, ranks < TOP_K)
        tl.debug_barrier()
        found = tl.load(seen + picks, ranks < TOP_K, 0, volatile=True)
    taken, left = _divide(chosen, missing, found != 0, orders, GROUPS, USES_PCIE)
    if in_ram is not None:  # the CPU must know what the GPU reads, and leave it in its slot
        tl.store(addresses + EXPERTS + chosen, found, taken > 0)
        left = tl.where(taken == GROUPS, -2 - chosen, left)
    for_gpu = tl.where(taken > 0, chosen + EXPERTS + (GROUPS - taken << 16), chosen)
    tl.store(gpu_experts + picks, for_gpu, ranks < TOP_K)
    tl.store(posted_experts + picks, left, ranks < TOP_K)
    tl.store(posted_weights + picks, tl.load(weights + picks, ranks < TOP_K), ranks < TOP_K)
    _publish(posted + token, tl.load(orders) + turn)
    tl.atomic_add(
        clock + _PICKS, tl.sum(taken).to(tl.int64) * _WHOLE_SHARE // GROUPS, sem="relaxed"
    )
    tl.store(clock + _START_NS, _now_ns(), token == 0)


@kernel
def forecast(
    experts: tl.tensor,
    addresses: tl.tensor,
    in_ram: tl.tensor,
    orders: tl.tensor,
    forecast_picks: tl.tensor,
    forecast_ticket: tl.tensor,
    turn: tl.int32,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    GROUPS: tl.constexpr,
    USES_PCIE: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Which of a lone token's likely picks `post` would leave to the CPU."""
    begin(EARLY)
    ranks = tl.arange(0, triton.next_power_of_2(TOP_K))
    chosen = tl.load(experts + ranks, ranks < TOP_K, -1)
    missing, found = _pinned_addresses(chosen, addresses, in_ram, EXPERTS)
    _, left = _divide(chosen, missing, found != 0, orders, GROUPS, USES_PCIE)
    tl.store(forecast_picks + ranks, left, ranks < TOP_K)
    if in_ram is not None:  # a read from disk is too costly to start on a stale forecast
        _publish(forecast_ticket, tl.load(orders) + turn)


@triton.jit
def _await(
    answered: tl.tensor, timed_out: tl.tensor, ticket: tl.tensor, start_ns: tl.tensor
) -> None:
    """A time-out sets `timed_out`, which ends every later wait at once."""
    polls = 0
    waiting = _read_flag(answered) != ticket
    while waiting:
        waiting = _read_flag(answered) != ticket
        if polls % 64 == 0:  # each read crosses the bus, and would delay the next
            late = _now_ns() - start_ns > _TIMEOUT_NS
            tl.store(
                timed_out + tl.zeros((256,), tl.int32), 1, late
            )  # from whichever thread is late
            waiting &= _read_flag(timed_out) == 0
        polls += 1


@kernel
def await_answer(
    answered: tl.tensor,
    timed_out: tl.tensor,
    orders: tl.tensor,
    turn: tl.int32,
    EARLY: tl.constexpr,
) -> None:
    wait(EARLY)
    _await(answered, timed_out, tl.load(orders) + turn, _now_ns())


@kernel
def collect(
    residual: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    answered: tl.tensor,
    timed_out: tl.tensor,
    clock: tl.tensor,
    orders: tl.tensor,
    turn: tl.int32,
    HIDDEN: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    begin(EARLY)
    ticket, start_ns = tl.load(orders) + turn, _now_ns()
    if tl.program_id(0) == 0:
        across = tl.atomic_xchg(clock + _PICKS, 0, sem="relaxed")
        spent_ns = start_ns - tl.load(clock + _START_NS)
        tl.atomic_add(clock + tl.where(across > 0, _PCIE_NS, _GPU_NS), spent_ns, sem="relaxed")
        tl.atomic_add(clock + _PCIE_PICKS, across, sem="relaxed")
    if tl.num_programs(0) <= _MOST_POLLING:
        _await(answered, timed_out, ticket, start_ns)
    columns = tl.arange(0, triton.next_power_of_2(HIDDEN))
    number, inside = tl.program_id(0), columns < HIDDEN
    answer = tl.load(outputs + number * HIDDEN + columns, inside)
    places = residual + (number if rows is None else tl.load(rows + number)) * HIDDEN + columns
    tl.store(places, tl.load(places, inside) + answer, inside)
