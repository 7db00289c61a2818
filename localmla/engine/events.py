"""The one stream that every front end reads."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

FinishReason = Literal["stop", "length"]


class Logprobs(NamedTuple):
    """Of the model's own distribution, before any penalty, bias, grammar or temperature."""

    token_id: int
    logprob: float
    top: list[tuple[int, float]]  # the likeliest tokens, best first


class Load(NamedTuple):
    """Requests, then pages of the KV cache."""

    running: int
    waiting: int
    free_pages: int
    cached_pages: int  # idle, in the prefix cache
    used_pages: int
    preemptions: int  # so far


@dataclass(frozen=True, kw_only=True)
class Event:
    """Joining the `text` of all events gives the answer."""

    text: str = ""
    # On request: for each token fed since the last event, each MoE layer's experts.
    routed_experts: list[list[list[int]]] | None = None


@dataclass(frozen=True, kw_only=True)
class PromptProgress(Event):
    done: int
    total: int
    logprobs: list[Logprobs] | None = None  # on request; the prompt's first token has none


@dataclass(frozen=True, kw_only=True)
class Token(Event):
    """A sampled token. Its text may come with a later event, once it is known to be whole."""

    token_id: int
    reasoning: str = ""
    logprobs: Logprobs | None = None  # on request


@dataclass(frozen=True, kw_only=True)
class Finished(Event):
    finish_reason: FinishReason | Literal["tool_calls"]  # the engine itself knows no calls
    prompt_tokens: int
    completion_tokens: int
    prefill_tps: float
    decode_tps: float  # 0 for a reply of one token
    reasoning: str = ""
    cached_tokens: int = 0  # of the prompt, which were not computed again
    drafted_tokens: int = 0  # draft tokens that were verified
    accepted_tokens: int = 0  # of those
    looped: bool = False  # whether it was cut for repeating itself; the reason is then "length"
