"""Decides how many guesses a step checks, and adds them to it."""

import copy
import itertools
import operator
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from localmla.engine.planning.plan import CHECKED_ROWS
from localmla.engine.runner.runner import Runner
from localmla.engine.sampling.state import allowed_by
from localmla.engine.scheduler.scheduler import Scheduler
from localmla.engine.scheduler.sequence import Job, Work
from localmla.engine.speculation.costs import ASSUMED_COST, Costs, Shape
from localmla.engine.speculation.drafters import Drafter, LookupDrafter, MtpDrafter
from localmla.errors import LocalmlaError

_WORTHWHILE = 1.05  # a smaller gain may be the noise of the clock


class Choice(NamedTuple):
    gain: float  # tokens a second, over those of a plain step
    drafter: str
    counts: Mapping[Job, int]


class Speculator:
    """Unless it `adapts`, it guesses whenever it can, and takes their cost as given.

    Where guesses change the rounding, the clock would change a reply. If that reply would otherwise
    repeat, it `spares_repeats` by taking the cost as given too.
    """

    def __init__(
        self, drafters: Mapping[str, Drafter], adapts: bool = False, spares_repeats: bool = False
    ) -> None:
        self.drafters, self._adapts, self._spares_repeats = drafters, adapts, spares_repeats
        self._costs, self._last_drafter = Costs(), ""
        self._last_step_s = 0.0

    @classmethod
    def for_runner(cls, runner: Runner) -> "Speculator | None":
        plan, drafters = runner.plan, dict[str, Drafter]()
        if plan.speculate in ("auto", "lookup"):
            drafters["lookup"] = LookupDrafter()
        if plan.predicts:
            drafters["mtp"] = MtpDrafter(runner.predict)
        spares_repeats = not runner.keeps_rounding and not plan.ring_slots
        return cls(drafters, plan.speculate == "auto", spares_repeats) if drafters else None

    def awaits(self, step: Sequence[Work]) -> bool:
        """Whether the next step is better off knowing this one's tokens."""
        return step[-1].guess > 0 or self._choose(step) is not None

    def with_guesses(self, step: list[Work], scheduler: Scheduler) -> list[Work]:
        if any(work.job.steps_under_way > 1 for work in step) or not (choice := self._choose(step)):
            return step
        counts = {job: scheduler.room_ahead(job, count) for job, count in choice.counts.items()}
        counts = {job: count for job, count in counts.items() if count}
        step = [work._replace(extent=scheduler.pages.extent) for work in step]
        self._last_drafter = choice.drafter
        drafts = self.drafters[choice.drafter].guess(counts, step)
        guesses = [own for work in step for own in _guesses(work, drafts.get(work.job, ()))]
        for work in guesses:
            work.job.drafted_tokens += 1
        return step + [work._replace(guess=number) for number, work in enumerate(guesses, 1)]

    def saw_token(self, job: Job) -> None:
        for drafter in self.drafters.values():
            drafter.saw(job, job.tokens[-1])

    def saw_step(self, step: Sequence[Work]) -> None:
        """Its time runs from the end of the step before, so that drafting and waiting count."""
        before_s, self._last_step_s = self._last_step_s, time.perf_counter()
        if not all(map(_is_reply, step)):
            self._costs = Costs()  # a new prompt brings another depth, and other experts
        else:
            guesses = step[-1].guess
            shape = Shape(len(step) - guesses, self._last_drafter if guesses else "", guesses)
            self._costs.saw(shape, self._last_step_s - before_s)

    def _choose(self, step: Sequence[Work]) -> Choice | None:
        if not 0 < len(step) <= CHECKED_ROWS // 2 or not all(map(_is_reply, step)):
            return None
        choices = [own for name in self.drafters for own in self._choices(name, step)]
        best = max(choices, key=lambda choice: choice.gain, default=None)
        return best if best and (best.gain >= _WORTHWHILE or not self._adapts) else None

    def _choices(self, name: str, step: Sequence[Work]) -> Iterator[Choice]:
        """The likeliest guess of all, then the two likeliest, and so on."""
        replies, most = len(step), CHECKED_ROWS - len(step)
        jobs = [work.job for work in step if not (work.job.ended or work.job.request.keep_logits)]
        offers = [
            (chance, job)
            for job in jobs
            for chance in itertools.accumulate(self.drafters[name].chances(job, most), operator.mul)
        ]
        if not offers or not (costs := self._relative_costs(name, step, most)):
            return
        offers.sort(key=lambda offer: -offer[0])
        tokens, counts = float(replies), Counter[Job]()
        for (chance, job), cost in zip(offers, costs[1:], strict=False):
            tokens, counts[job] = tokens + chance, counts[job] + 1
            yield Choice(tokens / replies / cost, name, dict(counts))

    def _relative_costs(self, name: str, step: Sequence[Work], most: int) -> list[float] | None:
        sampling = step[0].job.sampling
        repeats = len(step) == 1 and (sampling.seed is not None or not sampling.temperature)
        if self._adapts and not (repeats and self._spares_repeats):
            return self._costs.relative(len(step), name, most)
        return [1 + ASSUMED_COST * guesses / len(step) for guesses in range(most + 1)]


def _is_reply(work: Work) -> bool:
    """Whether it feeds a token that was sampled in this seat."""
    return work.start >= work.seat.known


def _guesses(work: Work, draft: Sequence[int]) -> Iterator[Work]:
    """Up to the first that would end the reply, or that its guide forbids."""
    job, allowed = work.job, work.job.allowed
    guide = copy.copy(job.request.guide) if draft else None
    for start, token in enumerate(draft, work.end):
        if token < 0 or token in job.request.stop_tokens:
            return
        if guide:
            if not int(allowed[token // 32]) >> token % 32 & 1:
                return
            try:
                guide.accept(token)
                allowed = allowed_by(guide, len(allowed))
            except LocalmlaError:  # the job's own guide will say so, if the guess is right
                return
        params = job.knobs_after(start + 1)
        yield Work(job, work.seat, start, [token], params, allowed=allowed)
