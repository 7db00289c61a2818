"""A request on its way through the engine."""

import random
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from localmla.engine.cache.radix import Node
from localmla.engine.events import Event
from localmla.engine.request import Request, Sampling
from localmla.errors import LocalmlaError

LAST_SAMPLED = -1  # stands for a token that the device has and the host has not seen yet


@dataclass(eq=False)
class Seat:
    """A job's place in the cache, from its admission until it ends or is preempted."""

    slot: int  # its row in the page table and in the sampler's state
    known: int  # tokens at its admission, of which only the last is sampled after
    fed: int
    computed: int  # of those fed, by steps that have ended
    pages: list[int]
    nodes: list[Node]  # of its first pages, which others may share
    template: Node | None  # held until its start has been copied to the first page after those


@dataclass(eq=False)
class Job:
    request: Request
    max_tokens: int
    steps_under_way: int = 0
    cached_tokens: int | None = None  # at its first admission
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    reported: int = 0  # tokens whose events it has; a preempted job feeds some again
    output: list[int] = field(default_factory=list)
    logits: list[Any] = field(default_factory=list)
    events: deque[Event | LocalmlaError] = field(default_factory=deque)
    allowed: Any = None  # its guide's bits for the next token
    ended: bool = False
    submitted_s: float = field(default_factory=time.perf_counter)
    token_times_s: list[float] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.sampling = self.request.sampling
        self._random = random.Random(self.request.sampling.seed)
        self._draws: list[float] = []
        self.tokens = list(self.request.prompt)  # then what is fed after it

    @property
    def length(self) -> int:
        """How many tokens it may feed; the last one sampled is never fed."""
        return len(self.request.prompt) + self.max_tokens - 1

    def set_sampling(self, sampling: Sampling) -> None:
        """From the next step that is launched on."""
        if sampling.seed != self.sampling.seed:
            self._random.seed(sampling.seed)
            del self._draws[len(self.output) + self.steps_under_way :]  # drawn for guesses
        self.sampling = sampling

    def knobs_after(self, fed: int) -> tuple[float, ...]:
        """A token that is sampled again, after a wrong guess or a lost step, gets the same draw."""
        number = fed - len(self.request.prompt)
        while number >= len(self._draws):
            self._draws.append(self._random.random())
        return self.sampling.params(self._draws[number])

    def add_sampled(self, token: int) -> None:
        self.tokens.append(self._scripted(len(self.output), token))
        self.output.append(token)

    def tokens_from(self, start: int, count: int) -> Sequence[int]:
        ahead = self._scripted(len(self.output), LAST_SAMPLED)
        return self.tokens[start : start + count] or [ahead]

    def _scripted(self, number: int, otherwise: int) -> int:
        script = self.request.script
        return script[number] if number < len(script) else otherwise


class Work(NamedTuple):
    """A job's share of a step. Its guesses, a work for each, come after all the others."""

    job: Job
    seat: Seat
    start: int
    tokens: Sequence[int]
    params: tuple[float, ...] | None  # None in mid-prompt, where nothing is sampled
    copy: tuple[int, int] | None = None  # a page, and the one that it is copied to first
    extent: int = 0  # of the pages in use
    guess: int = 0  # if its one token is only guessed: its number among the step's guesses, from 1
    allowed: Any = None  # its guide's bits for the token after a guess

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def is_scored(self) -> bool:
        request = self.job.request
        return request.logprobs is not None if self.params else request.scores_prompt
