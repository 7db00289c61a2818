"""The reference for the sampler."""

import torch
from torch import Tensor
from torch.nn import functional

from localmla.engine.kernels.interface import (
    BANNED,
    NOT_FINITE,
)
from localmla.engine.kernels.sampler_state import SamplerState


class SamplingKernels:
    def sample(self, logits: Tensor, params: Tensor, slots: Tensor, state: SamplerState) -> Tensor:
        tokens = []
        for row, (*settings, draw), slot in zip(logits, params.tolist(), slots, strict=True):
            token = NOT_FINITE
            if row.isfinite().all():
                slot_state = SamplerState(*(table[slot] for table in state))
                cumulative = sampling_weights(row, slot_state, *settings).double().cumsum(0)
                token = int((cumulative <= draw * cumulative[-1]).sum())
                token = min(token, int(cumulative.argmax()))
                state.seen[slot, token] += 2
            tokens.append(token)
        return torch.tensor(tokens, dtype=torch.int32, device=logits.device)

    def fill_in(self, tokens: Tensor, slots: Tensor, sampled: Tensor) -> Tensor:
        return torch.where(tokens < 0, sampled[slots], tokens).clamp(min=0)


def sampling_weights(logits: Tensor, slot: SamplerState, *params: float) -> Tensor:
    """Each token's chance, up to a common factor. Tokens that tie are kept or cut together."""
    temperature, top_k, top_p, min_p, repetition, presence, frequency = params
    seen, bias, allowed = slot
    penalized = torch.where(logits > 0, logits / repetition, logits * repetition)
    logits = torch.where(seen > 0, penalized, logits)
    logits = logits - frequency * (seen >> 1) - presence * (seen > 1) + bias
    tokens = torch.arange(len(logits), device=logits.device)
    logits = torch.where(allowed[tokens // 32] >> tokens % 32 & 1 == 1, logits, BANNED)
    if temperature == 0:
        return functional.one_hot(logits.argmax(), len(logits)).float()
    weights = ((logits - logits.max()) / temperature).exp()
    ranked = weights.sort(descending=True).values
    if 0 < top_k < len(ranked):
        ranked = ranked[ranked >= ranked[int(top_k) - 1]]
    if top_p < 1:
        cumulative = ranked.double().cumsum(0)
        ranked = ranked[: int((cumulative < top_p * cumulative[-1]).sum()) + 1]
    return weights * (weights >= max(float(ranked[-1]), min_p))
