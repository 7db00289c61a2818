"""The fields that the routes which write share: sampling and length, by every server's names."""

import dataclasses
from abc import abstractmethod
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from localmla.chat.request import GenerationRequest
from localmla.engine.request import MAX_BIAS, MAX_LOGPROBS, Sampling
from localmla.server.apis.fields import Body, Fields, Many
from localmla.server.apis.grammars import Grammars
from localmla.server.apis.unsupported import PROMPT_RULES, REPLY_RULES

MAX_N = 16
_RANDOM_SEED = -1
_NO_PENALTIES = {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}


def _not_zero(limit: int) -> int:
    if limit == 0:
        raise ValueError("Give 1 or more, or -1 for no limit.")
    return limit


Alternatives = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
Limit = Annotated[int, Field(ge=-1)]  # -1 is none, and 0 only reads the prompt
_NonzeroLimit = Annotated[Limit, AfterValidator(_not_zero)]
_Seed = Annotated[int, Field(ge=-(2**63), lt=2**64)]


class Generation(Body, Grammars):
    rules = PROMPT_RULES | REPLY_RULES

    stream: bool = False
    temperature: float | None = None
    do_sample: bool = True  # transformers and GLM; false is greedy
    top_p: float | None = None
    top_k: int | None = Field(None, ge=-1)  # vLLM's clients write -1 for off
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[int, float] = {}
    skip_special_tokens: bool = False  # vLLM and SGLang

    repetition_penalty: float | None = None
    repeat_penalty: float | None = None  # llama.cpp and Ollama
    rep_pen: float | None = None  # KoboldCpp
    repeat_last_n: int = Field(-1, ge=-1)  # the penalties' window: -1 is all, and 0 none

    seed: _Seed | None = None
    random_seed: _Seed | None = None  # Mistral

    max_tokens: _NonzeroLimit | None = None
    max_completion_tokens: _NonzeroLimit | None = None
    max_output_tokens: _NonzeroLimit | None = None
    max_new_tokens: Limit | None = None  # SGLang
    n_predict: Limit | None = None  # llama.cpp
    num_predict: int | None = Field(None, ge=-2)  # Ollama, where -2 fills the context

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _from_pairs(cls, given: Any) -> Any:
        """llama.cpp's clients send [token, bias] pairs, and ban a token with false."""
        if isinstance(given, list):
            if not all(isinstance(pair, list) and len(pair) == 2 for pair in given):
                raise ValueError("Give an object of token ids and biases, or a list of such pairs.")
            given = {str(token): bias for token, bias in given}
        if not isinstance(given, dict):
            return given
        return {token: -MAX_BIAS if bias is False else bias for token, bias in given.items()}

    @model_validator(mode="after")
    def _unite_synonyms(self) -> Self:
        self.repetition_penalty = self._agreed(1, "repetition_penalty", "repeat_penalty", "rep_pen")
        self.seed = self._agreed(_RANDOM_SEED, "seed", "random_seed")
        penalizes = any(getattr(self, name) not in (None, n) for name, n in _NO_PENALTIES.items())
        if penalizes and self.repeat_last_n > 0:
            raise ValueError("repeat_last_n: Penalties here have no window. Set it to -1.")
        return self

    @abstractmethod
    def to_requests(self) -> list[GenerationRequest]:
        """One for each sequence to write."""

    def token_limit(self, unless_given: int | None = None) -> int | None:
        """The lowest that is given. `max_completion_tokens` replaces `max_tokens`, as at OpenAI."""
        limits = [self.max_completion_tokens or self.max_tokens, self.max_output_tokens]
        limits += [self.max_new_tokens, self.n_predict, self.num_predict]
        if not (given := [limit for limit in limits if limit is not None]):
            return unless_given
        return min((limit for limit in given if limit >= 0), default=None)

    def sampled(
        self, request: GenerationRequest, choice: int = 0, **changes: Any
    ) -> GenerationRequest:
        sampling = {field.name: getattr(self, field.name) for field in dataclasses.fields(Sampling)}
        if not self.do_sample:
            sampling["temperature"] = 0.0
        if self.top_k == -1:
            sampling["top_k"] = 0
        if self.repeat_last_n == 0:
            sampling |= _NO_PENALTIES
        if self.seed is not None and self.seed != _RANDOM_SEED:
            seed = self.seed + choice
            sampling["seed"] = 2**64 - 1 if seed == _RANDOM_SEED else seed
        changes |= {"logit_bias": self.logit_bias, "hides_controls": self.skip_special_tokens}
        return dataclasses.replace(request, sampling=sampling, **self.grammar_fields, **changes)

    def _agreed(self, neutral: int, *names: str) -> Any:
        """The value of a setting that has several names. One that is neutral gives way."""
        given = {name: value for name in names if (value := getattr(self, name)) is not None}
        chosen = {name: value for name, value in given.items() if value != neutral}
        if len(set(chosen.values())) > 1:
            raise ValueError(f"{' and '.join(chosen)} are one setting, and differ. Send one.")
        return next(iter((chosen or given).values()), None)


class StreamOptions(Fields):
    include_usage: bool = False


class Stoppable(Generation):
    stop: str | Many[str] = []

    @property
    def stops(self) -> list[str]:
        return [text for text in ([self.stop] if isinstance(self.stop, str) else self.stop) if text]


class Choices(Stoppable):
    """What chat and plain completions share."""

    n: int = Field(1, ge=1, le=MAX_N)
    stream_options: StreamOptions = StreamOptions()

    def each(self, request: GenerationRequest, **changes: Any) -> list[GenerationRequest]:
        return [self.sampled(request, n, stop=self.stops, **changes) for n in range(self.n)]
