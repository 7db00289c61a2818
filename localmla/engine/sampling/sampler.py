"""Draws tokens on the device, and keeps each sequence's penalties, bias and mask there."""

import itertools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from localmla.engine.cache.block_table import BlockTable
from localmla.engine.kernels.interface import Kernels
from localmla.engine.kernels.sampler_state import SamplerState
from localmla.engine.planning.plan import MAX_VERIFIED_TOKENS, Plan
from localmla.engine.request import Sampling
from localmla.engine.scheduler.step import ScheduledTokens, Step
from localmla.platform.allocation import threadless

GREEDY_PARAMS = Sampling().params(0.0)
_ANY_TOKEN = -1  # as a word of a grammar's mask: every bit is set


class Sampler:
    """Its slots are those of the sequences, then one for padding, then one for each draft token.

    A draft token's slot is a copy of its sequence's, with the draft tokens up to it counted as
    sampled. So every position is sampled exactly as without speculation.
    """

    def __init__(
        self,
        kernels: Kernels,
        plan: Plan,
        vocabulary: int,
        device: torch.device,
        write: Callable[[Tensor, np.ndarray], None],
        runs_ahead: bool,
    ) -> None:
        """If it `runs_ahead`, a step may take its input from the step before, on the device."""
        self.runs_ahead = runs_ahead
        self._kernels, self._write, self._padding_slot = kernels, write, plan.padding_slot
        slots = plan.padding_slot + 1 + plan.max_drafts
        self.state = SamplerState.create(slots, vocabulary, device)
        self.last_sampled = torch.zeros(slots, dtype=torch.int32, device=device)
        self._greedy = torch.tensor([GREEDY_PARAMS] * MAX_VERIFIED_TOKENS, device=device)
        self._owners: dict[int, BlockTable] = {}  # by slot
        self._accepted: dict[int, int] = {}  # by slot, the slot of its last accepted draft token
        self._masks: dict[int, np.ndarray] = {}  # by slot, the grammar's mask that the device has

    def prepare(self, step: Step) -> None:
        """Call it after the layers, which a GPU runs meanwhile. Grammars must be up to date."""
        for entry in step.scheduled:
            slot, mask = entry.sampler_slot, entry.sequence.grammar_mask
            if self._owners.get(slot) is not entry.table:
                self._fill_slot(entry)
            if entry.params and mask is not self._masks.get(slot):
                self._write(self.state.allowed[slot], mask)
                self._masks[slot] = mask
        while self._accepted:
            slot, draft_slot = self._accepted.popitem()
            seen = threadless(self.state.seen)
            seen[slot] = seen[draft_slot]
        for _, group in itertools.groupby(step.drafts, lambda draft: draft.sequence):
            drafts = list(group)
            first = drafts[0].sampler_slot
            self.branch(drafts[0].table.slot, first, [draft.tokens[0] for draft in drafts])
            if drafts[0].draft_mask is not None:
                masks = np.stack([draft.draft_mask for draft in drafts])
                self._write(self.state.allowed[first : first + len(masks)], masks)

    def branch(self, slot: int, first: int, tokens: list[int]) -> None:
        """Makes the slots from `first` on what `slot` would be after each of these tokens."""
        seen, bias, allowed = map(threadless, self.state)
        end = first + len(tokens)
        seen[first:end], bias[first:end], allowed[first:end] = seen[slot], bias[slot], _ANY_TOKEN
        for row, token in enumerate(tokens, first):
            counts = seen[row:end, token]
            counts += 2  # the lowest bit is for the prompt

    def accept(self, draft: ScheduledTokens) -> None:
        """Its sequence goes on from the token that was sampled after this draft token."""
        self._accepted[draft.table.slot] = draft.sampler_slot

    def rewind(self) -> None:
        """Before a step runs again: each slot will be filled anew from its sequence's tokens."""
        self._owners.clear()

    def inputs(self, tokens: Tensor, slots: Tensor) -> Tensor:
        """The tokens, with each `LAST_SAMPLED` replaced."""
        if not self.runs_ahead:
            return tokens
        return self._kernels.fill_in(tokens, slots, self.last_sampled)

    def sample(self, logits: Tensor, params: Tensor, slots: Tensor) -> Tensor:
        tokens = self._kernels.sample(logits, params, slots, self.state)
        if self.runs_ahead:
            self.last_sampled.scatter_(0, slots, tokens)
        return tokens

    def likeliest(self, logits: Tensor, slots_like: Tensor) -> Tensor:
        """Each row's argmax, by the kernel: torch's would wake threads that spin against ours."""
        slots = torch.full_like(slots_like, self._padding_slot)
        return self._kernels.sample(logits, self._greedy[: len(logits)], slots, self.state)

    def _fill_slot(self, entry: ScheduledTokens) -> None:
        sequence, slot, vocabulary = entry.sequence, entry.sampler_slot, self.state.seen.shape[1]
        seen, bias = np.zeros(vocabulary, np.int32), np.zeros(vocabulary, np.float32)
        seen[np.asarray(sequence.request.prompt)] = 1
        np.add.at(seen, sequence.output, 2)
        bias[list(sequence.request.logit_bias)] = list(sequence.request.logit_bias.values())
        self._write(self.state.seen[slot], seen)
        self._write(self.state.bias[slot], bias)
        self.state.allowed[slot].fill_(_ANY_TOKEN)
        self._accepted.pop(slot, None)
        self._masks.pop(slot, None)
        self._owners[slot] = entry.table
