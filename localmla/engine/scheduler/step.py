"""What the scheduler hands to the runner."""

from typing import Any, NamedTuple

from localmla.engine.cache.block_table import BlockTable, PageCopy, StateSlots
from localmla.engine.scheduler.sequence import Sequence


class ScheduledTokens(NamedTuple):
    """Consecutive tokens of one sequence: a prefill chunk, a token to decode or a draft token."""

    sequence: Sequence
    table: BlockTable
    start: int  # the position of the first
    tokens: list[int]
    states: StateSlots
    params: tuple[float, ...] | None  # the sampling parameters; None in the middle of a prompt
    sampler_slot: int  # the table's slot, or for a draft token a spare one
    copy: PageCopy | None = None  # to be made before these tokens run
    draft_mask: Any = None  # the grammar's mask after a draft token. Others take their sequence's

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def is_decode(self) -> bool:
        """Whether its token was sampled since the sequence's admission."""
        return self.start >= self.table.prefill_end

    @property
    def wants_logprobs(self) -> bool:
        request = self.sequence.request
        return request.logprobs is not None if self.params else request.scores_prompt


class Step(NamedTuple):
    """One forward pass."""

    # One for each sequence, shortest first. The last may have a second one, past a snapshot.
    scheduled: list[ScheduledTokens]
    drafts: list[ScheduledTokens]  # one for each draft token, in order within a sequence
    page_extent: int  # no page from this one on is in use

    @property
    def follows_grammar(self) -> bool:
        """Whether it samples a token under a grammar's mask."""
        return any(entry.params and entry.sequence.request.grammar for entry in self.scheduled)

    @property
    def entries(self) -> list[ScheduledTokens]:
        """In the order of the batch's rows."""
        return self.scheduled + self.drafts
