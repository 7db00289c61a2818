"""`/tokenize` and `/detokenize`, in the form that vLLM's clients know."""

from typing import Any

from pydantic import StrictInt

from localmla.chat.request import GenerationRequest
from localmla.errors import InputError
from localmla.server.apis.chat.request import Conversation
from localmla.server.apis.fields import Fields, Many, ModelName


class TokenizeRequest(Conversation):
    messages: list[Any] = []
    prompt: str | None = None
    add_special_tokens: bool = True

    def to_request(self) -> GenerationRequest:
        if (self.prompt is None) != bool(self.messages):
            raise InputError("Give either a prompt or messages.")
        return super().to_request() if self.messages else GenerationRequest(prompt=self.prompt)


class DetokenizeRequest(Fields):
    model: ModelName = ""
    tokens: Many[StrictInt]
