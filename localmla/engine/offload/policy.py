"""Which experts deserve a slot in VRAM. It touches no device, so it can replay a trace."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

HALF_LIFE_TOKENS = 64
STEPS_PER_REVIEW = 4
MOST_SWAPS = 16  # in one review
EMPTY = -1


class Swap(NamedTuple):
    slot: int
    expert: int  # numbered through all layers


class Policy:
    """Counts picks with decay, and swaps only for a lead that is more than chance."""

    def __init__(self, layers: int, experts: int) -> None:
        self.counts = np.zeros((layers, experts))

    def observe(self, picks: np.ndarray, tokens: int) -> None:
        """`picks` is `[layers, experts]`: how often these tokens picked each."""
        fade = 0.5 ** (1 / HALF_LIFE_TOKENS)
        mean_weight = (1 - fade**tokens) / (1 - fade) / tokens
        self.counts = self.counts * fade**tokens + picks * mean_weight

    def review(self, occupants: dict[int, int], outside: np.ndarray) -> list[Swap]:
        """`occupants` has the expert in each slot that may change; `outside`, the candidates."""
        experts = self.counts.shape[1]
        # Among equals, as at a first start, the layers take turns.
        merits = (self.counts - 1e-9 * np.arange(experts)).ravel()
        candidates = np.flatnonzero(outside)
        candidates = candidates[np.argsort(-merits[candidates], kind="stable")]
        slots, held = np.array(list(occupants), int), np.array(list(occupants.values()), int)
        held_merits = np.where(held == EMPTY, -np.inf, merits[held])
        weakest = np.argsort(held_merits, kind="stable")[: len(candidates)]
        swaps: list[Swap] = []
        for index, expert in zip(weakest, candidates, strict=False):
            if held[index] != EMPTY:
                ours, theirs = merits[expert], held_merits[index]
                chance = max(2, 2 * abs(ours + theirs) ** 0.5)
                if len(swaps) >= MOST_SWAPS or ours - theirs < chance:
                    break
            swaps.append(Swap(int(slots[index]), int(expert)))
        return swaps


def count_picks(routed: np.ndarray, shape: Sequence[int], visited: Sequence[int]) -> np.ndarray:
    """`[tokens, visits, top_k]` experts to `[layers, experts]` counts. Visits have these layers."""
    layers, experts = shape
    numbers = routed + experts * np.asarray(visited)[:, None]
    return np.bincount(numbers[routed >= 0], minlength=layers * experts).reshape(layers, experts)


def replay(trace: np.ndarray, experts: int, share: float) -> tuple[float, float]:
    """The hit rate and the uploads for each token, from a cold start with this share in VRAM."""
    policy = Policy(trace.shape[1], experts)
    occupants = dict.fromkeys(range(round(share * policy.counts.size)), EMPTY)
    outside = np.ones(policy.counts.size, bool)
    hits = uploads = 0
    for step, routed in enumerate(trace):
        if step % STEPS_PER_REVIEW == 0:
            for slot, expert in policy.review(occupants, outside):
                if occupants[slot] != EMPTY:
                    outside[occupants[slot]] = True
                    uploads += 1
                occupants[slot], outside[expert] = expert, False
        picks = count_picks(routed[None], policy.counts.shape, range(len(routed)))
        hits += int(picks.ravel()[~outside].sum())
        policy.observe(picks, 1)
    return hits / trace.size, uploads / len(trace)
