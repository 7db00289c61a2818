"""The tensors of one layer's recurrent state."""

from dataclasses import dataclass

import torch
from torch import Tensor

from localmla.checkpoint.cache_specs import StateSpec


@dataclass(frozen=True, eq=False)
class StateCache:
    """A kernel reads one slot and writes another, as `Batch` says, and never updates in place."""

    tensors: tuple[Tensor, ...]  # float32 [state slots, *shape], for each shape of the spec

    @classmethod
    def create(cls, spec: StateSpec, slots: int, device: torch.device) -> "StateCache":
        zeros = (torch.zeros(slots, *s, dtype=torch.float32, device=device) for s in spec.shapes)
        return cls(tuple(zeros))
