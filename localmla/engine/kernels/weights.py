"""Weights as the kernels take them."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from localmla.checkpoint.architecture import Activation, Mixture
from localmla.checkpoint.mixers.gqa import GroupedAttention
from localmla.checkpoint.mixers.mla import LatentAttention
from localmla.formats.format import Layout
from localmla.formats.matrix import Matrix


@dataclass(frozen=True, eq=False)
class Norm:
    """RMS normalisation."""

    weight: Tensor  # float32
    eps: float


@dataclass(frozen=True, eq=False)
class LatentHeads:
    spec: LatentAttention
    rope_table: Tensor  # float32 [positions, cos and sin, rope width / 2]
    latent_norm: Norm
    kv_up: Matrix  # [heads * (nope + value), rank]


@dataclass(frozen=True, eq=False)
class GroupedHeads:
    spec: GroupedAttention
    rope_table: Tensor  # float32 [positions, cos and sin, rope width / 2]
    query_norm: Norm | None  # as wide as one head or as all, by `spec.qk_norm`
    key_norm: Norm | None
    bias: Tensor | None  # float32, of queries, keys and values


@dataclass(frozen=True, eq=False)
class Mlps:
    """Gated MLPs of one shape, each a single run of bytes: gate and up rows, then down."""

    gate_up: Layout
    down: Layout
    memory: Tensor  # uint8 [those held here, bytes of one]
    slots: tuple[int | None, ...]  # each MLP's row of `memory`, or None if it is elsewhere
    addresses: Tensor  # int64: where each starts, or 0. It is all that a kernel knows of placement

    @property
    def width(self) -> int:
        return self.down.columns

    @staticmethod
    def table(memory: Tensor, slots: tuple[int | None, ...]) -> Tensor:
        starts = [0 if slot is None else memory[slot].data_ptr() for slot in slots]
        return torch.tensor(starts, dtype=torch.int64, device=memory.device)

    def bytes_of(self, number: int) -> Tensor:
        slot = self.slots[number]
        assert slot is not None
        return self.memory[slot]

    def matrices(self, slot: int) -> tuple[Matrix, Matrix]:
        memory, down_offset = self.memory[slot], self.gate_up.nbytes
        return Matrix.over(memory, self.gate_up), Matrix.over(memory[down_offset:], self.down)


@dataclass(frozen=True, eq=False)
class Router:
    mixture: Mixture
    matrix: Matrix
    bias: Tensor | None  # float32
    usage: Tensor  # int64 [experts]: how often each was picked


class Routing(NamedTuple):
    experts: Tensor  # int32 [tokens, top_k], best first; -1 in a padding row
    weights: Tensor  # float32 [tokens, top_k]


@dataclass(frozen=True, eq=False)
class FeedForward:
    """`scale * (dense(x) + sum of weight * expert(x))`, where `x` is the normalised input."""

    norm: Norm
    activation: Activation
    scale: float
    dense: Mlps | None
    experts: Mlps | None
