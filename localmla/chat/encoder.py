"""Turns messages and plain text into the tokens that a model expects."""

import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from localmla.chat.messages import Message
from localmla.chat.reply import THINK_CLOSE, THINK_OPEN
from localmla.chat.template import ChatTemplate, named_tokens, read_template
from localmla.chat.tokenizer import open_tokenizer
from localmla.checkpoint.settings import Settings

_CUT = "\ufdd0"  # a non-character, which Unicode reserves for a program's own use


class Encoder:
    """A control token that a text or a message spells stays text."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._config = config = Settings.read(folder / "tokenizer_config.json", optional=True)
        self.names = named_tokens(Settings.read(folder / "special_tokens_map.json", True), config)
        self.tokenizer = open_tokenizer(folder, config)
        added = self.tokenizer.added
        bos = added.get(self.names.get("bos_token", "")) if config.flag("add_bos_token") else None
        self.lead = [] if bos is None else [bos]  # what every sequence starts with
        controls = [text for text in added if re.fullmatch(r"[<\[].+[>\]]", text)]
        controls = [text for text in controls if text not in (THINK_OPEN, THINK_CLOSE)]
        self._control = re.compile("|".join(map(re.escape, controls)) or "(?!)")

    @cached_property
    def template(self) -> ChatTemplate:
        """A base model has none, and needs none for plain text."""
        return ChatTemplate(read_template(self._folder, self._config), self.names)

    def render(self, messages: Sequence[Message], **variables: Any) -> str:
        guarded = [{**message, "content": self.guard(message["content"])} for message in messages]
        return self.template.render(guarded, **variables)

    def guard(self, content: str) -> str:
        """Marks a cut inside each control token that the text spells."""
        return self._control.sub(lambda match: match[0][0] + _CUT + match[0][1:], content)

    def encode(self, text: str) -> list[int]:
        """Of what `render` or `guard` gave."""
        first, *others = text.split(_CUT)
        tokens = self.tokenizer.encode(first)
        for part in others:
            tokens += self._encode_continuation(part)
        return tokens if tokens[: len(self.lead)] == self.lead else self.lead + tokens

    def _encode_continuation(self, text: str) -> list[int]:
        """Without the space that some tokenizers put at the start of a text."""
        lead, tokens = self.tokenizer.encode("\n"), self.tokenizer.encode("\n" + text)
        return tokens[len(lead) :] if tokens[: len(lead)] == lead else self.tokenizer.encode(text)
