"""The two sources of guesses."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol
from weakref import WeakKeyDictionary

from localmla.engine.scheduler.sequence import Job, Work
from localmla.engine.speculation.lookup import Lookup
from localmla.engine.speculation.odds import Odds

# The layer is trained for one token ahead, and gets worse on its own guesses.
_MTP_PRIORS = (0.8, 0.6, 0.45)


class Drafter(Protocol):
    def chances(self, job: Job, most: int) -> Sequence[float]:
        """Of each guess that it could make, if those before it are right."""

    def guess(self, counts: Mapping[Job, int], step: Sequence[Work]) -> dict[Job, list[int]]:
        """So many tokens, to follow the one that each job feeds in this step."""

    def saw(self, job: Job, token: int) -> None:
        """Each token of a reply, in turn."""


class LookupDrafter:
    def __init__(self) -> None:
        self._lookups: WeakKeyDictionary[Job, Lookup] = WeakKeyDictionary()

    def chances(self, job: Job, most: int) -> Sequence[float]:
        return self._lookups[job].chances(most)

    def guess(self, counts: Mapping[Job, int], step: Sequence[Work]) -> dict[Job, list[int]]:
        return {job: self._lookups[job].guesses(count) for job, count in counts.items()}

    def saw(self, job: Job, token: int) -> None:
        if job not in self._lookups:
            self._lookups[job] = Lookup(job.request.prompt)
        self._lookups[job].add(token)


class _Record:
    def __init__(self) -> None:
        self.odds = Odds(_MTP_PRIORS)
        self.unchecked: list[tuple[int, int]] = []  # each guess, with its place in the draft


class MtpDrafter:
    def __init__(self, predict: Callable[[list[Work]], list[int]]) -> None:
        self._predict = predict
        self._records: WeakKeyDictionary[Job, _Record] = WeakKeyDictionary()

    def chances(self, job: Job, most: int) -> Sequence[float]:
        return [self._records[job].odds.of(place) for place in range(len(_MTP_PRIORS))[:most]]

    def guess(self, counts: Mapping[Job, int], step: Sequence[Work]) -> dict[Job, list[int]]:
        drafts: dict[Job, list[int]] = {job: [] for job in counts}
        # The layer takes each token at the position before the token's own.
        rows = [work._replace(start=work.start - 1) for work in step if work.job in counts]
        while rows := [row for row in rows if len(drafts[row.job]) < counts[row.job]]:
            for number, token in enumerate(self._predict(rows)):
                drafts[rows[number].job].append(token)
                rows[number] = rows[number]._replace(start=rows[number].end, tokens=[token])
        for job, draft in drafts.items():
            self._records[job].unchecked = list(enumerate(draft))
        return drafts

    def saw(self, job: Job, token: int) -> None:
        if job not in self._records:
            self._records[job] = _Record()
        record = self._records[job]
        record.odds.fade()
        if record.unchecked:
            place, guess = record.unchecked.pop(0)
            record.odds.saw(place, guess == token)
            if guess != token:
                record.unchecked = []
