"""The second launch: the down matrices of all of a token's MLPs, as one sum."""

import triton
import triton.language as tl

from localmla.engine.kernels.gpu.chunks import load_chunks, multiply_chunks
from localmla.engine.kernels.gpu.common import along_first_axis, kernel, release_next, wait
from localmla.engine.kernels.gpu.fused_moe.picks import address_of, number_of
from localmla.engine.kernels.gpu.packed import matrix_at, prefetch_rows


@triton.jit
def _prefetch_downs(
    addresses: tl.tensor,
    experts: tl.tensor,
    first: tl.tensor,
    W: tl.constexpr,
    EXPERTS: tl.constexpr,
    PICKS: tl.constexpr,
    ROWS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    for pick in tl.static_range(PICKS if EARLY else 0):
        expert = 0 if experts is None else tl.load(experts + pick)
        address = tl.load(addresses + expert, (expert >= 0) & (expert < EXPERTS), 0)
        prefetch_rows(matrix_at(address, W), first, tl.where(address != 0, ROWS, 0), W, EARLY)


@triton.jit
def _load_downs(
    addresses: tl.tensor,
    experts: tl.tensor,
    rows: tl.tensor,
    chunks: tl.tensor,
    W: tl.constexpr,
    PICKS: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """Joins the picked experts' down rows end to end, which keeps all threads busy at any width."""
    ROW_CHUNKS: tl.constexpr = W.columns // W.chunk
    expert = tl.where(chunks < PICKS * ROW_CHUNKS, 0, -1)
    if experts is not None:
        expert = tl.load(experts + chunks // ROW_CHUNKS, expert == 0, -1)
    group = chunks % ROW_CHUNKS // (32 // W.chunk)
    address = address_of(addresses, expert, group, W.columns // 32)
    held = address != 0
    return load_chunks(matrix_at(address, W), rows, chunks % ROW_CHUNKS, held, W, TILE), held


@triton.jit
def _multiply_downs(
    downs: tl.tuple,
    chunks: tl.tensor,
    levels: tl.tensor,
    steps: tl.tensor,
    W: tl.constexpr,
    ROOM: tl.constexpr,
) -> tl.tensor:
    GROUP_CHUNKS: tl.constexpr = 32 // W.chunk
    loaded, held = downs
    groups = chunks // GROUP_CHUNKS
    starts = groups * (ROOM // 4) + chunks % GROUP_CHUNKS * (4 * W.planes)
    places = levels.to(tl.pointer_type(tl.int32)) + starts[:, None, None] + tl.arange(0, 4)
    first = tl.load(along_first_axis(places, 4), held[:, None, None], 0)
    if W.planes == 1:
        second = first
    else:
        second = tl.load(along_first_axis(places + 4, 4), held[:, None, None], 0)
    return multiply_chunks(loaded, first, second, W) * tl.load(steps + groups, held, 0.0)[:, None]


@triton.jit
def _sum_downs(
    ahead: tl.tuple,
    addresses: tl.tensor,
    experts: tl.tensor,
    rows: tl.tensor,
    levels: tl.tensor,
    steps: tl.tensor,
    W: tl.constexpr,
    PICKS: tl.constexpr,
    ROOM: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Each thread's sums for its `rows`. The first tiles were loaded `ahead`."""
    CHUNKS: tl.constexpr = TILE.chunks
    sums = tl.zeros(rows.shape, tl.float32)
    for tile in tl.static_range((PICKS * W.columns // W.chunk + CHUNKS - 1) // CHUNKS):
        chunks = tl.arange(0, rows.shape[0]) % CHUNKS + tile * CHUNKS
        if tile < len(ahead):
            downs = ahead[tile]
        else:
            downs = _load_downs(addresses, experts, rows, chunks, W, PICKS, TILE)
        sums += _multiply_downs(downs, chunks, levels, steps, W, ROOM)
    return sums


@triton.jit
def _sum_teams(sums: tl.tensor, CHUNKS: tl.constexpr) -> tl.tensor:
    teams = tl.reshape(sums, (sums.shape[0] // CHUNKS, CHUNKS, sums.shape[1]))
    return tl.reshape(tl.sum(teams, 1), (sums.numel // CHUNKS,))


@triton.jit
def _sum_biases(
    biases: tl.tensor,
    addresses: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    rows: tl.tensor,
    W: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
) -> tl.tensor:
    """The weighted down biases of the picks whose first hidden columns are computed here."""
    ranks = tl.arange(0, triton.next_power_of_2(TOP_K))[:, None]
    picks = tl.load(experts + ranks, ranks < TOP_K, -1)
    held = address_of(addresses, picks, 0, W.columns // 32) != 0
    chosen = tl.load(biases + number_of(picks, EXPERTS) * W.rows + rows, held, 0.0)
    return tl.sum(chosen * tl.load(weights + ranks, held, 0.0), 0)


@kernel
def add_downs(
    out: tl.tensor,
    dense_out: tl.tensor,
    scale: float,
    biases: tl.tensor,
    weights: tl.tensor,
    dense: tl.tensor,
    addresses: tl.tensor,
    experts: tl.tensor,
    levels: tl.tensor,
    steps: tl.tensor,
    HIDDEN: tl.constexpr,
    DENSE: tl.constexpr,
    EXPERT: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    ROOM: tl.constexpr,
    TILE: tl.constexpr,
    EXPERT_AHEAD: tl.tuple,
    DENSE_AHEAD: tl.tuple,
    EARLY: tl.constexpr,
) -> None:
    """With `dense_out`, the dense MLP's result is stored there, and the experts' in `out`.

    The threads form teams, each with some of the rows and a thread for each chunk. They load their
    first tiles into registers while `open_gates` still runs.
    """
    ROWS: tl.constexpr = TILE.rows
    CHUNKS: tl.constexpr = TILE.chunks
    TEAM_ROWS: tl.constexpr = ROWS * CHUNKS // (32 * TILE.warps)
    release_next(EARLY)
    token, first = tl.program_id(0), tl.program_id(1) * ROWS
    rows = first + tl.arange(0, ROWS)
    if DENSE.columns:
        _prefetch_downs(dense, None, first, DENSE, 1, 1, ROWS, EARLY and TILE.prefetches)
    if TOP_K:
        experts += token * TOP_K
        _prefetch_downs(
            addresses, experts, first, EXPERT, EXPERTS, TOP_K, ROWS, EARLY and TILE.prefetches
        )
    if biases is not None:
        weights += token * TOP_K
        bias = _sum_biases(biases, addresses, experts, weights, rows, EXPERT, EXPERTS, TOP_K)
    threads = tl.arange(0, 32 * TILE.warps)
    team_rows = first + threads[:, None] // CHUNKS * TEAM_ROWS + tl.arange(0, TEAM_ROWS)
    chunks = threads % CHUNKS
    of_experts = [
        _load_downs(addresses, experts, team_rows, chunks + i * CHUNKS, EXPERT, TOP_K, TILE)
        for i in EXPERT_AHEAD
    ]
    of_dense = [
        _load_downs(dense, None, team_rows, chunks + i * CHUNKS, DENSE, 1, TILE)
        for i in DENSE_AHEAD
    ]
    wait(EARLY)
    group = token * ((DENSE.columns + TOP_K * EXPERT.columns) // 32)
    levels, steps = levels + group * ROOM, steps + group
    dense_sums = _sum_downs(of_dense, dense, None, team_rows, levels, steps, DENSE, 1, ROOM, TILE)
    levels, steps = levels + DENSE.columns // 32 * ROOM, steps + DENSE.columns // 32
    sums = _sum_downs(
        of_experts, addresses, experts, team_rows, levels, steps, EXPERT, TOP_K, ROOM, TILE
    )
    if dense_out is None:
        sums += dense_sums
    places, results = out + token * HIDDEN + rows, _sum_teams(sums, CHUNKS)
    if biases is not None:
        results += bias
    if dense_out is None:
        tl.atomic_add(places, results * scale, sem="relaxed")
    else:
        tl.store(places, results * scale)
        tl.store(dense_out + token * HIDDEN + rows, _sum_teams(dense_sums, CHUNKS) * scale)
