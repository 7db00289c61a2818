"""The requests. Sampling stands in `options`, which every route reads."""

import math
import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, StrictFloat, field_validator, model_validator

from localmla.chat.request import ANY_OBJECT, GenerationRequest, Schema
from localmla.errors import InputError
from localmla.retrieval.request import RetrievalRequest
from localmla.server.apis.chat.request import Conversation
from localmla.server.apis.dialogue import Dialogue
from localmla.server.apis.fields import Fields, Json, Many, ModelName
from localmla.server.apis.generation import Alternatives, Stoppable
from localmla.server.apis.history.entries import Entry, system_entry
from localmla.server.apis.retrieval import Embedding

_UNITS_S = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_AMOUNT = r"\d{1,20}(?:\.\d{0,20})?|\.\d{1,20}"
_PART = re.compile(f"({_AMOUNT})({'|'.join(_UNITS_S)})", re.ASCII)
_DURATION = re.compile(f"[+-]?(?:(?:{_PART.pattern}){{1,8}}|(?P<bare>{_AMOUNT}))", re.ASCII)
_LONGEST_KEEP_S = 1e9  # 31 years. Any longer time is for good
_BARE_TEMPLATE = re.compile(r"\{\{-? *\.Prompt *-?\}\}")


def _seconds(given: float | str) -> float:
    """From a number of seconds, or a duration as Go writes it. One below zero is for good."""
    if isinstance(given, str):
        if not (match := _DURATION.fullmatch(text := given.strip())):
            raise ValueError("Give seconds, or a time like 10m or 1h30m. -1 is for good.")
        parts = (float(amount) * _UNITS_S[unit] for amount, unit in _PART.findall(text))
        given = (float(match["bare"] or 0) + sum(parts)) * (-1 if text[0] == "-" else 1)
    return given if 0 <= given <= _LONGEST_KEEP_S else math.inf


class Kept(Fields):
    keep_alive: Annotated[StrictFloat | str, AfterValidator(_seconds)] | None = None

    @property
    def keep_s(self) -> float | None:
        assert not isinstance(self.keep_alive, str)
        return self.keep_alive


class Writing(Kept, Dialogue, Stoppable):
    """What `/api/chat` and `/api/generate` share."""

    stream: bool = True
    format: Literal["", "json"] | Json = ""
    logprobs: bool = False
    top_logprobs: Alternatives = 0

    @property
    def is_empty(self) -> bool:
        """Then it only loads the model, or unloads it."""
        return not self.entries

    @property
    def answer_schema(self) -> Schema | None:
        return ANY_OBJECT if self.format == "json" else self.format or None

    def to_requests(self) -> list[GenerationRequest]:
        logprobs = self.top_logprobs if self.logprobs else None
        request, limit = self.to_request(), self.token_limit()
        return [self.sampled(request, logprobs=logprobs, stop=self.stops, max_tokens=limit)]


class ChatRequest(Writing, Conversation):
    messages: list[Any] = []

    @model_validator(mode="after")
    def _continues_a_reply(self) -> Self:
        """As in Ollama, the model goes on from a last message of its own."""
        last = self.entries[-1] if self.entries else None
        if last and last.role == "assistant" and not (last.calls or self.format):
            self.continue_final_message = True
        return self

    def to_request(self) -> GenerationRequest:
        return self.request_in(self.answer_schema or self.response_format.document)


class GenerateRequest(Writing):
    prompt: str = ""
    suffix: str = ""
    system: str = ""
    template: str = ""
    raw: bool = False

    @field_validator("template")
    @classmethod
    def _only_passes_the_prompt(cls, template: str) -> str:
        if template and not _BARE_TEMPLATE.fullmatch(template):
            raise ValueError("The model's own template is used. Format the prompt, and set `raw`.")
        return template

    def read_entries(self) -> list[Entry]:
        if not (self.prompt or self.suffix):
            return []
        return [system_entry([self.system]), Entry("user", [self.prompt])]

    def to_request(self) -> GenerationRequest:
        if not (self.raw or self.template or self.suffix):
            return self.request_with(schema=self.answer_schema)
        if self.system and not self.suffix:
            raise InputError("A raw prompt takes no `system`. Put it into the prompt.")
        suffix = self.suffix or None
        return GenerationRequest(prompt=self.prompt, suffix=suffix, schema=self.answer_schema)


class EmbedRequest(Kept, Embedding):
    input: str | Many[str] = []

    def to_request(self) -> RetrievalRequest:
        """Ollama normalizes whatever the model gives."""
        texts = [self.input] if isinstance(self.input, str) else self.input
        return self.request_for(texts if self.input else [], normalizes=True)


class OldEmbedRequest(Kept, Embedding):
    """`/api/embeddings`, which takes one text."""

    prompt: str = ""

    def to_request(self) -> RetrievalRequest:
        return self.request_for([self.prompt] if self.prompt else [])


class ShowRequest(Fields):
    model: ModelName = ""
    name: ModelName = Field("", description="The older name of `model`.")
