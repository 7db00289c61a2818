"""Log probabilities: found on the device, and unpacked on the host."""

import torch
from torch import Tensor

from localmla.engine.events import Logprobs


def top_logprobs(logits: Tensor, tokens: Tensor, alternatives: int) -> Tensor:
    """float32 `[rows, ids and logprobs, 1 + alternatives]`: a row's token, then the best."""
    logprobs = logits.log_softmax(1)
    best = logprobs.topk(min(alternatives, logits.shape[1])).indices
    ids = torch.cat([tokens.clamp(min=0).long()[:, None], best], 1)
    return torch.stack([ids.float(), logprobs.gather(1, ids)], 1)


def unpack_logprobs(packed: Tensor) -> list[Logprobs]:
    """Of what `top_logprobs` gave."""
    return [
        Logprobs(int(ids[0]), chosen, list(zip(map(int, ids[1:]), others, strict=True)))
        for ids, (chosen, *others) in packed.tolist()
    ]
