"""What the sampler remembers of each slot, and the logprobs that go with its tokens."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from localmla.engine.events import Logprobs
from localmla.engine.request import Guide
from localmla.platform.allocation import threadless
from localmla.sizes import ceil_div


class SamplerState(NamedTuple):
    """Each has a row for each slot."""

    seen: Tensor  # int32: twice a token's count in the reply, plus one if it is in the prompt
    bias: Tensor  # float32, added to the logits after the penalties
    allowed: Tensor  # int32: a bit for each token, low bits first

    @classmethod
    def create(cls, slots: int, vocabulary: int, device: torch.device) -> "SamplerState":
        seen = torch.zeros(slots, vocabulary, dtype=torch.int32, device=device)
        return cls(seen, seen.float(), seen.new_full((slots, ceil_div(vocabulary, 32)), -1))

    def branch(self, slot: int, first: int, tokens: list[int]) -> None:
        """The slots from `first` on become as `slot` would be after each of these tokens."""
        seen, bias, allowed = map(threadless, self)
        end = first + len(tokens)
        seen[first:end], bias[first:end], allowed[first:end] = seen[slot], bias[slot], -1
        for row, token in enumerate(tokens, first):
            counts = seen[row:end, token]
            counts += 2

    def adopt(self, slot: int, branch: int) -> None:
        seen = threadless(self.seen)
        seen[slot] = seen[branch]


def allowed_by(guide: Guide, words: int) -> np.ndarray:
    """A row of `SamplerState.allowed`."""
    allowed = guide.allowed()
    row = np.full(words, -1 if allowed is None else 0, np.int32)
    if allowed is not None:
        row[: len(allowed)] = allowed[:words]
    return row


def score(logits: Tensor, tokens: Tensor, alternatives: int) -> Tensor:
    """For each row, float32 ids and then their logprobs: its token's, then the likeliest ones'."""
    logprobs = logits.log_softmax(1)
    best = logprobs.topk(min(alternatives, logits.shape[1])).indices
    ids = torch.cat([tokens.clamp(min=0).long()[:, None], best], 1)
    return torch.stack([ids.float(), logprobs.gather(1, ids)], 1)


def logprobs_of(scores: Tensor) -> list[Logprobs]:
    return [
        Logprobs(int(ids[0]), own, list(zip(map(int, ids[1:]), others, strict=True)))
        for ids, (own, *others) in scores.tolist()
    ]
