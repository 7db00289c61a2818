"""`/tokenize`, in the form that vLLM's clients know."""

from typing import Any

from localmla.chat.ask import Ask
from localmla.errors import InputError
from localmla.server.apis.chat.request import Conversation


class TokenizeRequest(Conversation):
    messages: list[Any] = []
    prompt: str | None = None
    add_special_tokens: bool = True

    def ask(self) -> Ask:
        if (self.prompt is None) != bool(self.messages):
            raise InputError("Give either a prompt or messages.")
        return super().ask() if self.messages else Ask(prompt=self.prompt)
