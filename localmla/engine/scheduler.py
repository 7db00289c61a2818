"""Decides what each step computes. It touches no tensor."""

import random
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from localmla.engine.events import Event
from localmla.engine.plan import PAGE_TOKENS, Plan
from localmla.engine.request import Request
from localmla.errors import LocalmlaError
from localmla.sizes import ceil_div

LAST_SAMPLED = -1  # stands for a token that the device has and the host has not seen yet


@dataclass(eq=False)
class Job:
    """A request on its way through the engine."""

    request: Request
    max_tokens: int
    lane: int = -1  # its row in the page table and in the sampler's state
    pages: list[int] = field(default_factory=list)
    fed: int = 0
    output: list[int] = field(default_factory=list)
    logits: list[Any] = field(default_factory=list)
    events: deque[Event | LocalmlaError] = field(default_factory=deque)
    ended: bool = False
    submitted_s: float = field(default_factory=time.perf_counter)
    token_times_s: list[float] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.random = random.Random(self.request.sampling.seed)

    @property
    def length(self) -> int:
        """How many tokens it may feed; the last one sampled is never fed."""
        return len(self.request.prompt) + self.max_tokens - 1

    def next_tokens(self, most: int) -> Sequence[int]:
        prompt, script = self.request.prompt, self.request.script
        if self.fed < len(prompt):
            return prompt[self.fed : self.fed + most]
        index = self.fed - len(prompt)
        known = script if index < len(script) else self.output
        return [known[index] if index < len(known) else LAST_SAMPLED]


class Work(NamedTuple):
    """One job's share of a step."""

    job: Job
    start: int
    tokens: Sequence[int]
    knobs: tuple[float, ...] | None  # None in mid-prompt, where nothing is sampled


class Scheduler:
    """First come, first served. A job reserves all its pages at the start, so none ever stalls."""

    def __init__(self, plan: Plan) -> None:
        self.chunk = plan.chunk
        self.free_lanes = list(reversed(range(plan.lanes)))
        self.free_pages = list(reversed(range(plan.pages)))
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []

    def add(self, job: Job) -> None:
        self.waiting.append(job)

    def remove(self, job: Job) -> None:
        if job in self.running:
            self.running.remove(job)
            self.free_lanes.append(job.lane)
            self.free_pages.extend(reversed(job.pages))
        elif job in self.waiting:
            self.waiting.remove(job)

    def next_step(self) -> list[Work]:
        """Shortest work first. Replies are served before prompts, which share what is left."""
        self._admit()
        step, room = [], self.chunk
        for job in sorted(self.running, key=lambda job: job.fed < len(job.request.prompt)):
            if room == 0 or job.fed == job.length:
                continue
            start, tokens = job.fed, job.next_tokens(room)
            job.fed += len(tokens)
            room -= len(tokens)
            samples = job.fed >= len(job.request.prompt)
            knobs = job.request.sampling.knobs(job.random.random()) if samples else None
            step.append(Work(job, start, tokens, knobs))
        return sorted(step, key=lambda work: len(work.tokens))

    def _admit(self) -> None:
        while self.waiting and self.free_lanes:
            pages = ceil_div(self.waiting[0].length, PAGE_TOKENS)
            if pages > len(self.free_pages):
                return
            job = self.waiting.popleft()
            job.lane = self.free_lanes.pop()
            job.pages = [self.free_pages.pop() for _ in range(pages)]
            self.running.append(job)
