"""A grammar's next tokens, as the sampling kernel takes them."""

import numpy as np

from localmla.engine.request import GrammarMatcher


def grammar_mask(matcher: GrammarMatcher, words: int) -> np.ndarray:
    """A row of `SamplerState.allowed`."""
    allowed = matcher.allowed()
    mask = np.full(words, -1 if allowed is None else 0, np.int32)
    if allowed is not None:
        mask[: len(allowed)] = allowed[:words]
    return mask


def mask_allows(mask: np.ndarray, token: int) -> bool:
    return bool(int(mask[token // 32]) >> token % 32 & 1)
