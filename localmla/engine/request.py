"""What the engine is asked to do."""

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from localmla.errors import InputError

MAX_LOGPROBS, MAX_BIAS = 20, 100
_RANGES = {
    "temperature": (0, 100),
    "top_k": (0, 2**24),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "presence_penalty": (-100, 100),
    "frequency_penalty": (-100, 100),
}
_params_of = operator.attrgetter(*_RANGES)


@dataclass(frozen=True)
class Sampling:
    """Applied in this order: penalties, temperature, top-k, top-p, min-p."""

    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # for tokens of the prompt or the reply
    presence_penalty: float = 0.0  # for tokens of the reply
    frequency_penalty: float = 0.0  # for each time that a token is in the reply
    seed: int | None = None

    def __post_init__(self) -> None:
        check_whole("top_k", self.top_k, 0)
        if self.seed is not None:
            check_whole("seed", self.seed, -math.inf)
        for name, (low, high) in _RANGES.items():
            value = getattr(self, name)
            if not isinstance(value, int | float) or not low <= value <= high:
                raise InputError(f"{name} is {value!r}. Choose a number from {low} to {high}.")

    def params(self, draw: float) -> tuple[float, ...]:
        """A row of the sampling kernel's input. `draw` is uniform in [0, 1)."""
        return (*_params_of(self), draw)


SAMPLING_PARAMS = len(_RANGES) + 1


class GrammarMatcher(Protocol):
    """Follows one reply, and says what may come next. `copy.copy` gives an independent one."""

    def allowed(self) -> Any:
        """An int32 array with a bit for each token, low bits first, or None for any token."""

    def accept(self, token: int) -> None: ...


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    max_tokens: int | None = None  # None: until the context is full
    sampling: Sampling = field(default_factory=Sampling)
    stop_tokens: frozenset[int] = frozenset()
    forced_tokens: Sequence[int] = ()  # run in place of the first ones sampled, to score or time
    keep_logits: bool = False
    keep_routing: bool = False
    logprobs: int | None = None  # how many alternatives come with each token's own
    scores_prompt: bool = False  # whether the prompt's tokens get them too
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    grammar: GrammarMatcher | None = None  # a LocalmlaError from it ends only this request
    chat_id: str = ""  # of the chat whose deletion takes this request's pages off the disk
    # Lengths of the prompt at which a later request is likely to go another way, such as the end of
    # the system prompt. Models with recurrent state or windows can resume only at such points.
    branch_points: Sequence[int] = ()
    branch_token: int | None = None  # where the reply first has it is such a point too
    # By position, a 32-bit key above any token id, for a token whose id does not say what it holds,
    # such as an image's. The prefix cache shares a row only between equal keys.
    cache_keys: Mapping[int, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.max_tokens is not None:
            check_whole("max_tokens", self.max_tokens, 1)
        if self.logprobs is not None and self.logprobs not in range(MAX_LOGPROBS + 1):
            raise InputError(f"logprobs is {self.logprobs!r}. Choose from 0 to {MAX_LOGPROBS}.")
        if not all(abs(bias) <= MAX_BIAS for bias in self.logit_bias.values()):
            raise InputError(f"A logit_bias must lie between -{MAX_BIAS} and {MAX_BIAS}.")

    @property
    def reuses_prefix(self) -> bool:
        """False if it wants results for each token of the prompt."""
        return not (self.keep_logits or self.keep_routing or self.scores_prompt)


def check_whole(name: str, value: object, least: float) -> None:
    if type(value) is not int or value < least:
        bound = f" of {least} or more" if math.isfinite(least) else ""
        raise InputError(f"{name} is {value!r}. Choose a whole number{bound}.")


def check_length(count: int, context: int, longest_context: int) -> None:
    if count == 0:
        raise InputError("The prompt has no tokens. Give it some text.")
    if count > context:
        raise InputError(
            f"The prompt has {count} tokens, and the context holds {context}. Shorten the "
            f"prompt, or raise --context (this model allows {longest_context})."
        )
