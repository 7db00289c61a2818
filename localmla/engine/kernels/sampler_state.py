"""What the sampling kernel remembers of each sequence."""

from typing import NamedTuple

import torch
from torch import Tensor

from localmla.sizes import ceil_div


class SamplerState(NamedTuple):
    """Each tensor has a row for each slot."""

    seen: Tensor  # int32: twice a token's count in the reply, plus one if it is in the prompt
    bias: Tensor  # float32, added to the logits after the penalties
    allowed: Tensor  # int32: a bit for each token, low bits first

    @classmethod
    def create(cls, slots: int, vocabulary: int, device: torch.device) -> "SamplerState":
        seen = torch.zeros(slots, vocabulary, dtype=torch.int32, device=device)
        return cls(seen, seen.float(), seen.new_full((slots, ceil_div(vocabulary, 32)), -1))
