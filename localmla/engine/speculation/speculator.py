"""Decides how many draft tokens a step verifies, and adds them to it."""

import copy
import itertools
import operator
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from localmla.engine.planning.plan import MAX_VERIFIED_TOKENS, Plan
from localmla.engine.sampling.grammar import grammar_mask, mask_allows
from localmla.engine.scheduler.scheduler import Scheduler
from localmla.engine.scheduler.sequence import Sequence
from localmla.engine.scheduler.step import ScheduledTokens, Step
from localmla.engine.speculation.costs import ASSUMED_COST, StepCosts, StepShape
from localmla.engine.speculation.drafters import Drafter, LookupDrafter, MtpDrafter, RunMtp
from localmla.errors import LocalmlaError

_WORTHWHILE = 1.05  # the least speed-up to draft for; a smaller one may be the noise of the clock


class _Choice(NamedTuple):
    gain: float  # expected tokens a second, over those of a plain step
    drafter: str
    counts: Mapping[Sequence, int]


class Speculator:
    def __init__(
        self,
        drafters: Mapping[str, Drafter],
        max_drafts: int,
        adapts: bool = False,
        keeps_repeatable: bool = False,
    ) -> None:
        """If it `adapts`, it times steps and drafts only while that pays; otherwise always.

        On a GPU, drafts change a token's rounding, so the clock could change a reply. If it
        `keeps_repeatable`, a lone greedy or seeded reply goes by an assumed cost instead.
        """
        self._drafters, self._adapts, self._keeps_repeatable = drafters, adapts, keeps_repeatable
        self._max_drafts = max_drafts
        self._costs, self._last_drafter = StepCosts(), ""
        self._last_step_s = 0.0

    @classmethod
    def for_plan(cls, plan: Plan, run_mtp: RunMtp, is_draft_invariant: bool) -> "Speculator | None":
        drafters: dict[str, Drafter] = {}
        if plan.speculate in ("auto", "lookup"):
            drafters["lookup"] = LookupDrafter()
        if plan.uses_mtp:
            drafters["mtp"] = MtpDrafter(run_mtp)
        # With experts in RAM, a reply varies with their places anyway.
        keeps_repeatable = not is_draft_invariant and not plan.caches_experts
        adapts = plan.speculate == "auto"
        return cls(drafters, plan.used_drafts, adapts, keeps_repeatable) if drafters else None

    def needs_tokens_of(self, step: Step) -> bool:
        """Whether the next step should wait for this one, to verify its drafts or to make some."""
        return bool(step.drafts) or self._choose(step.scheduled) is not None

    def with_drafts(self, step: Step, scheduler: Scheduler) -> Step:
        runs_ahead = any(entry.sequence.in_flight > 1 for entry in step.scheduled)
        if runs_ahead or not (choice := self._choose(step.scheduled)):
            return step
        counts = {s: scheduler.room_for_drafts(s, count) for s, count in choice.counts.items()}
        counts = {sequence: count for sequence, count in counts.items() if count}
        step = step._replace(page_extent=scheduler.cache.pages.extent)
        self._last_drafter = choice.drafter
        drafted = self._drafters[choice.drafter].draft(counts, step)
        drafts: list[ScheduledTokens] = []
        for entry in step.scheduled:
            for token, mask in _usable(entry.sequence, drafted.get(entry.sequence, [])):
                drafts.append(entry := scheduler.schedule_draft(entry, token, len(drafts), mask))
        return step._replace(drafts=drafts)

    def note_token(self, sequence: Sequence) -> None:
        for drafter in self._drafters.values():
            drafter.note_token(sequence, sequence.tokens[-1])

    def note_step(self, step: Step) -> None:
        """A step is timed from the end of the one before, so that drafting and waiting count."""
        before_s, self._last_step_s = self._last_step_s, time.perf_counter()
        if not all(entry.is_decode for entry in step.scheduled):
            self._costs = StepCosts()  # a new prompt brings another depth, and other experts
        else:
            drafter = self._last_drafter if step.drafts else ""
            shape = StepShape(len(step.scheduled), drafter, len(step.drafts))
            self._costs.note(shape, self._last_step_s - before_s)

    def _choose(self, entries: list[ScheduledTokens]) -> _Choice | None:
        if len(entries) > MAX_VERIFIED_TOKENS // 2 or not all(e.is_decode for e in entries):
            return None
        sequences = [entry.sequence for entry in entries]
        choices = [choice for name in self._drafters for choice in self._choices(name, sequences)]
        best = max(choices, key=lambda choice: choice.gain, default=None)
        return best if best and (best.gain >= _WORTHWHILE or not self._adapts) else None

    def _choices(self, name: str, sequences: list[Sequence]) -> Iterator[_Choice]:
        """The likeliest draft token of all, then the two likeliest, and so on."""
        drafter = self._drafters[name]
        most = min(MAX_VERIFIED_TOKENS - len(sequences), self._max_drafts)
        offers = [
            (chance, sequence)
            for sequence in sequences
            if not (sequence.ended or sequence.request.keep_logits)
            for chance in itertools.accumulate(drafter.chances(sequence, most), operator.mul)
        ]
        if not offers or not (costs := self._relative_costs(name, sequences, most)):
            return
        offers.sort(key=lambda offer: -offer[0])
        tokens, counts = float(len(sequences)), Counter[Sequence]()
        for (chance, sequence), cost in zip(offers, costs[1:], strict=False):
            tokens, counts[sequence] = tokens + chance, counts[sequence] + 1
            yield _Choice(tokens / len(sequences) / cost, name, dict(counts))

    def _relative_costs(
        self, name: str, sequences: list[Sequence], most: int
    ) -> list[float] | None:
        sampling = sequences[0].sampling
        repeatable = len(sequences) == 1 and (sampling.seed is not None or not sampling.temperature)
        if self._adapts and not (repeatable and self._keeps_repeatable):
            return self._costs.relative(len(sequences), name, most)
        return [1 + ASSUMED_COST * drafts / len(sequences) for drafts in range(most + 1)]


def _usable(sequence: Sequence, drafted: list[int]) -> Iterator[tuple[int, Any]]:
    """Each draft token and the grammar's mask after it, up to one that ends or breaks the reply."""
    mask = sequence.grammar_mask
    matcher = copy.copy(sequence.request.grammar) if drafted else None
    for token in drafted:
        if token < 0 or token in sequence.request.stop_tokens:
            return
        if matcher:
            if not mask_allows(mask, token):
                return
            try:
                matcher.accept(token)
                mask = grammar_mask(matcher, len(mask))
            except LocalmlaError:  # the sequence's own matcher reports it, if the token is sampled
                return
        yield token, mask
