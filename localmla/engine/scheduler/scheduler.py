"""Continuous batching: which sequences run, and how many tokens each gets in the next step."""

from collections import deque
from typing import Any

from localmla.checkpoint.cache_specs import PAGE_TOKENS
from localmla.engine.cache.block_table import BlockTable
from localmla.engine.cache.manager import CacheManager
from localmla.engine.events import Load
from localmla.engine.planning.plan import MAX_VERIFIED_TOKENS, Plan
from localmla.engine.request import Request
from localmla.engine.scheduler.sequence import Sequence
from localmla.engine.scheduler.step import ScheduledTokens, Step
from localmla.sizes import ceil_div

_PREFILL_SHARE_BESIDE_DECODE = 4  # prefill gets 1/4 of a step while replies wait for that step
_OLDEST_PREFILL_SHARE = 4  # the oldest prompt gets at least 1/4 of a step's prefill


class Scheduler:
    """First come, first served. When pages run out, the newest sequence is preempted.

    A sequence that moves between `waiting` and `running` joins the one before it leaves the other,
    so that the engine finds it after Ctrl-C.
    """

    def __init__(self, plan: Plan, cache: CacheManager, preemptions: int = 0) -> None:
        self.cache, self._plan, self._preemptions = cache, plan, preemptions
        self.waiting: deque[Sequence] = deque()
        self.running: dict[Sequence, BlockTable] = {}  # oldest first
        self._may_admit = False  # whether anything has changed since admission was last tried

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)
        self._may_admit = True

    def remove(self, sequence: Sequence) -> None:
        self._may_admit = True
        if sequence in self.waiting:
            self.waiting.remove(sequence)
        if table := self.running.pop(sequence, None):
            self.cache.free(table)

    def load(self) -> Load:
        pages, idle = self.cache.pages, self.cache.tree.idle
        used = pages.size - pages.free - idle
        return Load(len(self.running), len(self.waiting), pages.free, idle, used, self._preemptions)

    def schedule(self) -> Step | None:
        """Decode comes first, and prefill shares what is left of the step."""
        self._admit_waiting()
        self.cache.advance_transfers(is_idle=not self.running)
        counts: dict[Sequence, int] = {}
        room = self._plan.chunk
        for sequence, table in list(self.running.items()):
            decodes = table.prefill_end - 1 <= table.scheduled < sequence.max_length
            if decodes and room and not table.is_restoring and self._make_room(sequence, table):
                counts[sequence], room = 1, room - 1
        if counts:
            room = min(room, ceil_div(self._plan.chunk, _PREFILL_SHARE_BESIDE_DECODE))
        prefills = self._share_prefill(room, [s for s in self.running if s not in counts])
        counts, room = counts | prefills, room - sum(prefills.values())
        if not counts:
            return None
        shortest_first = sorted(counts, key=counts.__getitem__)
        scheduled = [self._schedule(sequence, counts[sequence]) for sequence in shortest_first]
        if self._plan.caches_experts:
            scheduled += self._past_a_snapshot(scheduled[-1], room)
        return Step(scheduled, [], self.cache.pages.extent)

    def room_for_drafts(self, sequence: Sequence, wanted: int) -> int:
        """How many draft tokens fit after the sequence's scheduled token, with no preemption."""
        table = self.running[sequence]
        end = min(table.scheduled + wanted, sequence.max_length)
        self.cache.grow(table, end)
        return min(end, len(table.pages) * PAGE_TOKENS) - table.scheduled

    def schedule_draft(
        self, after: ScheduledTokens, token: int, number: int, grammar_mask: Any
    ) -> ScheduledTokens:
        """`number` counts the step's draft tokens from 0."""
        sequence, table, end = after.sequence, after.table, after.end + 1
        sequence.drafted_tokens += 1
        sequence.in_flight += 1
        states, params = self.cache.schedule_draft(table, end), sequence.params_at(end)
        slot = self._plan.padding_slot + 1 + number
        return ScheduledTokens(
            sequence, table, after.end, [token], states, params, slot, draft_mask=grammar_mask
        )

    def commit(self, entry: ScheduledTokens) -> None:
        """The entry's step has run, and the sequence has every token that the entry stood for."""
        entry.sequence.in_flight -= 1
        is_live = self._is_live(entry)
        if is_live:
            self.cache.commit(entry.table, entry.end, entry.states)
        # A page may have been published or taken, or a preempted sequence be free to return.
        if not (is_live and entry.is_decode) or entry.end % PAGE_TOKENS == 1:
            self._may_admit = True

    def discard(self, entry: ScheduledTokens) -> None:
        """For an entry whose result is not used."""
        entry.sequence.in_flight -= 1
        if self._is_live(entry):
            self.cache.discard(entry.table, entry.states)
        else:
            self._may_admit = True

    def reschedule(self, lost: Step) -> Step | None:
        """For a step that must run again: it loses its drafts, and sequences that have left."""
        kept = [  # with the token in place of `LAST_SAMPLED`, since the device's may be wrong
            entry._replace(tokens=entry.sequence.inputs(entry.start, len(entry.tokens)))
            for entry in filter(self._is_live, lost.scheduled)
        ]
        for entry in [entry for entry in lost.scheduled if not self._is_live(entry)] + lost.drafts:
            self.discard(entry)
        # The extent is taken anew, since pages may have come from the disk meanwhile.
        return Step(kept, [], self.cache.pages.extent) if kept else None

    def _is_live(self, entry: ScheduledTokens) -> bool:
        return self.running.get(entry.sequence) is entry.table

    def _schedule(self, sequence: Sequence, count: int) -> ScheduledTokens:
        table = self.running[sequence]
        start, copy = table.scheduled, table.pending_copy
        if sequence.cached_tokens is None:
            sequence.cached_tokens = start
        sequence.in_flight += 1
        states, tokens = self.cache.schedule(table, count), sequence.inputs(start, count)
        params = sequence.params_at(start + count) if start + count >= table.prefill_end else None
        return ScheduledTokens(sequence, table, start, tokens, states, params, table.slot, copy)

    def _past_a_snapshot(self, last: ScheduledTokens, room: int) -> list[ScheduledTokens]:
        """More of a prompt whose chunk ends early for a snapshot's sake, as a second entry.

        In a step of its own, even a page of tokens would read most of the experts from RAM again.
        """
        count = min(room, self.cache.chunk_end(last.table) - last.end) if not last.params else 0
        if min(count, len(last.tokens)) <= MAX_VERIFIED_TOKENS or last.wants_logprobs:
            return []  # kernels take a span that short before the long ones
        return [self._schedule(last.sequence, count)._replace(copy=None)]

    def _share_prefill(self, room: int, sequences: list[Sequence]) -> dict[Sequence, int]:
        """Shortest first, except that the oldest is never starved."""
        left = {}
        for sequence in sequences:
            table = self.running[sequence]
            end = table.prefill_end - self._runs_last_token_alone(sequence.request)
            if table.scheduled < end and not table.is_restoring:
                left[sequence] = min(end, self.cache.chunk_end(table)) - table.scheduled
        counts = dict.fromkeys(left, 0)
        for oldest in list(left)[:1]:
            counts[oldest] = min(left[oldest], ceil_div(room, _OLDEST_PREFILL_SHARE))
        for sequence in sorted(left, key=left.__getitem__):
            counts[sequence] = min(left[sequence], counts[sequence] + room - sum(counts.values()))
        return {sequence: count for sequence, count in counts.items() if count}

    def _runs_last_token_alone(self, request: Request) -> bool:
        """A prompt's last token runs alone when the rest is cached, and rounds differently then.

        So it always does, and a repeated request gives the same reply. With experts in RAM the
        extra step would cost much, and replies vary with the experts' places anyway.
        """
        return request.scores_prompt or (request.reuses_prefix and not self._plan.caches_experts)

    def _admit_waiting(self) -> None:
        """A wait for pages holds up the later sequences. A wait for a shared prefix does not."""
        candidates, self._may_admit = list(self.waiting) if self._may_admit else [], False
        for sequence in candidates:
            if not self.cache.has_free_slot or sequence.in_flight:
                return
            keys, request = sequence.cache_keys, sequence.request
            reusable = len(keys) - 1  # the last token must run, to give logits
            if not request.reuses_prefix:
                reusable = min(reusable, sequence.reported)
            match = self.cache.match(keys[:reusable])
            if self._is_being_prefilled(keys, min(match.tokens + PAGE_TOKENS, reusable + 1)):
                continue
            if not (table := self.cache.allocate(request, keys, match, self._growing_sequences())):
                return
            self.running[sequence] = table
            self.waiting.remove(sequence)
            if sequence.cached_tokens is None:
                self.cache.restore(table)

    def _growing_sequences(self) -> int:
        """How many may need another page. Admission spares one page for each."""
        return sum(len(t.pages) * PAGE_TOKENS < s.max_length for s, t in self.running.items())

    def _is_being_prefilled(self, keys: list[int], count: int) -> bool:
        """Whether a running sequence is about to put the first `count` keys into the cache."""
        count -= count % PAGE_TOKENS
        return any(
            table.computed < count < table.prefill_end and table.keys[:count] == keys[:count]
            for table in self.running.values()
        )

    def _make_room(self, sequence: Sequence, table: BlockTable) -> bool:
        """Finds a page for one more token. False if the sequence must wait, or was preempted."""
        while sequence in self.running and not self.cache.grow(table, table.scheduled + 1):
            if any(other.copy_source for other in self.running.values()):
                return False  # the page that another copies from will be idle after this step
            self.waiting.appendleft(newest := next(reversed(self.running)))
            self.cache.free(self.running.pop(newest))
            self._preemptions, self._may_admit = self._preemptions + 1, True
        return sequence in self.running
