"""Each token's experts, from a product in float32."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from localmla.engine.kernels.gpu.common import begin, kernel, power_of_two, release_next, wait
from localmla.engine.kernels.gpu.device import Device
from localmla.engine.kernels.gpu.gemv import gemv
from localmla.engine.kernels.weights import Norm, Router, Routing
from localmla.sizes import ceil_div

_MOST_FOR_GEMV = 64
_TOKENS, _DEPTH = tl.constexpr(32), tl.constexpr(64)
_MOST_EXPERTS = 128  # of one program of `_router_logits`
_STRUCK = tl.constexpr(-(2**31))


@triton.jit
def _in_two_parts(x: tl.tensor) -> Any:
    """Two bf16 numbers hold 16 bits of each, and go through tensor cores."""
    coarse = (x.to(tl.int32, bitcast=True) + 0x8000 & ~0xFFFF).to(tl.float32, bitcast=True)
    return coarse.to(tl.bfloat16), (x - coarse).to(tl.bfloat16)


@kernel
def _router_logits(
    x: tl.tensor,
    norm: tl.tensor,
    eps: float,
    matrix: tl.tensor,
    logits: tl.tensor,
    count: tl.int32,
    HIDDEN: tl.constexpr,
    EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    begin(EARLY)
    experts = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    tokens = tl.program_id(1) * _TOKENS + tl.arange(0, _TOKENS)[:, None]
    sums, squares = tl.zeros((ROWS, _TOKENS), tl.float32), tl.zeros((_TOKENS, _DEPTH), tl.float32)
    for start in tl.range(0, HIDDEN, _DEPTH, num_stages=3):
        columns = start + tl.arange(0, _DEPTH)
        inside = columns < HIDDEN
        values = tl.load(x + tokens * HIDDEN + columns, (tokens < count) & inside, 0.0)
        weights = tl.load(matrix + experts * HIDDEN + columns, (experts < EXPERTS) & inside, 0.0)
        squares += values * values
        coarse, fine = _in_two_parts(tl.trans(values * tl.load(norm + columns, inside, 0.0)))
        if weights.dtype == tl.bfloat16:
            sums += tl.dot(weights, coarse, tl.dot(weights, fine))
        else:
            weights, rest = _in_two_parts(weights.to(tl.float32))
            sums += tl.dot(weights, coarse, tl.dot(weights, fine, tl.dot(rest, coarse)))
    results = tl.trans(sums) * tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / HIDDEN + eps)
    experts = tl.trans(experts)
    tl.store(logits + tokens * EXPERTS + experts, results, (tokens < count) & (experts < EXPERTS))


@triton.jit
def ordered(x: tl.tensor) -> tl.tensor:
    """Integers in the floats' order: a warp finds their maximum in one instruction."""
    bits = x.to(tl.int32, bitcast=True)
    return tl.maximum(bits ^ (bits >> 31 & 0x7FFFFFFF), _STRUCK + 1)


