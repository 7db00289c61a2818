"""Joins the halves of a `SplitKvUp` for a prompt, whose keys and values are expanded together."""

import torch
import triton.language as tl

from localmla.engine.kernels.gpu.common import begin, kernel, power_of_two
from localmla.engine.kernels.gpu.device import Device
from localmla.engine.kernels.gpu.packed import expand, packing_of, parts_of
from localmla.engine.kernels.weights import SplitKvUp
from localmla.formats.matrix import Matrix


@kernel
def _join_kv_up(
    keys: tl.tuple,
    values: tl.tuple,
    out: tl.tensor,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    VALUE: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A program writes 32 columns of one head."""
    NOPE: tl.constexpr = KEYS.columns
    RANK: tl.constexpr = VALUES.columns
    begin(EARLY)
    head, first = tl.program_id(0), tl.program_id(1) * 32
    features, ranks = tl.arange(0, BLOCK)[:, None], first + tl.arange(0, 32)
    places = out + (head * (NOPE + VALUE) + features) * RANK + ranks
    weights = expand(keys, head * RANK + ranks[:, None], 0, KEYS, BLOCK)
    tl.store(places, tl.trans(weights), features < NOPE)
    weights = expand(values, head * VALUE + tl.minimum(features, VALUE - 1), first, VALUES, 32)
    tl.store(places + NOPE * RANK, weights, features < VALUE)


def join_kv_up(device: Device, kv_up: SplitKvUp, heads: int) -> Matrix:
    """In bf16, as tensor cores would take the weights anyway."""
    keys, values = packing_of(kv_up.keys.layout), packing_of(kv_up.values.layout)
    rows, value = heads * keys.columns + values.rows, values.rows // heads
    out = kv_up.keys.codes.new_empty(rows, values.columns, dtype=torch.bfloat16)
    device.launch(
        _join_kv_up,
        (heads, values.columns // 32),
        parts_of(kv_up.keys),
        parts_of(kv_up.values),
        out,
        KEYS=keys,
        VALUES=values,
        VALUE=value,
        BLOCK=power_of_two(max(keys.columns, value)),
    )
    return Matrix.plain(out)
