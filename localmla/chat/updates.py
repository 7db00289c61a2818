"""The stream that answers a request, from `Accepted` to `Done`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple


@dataclass(frozen=True, slots=True)
class Accepted:
    """The first update. A request that is refused raises an error in its place."""

    prompt_tokens: int
    echo: str = ""


@dataclass(frozen=True, slots=True)
class Progress:
    done: int
    total: int
    cached: int = 0  # of those done, which were not computed again


@dataclass(frozen=True, slots=True)
class Text:
    text: str


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str


@dataclass(frozen=True, slots=True)
class CallStart:
    index: int
    name: str


@dataclass(frozen=True, slots=True)
class Arguments:
    """More of the JSON of the call that started last. No other piece comes in between."""

    index: int
    text: str


class Score(NamedTuple):
    token_id: int
    text: str  # with U+FFFD for a part of a character
    data: bytes
    logprob: float | None  # None for a prompt's first token
    top: Sequence["Score"] = ()  # best first


@dataclass(frozen=True, slots=True)
class Scores:
    """Of every token, reasoning and markup included. They come before the tokens' text."""

    tokens: Sequence[Score]
    of_prompt: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class Done:
    """The last update."""

    reason: Literal["stop", "length", "tool_calls"]
    stop: str | None  # the stop string that ended the reply
    prompt_tokens: int
    cached_tokens: int  # of the prompt's
    completion_tokens: int
    reasoning_tokens: int  # of the completion's
    prefill_tps: float
    decode_tps: float
    drafted_tokens: int = 0  # by speculative decoding
    accepted_tokens: int = 0  # of those
    looped: bool = False  # whether it was cut for repeating itself; `reason` is then "length"
    schema_violations: Sequence[str] = ()  # of calls that are passed on all the same

    @property
    def prefill_s(self) -> float:
        computed = self.prompt_tokens - self.cached_tokens
        return computed / self.prefill_tps if self.prefill_tps else 0.0

    @property
    def decode_s(self) -> float:
        """With a step's time for the first token too, so that it agrees with `decode_tps`."""
        return self.completion_tokens / self.decode_tps if self.decode_tps else 0.0


Piece = Text | Reasoning | CallStart | Arguments
Update = Accepted | Progress | Scores | Piece | Done
