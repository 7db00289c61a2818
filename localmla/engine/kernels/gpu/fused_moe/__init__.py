"""A few tokens through the dense MLP and their experts: a launch for gate and up, then down.

Between the two launches, a token's hidden state lies in groups of 32 levels with a step each:
first the dense MLP's groups, then each pick's. A group has ROOM bytes, which hold the planes of
its chunks one after the other.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from localmla.engine.kernels.gpu import tiles
from localmla.engine.kernels.gpu.common import numbers_below
from localmla.engine.kernels.gpu.device import Device
from localmla.engine.kernels.gpu.fused_moe.downs import add_downs
from localmla.engine.kernels.gpu.fused_moe.gates import open_gates
from localmla.engine.kernels.gpu.packed import NO_MLP, MlpPacking, by_layout
from localmla.engine.kernels.weights import FeedForward, Routing
from localmla.sizes import ceil_div

_ABSENT = None, NO_MLP


def add_feed_forward(
    device: Device,
    out: Tensor,
    x: Tensor,
    block: FeedForward,
    routing: Routing | None,
    dense_out: Tensor | None = None,
) -> None:
    """`out += block(x)`, or with `dense_out`: `dense_out = dense(x)` and `out = experts(x)`."""
    dense = by_layout(block.dense)[0] if block.dense else _ABSENT
    layouts = by_layout(block.experts) if block.experts and routing else [_ABSENT]
    # Experts with different layouts take two launches for each, and the dense MLP joins the first.
    # All read `x` before any adds to `out`, which may be the same.
    second_launches = []
    for routed in layouts:
        outs = out, dense_out
        second_launches.append(_launch_gates(device, outs, x, block, routing, dense, routed))
        dense, dense_out = _ABSENT, None
    for launch_downs in second_launches:
        launch_downs()


def _launch_gates(
    device: Device,
    outs: tuple[Tensor, Tensor | None],
    x: Tensor,
    block: FeedForward,
    routing: Routing | None,
    dense: tuple[Tensor | None, MlpPacking],
    routed: tuple[Tensor | None, MlpPacking],
) -> Callable[[], None]:
    """Returns the function that launches the down matrices on the result."""
    count, hidden = x.shape
    (dense_table, dense_mlp), (expert_table, expert_mlp) = dense, routed
    dense_down, expert_down = dense_mlp.down, expert_mlp.down
    assert dense_down.codec and expert_down.codec
    room = 32 * max(dense_down.codec.input_bytes, expert_down.codec.input_bytes)
    experts, weights = routing if routing and block.experts else (None, None)
    count_of_experts = len(block.experts.slots) if block.experts else 0
    top_k = 0 if experts is None else experts.shape[1]
    first_biases, down_biases = block.biases if block.biases and top_k else (None, None)
    gains, eps = (block.norm.weight, block.norm.eps) if block.norm else (None, 0.0)
    assert not block.dense_norm or block.dense_norm.eps == eps
    groups = (dense_down.columns + top_k * expert_down.columns) // 32
    levels = x.new_empty(count, groups, room, dtype=torch.uint8)
    steps = x.new_empty(count, groups)
    dense_tile, tile = tiles.gates((expert_mlp if top_k else dense_mlp).gate, dense_mlp.gate, count)
    dense_programs = count // dense_tile.tokens * dense_down.columns // 32
    expert_programs = count * top_k * expert_down.columns // 32
    device.launch(
        open_gates,
        (dense_programs + expert_programs,),
        x,
        gains,
        eps,
        block.dense_norm.weight if block.dense_norm else None,
        block.dense_gate,
        first_biases,
        dense_table,
        expert_table,
        experts,
        weights,
        levels,
        steps,
        count,
        HIDDEN=hidden,
        DENSE=dense_mlp,
        EXPERT=expert_mlp,
        EXPERTS=count_of_experts,
        TOP_K=top_k,
        ROOM=room,
        ACTIVATION=block.activation,
        DENSE_TILE=dense_tile,
        TILE=tile,
        num_warps=tile.warps,
        maxnreg=tiles.GATE_REGISTERS,
    )
    tile = tiles.downs(device, expert_down if top_k else dense_down, groups, count)
    expert_tiles = ceil_div(top_k * expert_down.columns, expert_down.chunk * tile.chunks)
    dense_tiles = ceil_div(dense_down.columns, dense_down.chunk * tile.chunks)
    return functools.partial(
        device.launch,
        add_downs,
        (count, ceil_div(hidden, tile.rows)),
        *outs,
        block.scale,
        down_biases,
        None if down_biases is None else weights,
        dense_table,
        expert_table,
        experts,
        levels,
        steps,
        HIDDEN=hidden,
        DENSE=dense_down,
        EXPERT=expert_down,
        EXPERTS=count_of_experts,
        TOP_K=top_k,
        ROOM=room,
        TILE=tile,
        EXPERT_AHEAD=numbers_below(min(tile.ahead, expert_tiles)),
        DENSE_AHEAD=numbers_below(min(tile.ahead - expert_tiles, dense_tiles)),
        num_warps=tile.warps,
    )