@triton.jit
def _rank_best(merits: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Each one's rank among the best `COUNT`, or -1. Of equals, the first wins."""
    numbers = tl.arange(0, merits.shape[0])
    ranks = tl.full(merits.shape, -1, tl.int32)
    for rank in tl.static_range(COUNT):
        best = numbers == tl.min(tl.where(merits == tl.max(merits), numbers, merits.shape[0]))
        ranks, merits = tl.where(best, rank, ranks), tl.where(best, _STRUCK, merits)
    return ranks


@triton.jit
def _in_best_groups(merits: tl.tensor, M: tl.constexpr) -> Any:
    numbers, groups = tl.arange(0, merits.shape[0]), tl.arange(0, triton.next_power_of_2(M.groups))
    member = numbers[None, :] // (M.experts // M.groups) == groups[:, None]
    # Threads would disagree on a maximum with NaN in it, and might leave a pick unwritten.
    merits = tl.where(merits == merits, merits, 0.0)
    table = tl.where(member, merits[None, :], -float("inf"))
    group_merits, places = tl.max(table, 1, return_indices=True)
    if M.biased:
        group_merits += tl.max(
            tl.where(numbers[None, :] == places[:, None], -float("inf"), table), 1
        )
    ranks = _rank_best(tl.where(groups < M.groups, ordered(group_merits), _STRUCK), M.kept_groups)
    return tl.max((member & (ranks[:, None] >= 0)).to(tl.int32), 0) > 0


@kernel
def _pick_experts(
    logits: tl.tensor,
    bias: tl.tensor,
    logit_bias: tl.tensor,
    expert_scales: tl.tensor,
    table: tl.tensor,
    tokens: tl.tensor,
    positions: tl.tensor,
    usage: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    M: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    release_next(EARLY)
    token, numbers = tl.program_id(0), tl.arange(0, triton.next_power_of_2(M.experts))
    eligible = numbers < M.experts
    real = tl.load(positions + token) >= 0
    offsets = 0.0 if bias is None else tl.load(bias + numbers, eligible, 0.0)
    if logit_bias is not None:
        shifts = tl.load(logit_bias + numbers, eligible, 0.0)
    if expert_scales is not None:
        factors = tl.load(expert_scales + numbers, eligible, 0.0)
    wait(EARLY)
    raw = tl.load(logits + token * M.experts + numbers, eligible, -float("inf"))
    if logit_bias is not None:
        raw += shifts
    if M.sigmoid:
        scores = tl.sigmoid(raw)
    elif M.root_softplus:  # 1 + small would lose a score that normalizing may make large again
        small = tl.exp(-tl.abs(raw))
        rest = tl.where(small < 0.01, small - small * small / 2, tl.log(1 + small))
        scores = tl.sqrt(tl.maximum(raw, 0.0) + rest)
    else:
        scores = tl.exp(raw - tl.max(raw))
        scores /= tl.sum(scores)
    if M.groups > 1:
        eligible &= _in_best_groups(scores + offsets, M)
    if table is None:
        merits = ordered(scores + offsets)
    else:
        merits, listed = tl.zeros_like(numbers), table + tl.load(tokens + token) * M.top_k
        for place in range(M.top_k):
            merits += (numbers == tl.load(listed + place)).to(tl.int32)
        scores *= merits
    ranks = _rank_best(tl.where(eligible, merits, _STRUCK), M.top_k)
    picked = ranks >= 0
    if M.normalize:
        scores /= tl.sum(tl.where(picked, scores, 0.0)) + 1e-20
    if expert_scales is not None:
        scores *= factors
    tl.store(experts + token * M.top_k + ranks, tl.where(real, numbers, -1), picked)
    tl.store(weights + token * M.top_k + ranks, scores * M.scale, picked)
    tl.atomic_add(usage + numbers, 1, picked & real, sem="relaxed")


def route(
    device: Device,
    x: Tensor,
    norm: Norm,
    router: Router,
    positions: Tensor,
    tokens: Tensor | None = None,
) -> Routing:
    """Without `tokens`, a router with a table of picks goes by its scores."""
    (count, hidden), mixture = x.shape, router.mixture
    logits = x.new_empty(count, mixture.experts)
    if power_of_two(count) <= _MOST_FOR_GEMV:
        gemv(device, x, router.matrix, norm, logits)
    else:
        rows = min(_MOST_EXPERTS, power_of_two(mixture.experts, 16))
        grid = ceil_div(mixture.experts, rows), ceil_div(count, _TOKENS.value)
        operands = x, norm.weight, norm.eps, router.matrix.codes
        device.launch(_router_logits, grid, *operands, logits, count, hidden, mixture.experts, rows)
    shape = count, mixture.top_k
    routing = Routing(x.new_empty(shape, dtype=torch.int32), x.new_empty(shape))
    hashing = (None, None) if tokens is None else (router.picks, tokens)
    state = router.bias, router.logit_bias, router.expert_scales, *hashing, positions, router.usage
    device.launch(_pick_experts, (count,), logits, *state, *routing, mixture, num_warps=1)
    return routing
