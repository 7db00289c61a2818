"""Turns messages and plain text into the tokens that a model expects."""

import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from localmla.chat.guard import Guard, unguarded_parts
from localmla.chat.markups.base import THINK_CLOSE, THINK_OPEN
from localmla.chat.messages import Message
from localmla.chat.source import open_chat_source
from localmla.chat.template import DEFAULT, TOOL_USE, ChatTemplate

# Added tokens that are ordinary words or white space have no brackets. MiniMax writes `[e~[`.
_CONTROL = re.compile(r"[<\[\]].+[>\]\[]|\uff5c.+\uff5c")  # the latter is DeepSeek's DSML
# Ends of a turn that some checkpoints leave out.
_TURN_ENDS = (
    "<|im_end|>",
    "<|user|>",
    "<|observation|>",
    "<turn|>",
    "<|tool_response>",
    "<|call|>",
    "<|return|>",
    "<|content_model_end_sampling|>",
)


class Encoder:
    """A control token that a text or a message spells stays text."""

    def __init__(self, path: Path) -> None:
        """`path` is a model's folder, or a GGUF file."""
        self.source = source = open_chat_source(path)
        self.names, self.tokenizer = source.names, source.tokenizer
        added = self.tokenizer.added
        bos = added.get(self.names.get("bos_token", "")) if source.adds_bos else None
        self.lead = [] if bos is None else [bos]  # what every sequence starts with
        self.controls = {text: n for text, n in added.items() if _CONTROL.fullmatch(text)}
        # This guard lets think tags pass: a data set's chats hold their reasoning in the content.
        self.guard = Guard(self.controls.keys() - {THINK_OPEN, THINK_CLOSE}).text
        self.strict_guard = Guard({*self.controls, THINK_OPEN, THINK_CLOSE})
        self._newline = self.tokenizer.encode("\n")

    @cached_property
    def template(self) -> ChatTemplate:
        """Read on first use: a base model has no template, and plain text needs none."""
        return self._template(DEFAULT if DEFAULT in self.source.templates() else TOOL_USE)

    @cached_property
    def tool_template(self) -> ChatTemplate | None:
        """Some models keep a second template for requests with tools."""
        return self._template(TOOL_USE) if TOOL_USE in self.source.templates() else None

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        added, eos = self.tokenizer.added, self.names.get("eos_token")
        return self.source.end_tokens().union(
            added[text] for text in (eos, *_TURN_ENDS) if text in added
        )

    def render(self, messages: Sequence[Message], **variables: Any) -> str:
        """For a data set's chats, as transformers renders them. Requests use `PromptRenderer`."""
        guarded = [{**message, "content": self.guard(message["content"])} for message in messages]
        return self.template.render(guarded, **variables)

    def encode(self, text: str) -> list[int]:
        """Takes guarded text, as a renderer or a guard returns it."""
        first, *others = unguarded_parts(text)
        tokens = self.tokenizer.encode(first)
        for part in others:
            tokens += self.encode_continuation(part)
        return self.with_bos(tokens)

    def with_bos(self, tokens: list[int]) -> list[int]:
        return tokens if tokens[: len(self.lead)] == self.lead else self.lead + tokens

    def spell(self, text: str) -> list[int]:
        """Tokenizes text from the middle of a reply, using no control token."""
        parts = unguarded_parts(self.strict_guard.text(text))
        return [token for part in parts for token in self.encode_continuation(part)]

    def encode_continuation(self, text: str) -> list[int]:
        """Tokenizes without the space that some tokenizers put at the start of a text."""
        lead, tokens = self._newline, self.tokenizer.encode("\n" + text)
        return tokens[len(lead) :] if tokens[: len(lead)] == lead else self.tokenizer.encode(text)

    def _template(self, name: str) -> ChatTemplate:
        source, fix = self.source.templates()[name], self.source.template_fix
        return ChatTemplate(source, self.names, fix, needs_tools=name == TOOL_USE)
