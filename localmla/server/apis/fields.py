"""The fields that all the APIs have, or that we take in all of them."""

import dataclasses
from abc import abstractmethod
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, Field, field_validator, model_validator

from localmla.chat.ask import Ask
from localmla.engine.request import MAX_LOGPROBS, Sampling

MAX_N = 16
_Item = TypeVar("_Item")
Json = dict[str, Any]
# A million bad items would otherwise make a million errors.
Many = Annotated[list[_Item], Field(fail_fast=True)]
Alternatives = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]


def refused(advice: str) -> BeforeValidator:
    """For a field that we cannot honour. An empty one asks for nothing."""

    def check(value: object) -> None:
        if value:
            raise ValueError(f"This is not supported. {advice}")

    return BeforeValidator(check)


def thinks_at(effort: str | None) -> bool | None:
    """Templates have a switch, not a dial."""
    return None if effort is None else effort not in ("none", "minimal")


class Fields(BaseModel):
    """An unknown field is ignored, and a null one is as good as absent."""

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if value is not None}


class Addressed(Fields):
    model: str = Field("", max_length=1024)
    chat_template_kwargs: Json = {}
    chat_template: Annotated[None, refused("The model's own template is used.")] = None
    documents: Annotated[None, refused("Put them in `chat_template_kwargs`.")] = None

    @field_validator("chat_template_kwargs")
    @classmethod
    def _are_the_templates_own(cls, variables: Json) -> Json:
        for name in ("messages", "tools", "add_generation_prompt", "continue_final_message"):
            if name in variables:
                raise ValueError(f"`{name}` cannot be set here. Send it as a field of the request.")
        return variables


_Constraint = Annotated[None, refused("Give a JSON schema in this API's own field for it.")]
_TokenRule = Annotated[None, refused("Use `logit_bias` or stop strings.")]
_Extension = Annotated[None, refused("Leave it out.")]


class OtherServersFields(Fields):
    """vLLM's, SGLang's and llama.cpp's. To ignore one would be to answer another question."""

    guided_json: _Constraint = None
    guided_regex: _Constraint = None
    guided_choice: _Constraint = None
    guided_grammar: _Constraint = None
    structured_outputs: _Constraint = None
    json_schema: _Constraint = None
    grammar: _Constraint = None
    regex: _Constraint = None
    ebnf: _Constraint = None
    allowed_token_ids: _TokenRule = None
    bad_words: _TokenRule = None
    stop_token_ids: _TokenRule = None
    ignore_eos: _TokenRule = None
    min_tokens: _TokenRule = None
    include_stop_str_in_output: _Extension = None
    truncate_prompt_tokens: _Extension = None
    use_beam_search: _Extension = None


class Generation(Addressed, OtherServersFields):
    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = Field(None, ge=-1)  # vLLM's clients write -1 for off
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    logit_bias: dict[int, float] = {}

    @abstractmethod
    def asks(self) -> list[Ask]:
        """One for each sequence to write."""

    def sampled(self, ask: Ask, choice: int = 0, **changes: Any) -> Ask:
        sampling = {knob.name: getattr(self, knob.name) for knob in dataclasses.fields(Sampling)}
        if self.top_k == -1:
            sampling["top_k"] = 0
        if self.seed is not None:
            sampling["seed"] += choice
        return dataclasses.replace(ask, sampling=sampling, logit_bias=self.logit_bias, **changes)


class StreamOptions(Fields):
    include_usage: bool = False


class Choices(Generation):
    """What chat and plain completions share."""

    n: int = Field(1, ge=1, le=MAX_N)
    stop: str | Many[str] = []
    stream_options: StreamOptions = StreamOptions()

    def each(self, ask: Ask, **changes: Any) -> list[Ask]:
        stop = [text for text in ([self.stop] if isinstance(self.stop, str) else self.stop) if text]
        return [self.sampled(ask, choice, stop=stop, **changes) for choice in range(self.n)]
