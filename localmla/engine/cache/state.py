"""The tensors of one layer's recurrent state."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from localmla.checkpoint.cache_specs import StateSpec
from localmla.platform.allocation import allocate_zeros


@dataclass(frozen=True, eq=False)
class StateCache:
    """A kernel reads one slot and writes another, as `Batch` says, and never updates in place."""

    tensors: tuple[Tensor, ...]  # float32 [state slots, *shape], for each shape of the spec

    @classmethod
    def create(cls, spec: StateSpec, slots: int, device: torch.device) -> "StateCache":
        def table(shape: tuple[int, ...]) -> Tensor:
            octets = allocate_zeros(slots * math.prod(shape) * torch.float32.itemsize, device)
            return octets.view(torch.float32).view(slots, *shape)

        return cls(tuple(map(table, spec.shapes)))
