"""The two sources of draft tokens."""

from collections.abc import Callable, Mapping
from typing import Protocol
from weakref import WeakKeyDictionary

from localmla.engine.scheduler.sequence import Sequence
from localmla.engine.scheduler.step import ScheduledTokens, Step
from localmla.engine.speculation.acceptance import AcceptanceRates
from localmla.engine.speculation.lookup import PromptLookup

# By a draft token's place. The layer is trained for one token ahead, and gets worse on its own.
_MTP_PRIORS = (0.8, 0.6, 0.45)

RunMtp = Callable[[list[ScheduledTokens], int], list[int]]  # as `Runner.draft`


class Drafter(Protocol):
    def chances(self, sequence: Sequence, most: int) -> list[float]:
        """The chance that each draft token is accepted, given that those before it are."""

    def draft(self, counts: Mapping[Sequence, int], step: Step) -> dict[Sequence, list[int]]:
        """For each sequence, so many draft tokens to follow its token in this step."""

    def note_token(self, sequence: Sequence, token: int) -> None:
        """Called for each token of a reply, in turn."""


class LookupDrafter:
    def __init__(self) -> None:
        self._lookups: WeakKeyDictionary[Sequence, PromptLookup] = WeakKeyDictionary()

    def chances(self, sequence: Sequence, most: int) -> list[float]:
        return self._lookups[sequence].chances(most)

    def draft(self, counts: Mapping[Sequence, int], step: Step) -> dict[Sequence, list[int]]:
        return {sequence: self._lookups[sequence].draft(n) for sequence, n in counts.items()}

    def note_token(self, sequence: Sequence, token: int) -> None:
        if sequence not in self._lookups:
            self._lookups[sequence] = PromptLookup(sequence.request.prompt)
        self._lookups[sequence].add(token)


class _MtpRecord:
    def __init__(self) -> None:
        self.rates = AcceptanceRates(_MTP_PRIORS)
        self.unverified: list[tuple[int, int]] = []  # each draft token's place, and the token


class MtpDrafter:
    def __init__(self, run_mtp: RunMtp) -> None:
        self._run_mtp = run_mtp
        self._records: WeakKeyDictionary[Sequence, _MtpRecord] = WeakKeyDictionary()

    def chances(self, sequence: Sequence, most: int) -> list[float]:
        rates = self._records[sequence].rates
        return [rates.of(place) for place in range(min(most, len(_MTP_PRIORS)))]

    def draft(self, counts: Mapping[Sequence, int], step: Step) -> dict[Sequence, list[int]]:
        drafts: dict[Sequence, list[int]] = {sequence: [] for sequence in counts}
        # The layer takes each token at the position before the token's own.
        entries = [e._replace(start=e.start - 1) for e in step.scheduled if e.sequence in counts]
        while entries := [e for e in entries if len(drafts[e.sequence]) < counts[e.sequence]]:
            for number, token in enumerate(self._run_mtp(entries, step.page_extent)):
                entry = entries[number]
                drafts[entry.sequence].append(token)
                entries[number] = entry._replace(start=entry.end, tokens=[token])
        for sequence, tokens in drafts.items():
            self._records[sequence].unverified = list(enumerate(tokens))
        return drafts

    def note_token(self, sequence: Sequence, token: int) -> None:
        if sequence not in self._records:
            self._records[sequence] = _MtpRecord()
        record = self._records[sequence]
        record.rates.decay()
        if record.unverified:
            place, drafted = record.unverified.pop(0)
            record.rates.note(place, drafted == token)
            if drafted != token:
                record.unverified = []
