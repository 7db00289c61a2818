"""Writes a grammar in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Mapping
from typing import Any

from localmla.errors import InputError

ANY_NUMBER = "\0"  # in a literal
MAX_GRAMMAR_CHARACTERS = 2**21
# One fixed layout: a model that may write white space without end sometimes does.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Rules:
    """Each method returns an expression for use in others."""

    def __init__(self, controls: Mapping[str, int]) -> None:
        self._controls = controls
        self._special = re.compile(f"({'|'.join(map(re.escape, [ANY_NUMBER, *controls]))})")
        self._lines: list[str] = []
        self._size = 0

    def literal(self, text: str) -> str:
        """With its control tokens as tokens."""
        return " ".join(self._piece(part) for part in self._special.split(text) if part)

    def spelled(self, text: str) -> str:
        return json.dumps(text, ensure_ascii=False) if text else ""

    def json(self, schema: Any) -> str:
        if not isinstance(schema, Mapping):
            schema = {"allOf": [schema]}  # `true` or `false`
        return self.rule("%json " + json.dumps({**schema, "x-guidance": _LAYOUT}))

    def text_without(self, *markers: str) -> str:
        return self._define("TEXT", f"/(?s:.+)/ & {_lacking(markers)}") + "?"

    def text_through(self, *markers: str) -> str:
        """Any text, up to and with the first of the markers, spelled out."""
        ends = " | ".join(map(self.spelled, markers))
        return self._define("TEXT", f"(/(?s:.*)/ & {_lacking(markers)}) ({ends})")

    def text_before(self, marker: str) -> str:
        """Any text, and then the marker as the model writes it."""
        if marker in self._controls:
            return f"{self.text_without(marker)} {self.literal(marker)}"
        return self.text_through(marker)

    def rule(self, *choices: str) -> str:
        return self._define("rule", " | ".join(choice.strip() or '""' for choice in choices))

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def _piece(self, part: str) -> str:
        if part in self._controls:
            return f"<[{self._controls[part]}]>"
        return "/[0-9]{1,4}/" if part == ANY_NUMBER else self.spelled(part)

    def _define(self, kind: str, body: str) -> str:
        self._size += len(body)
        if self._size > MAX_GRAMMAR_CHARACTERS:
            raise InputError("The tools' schemas are too large to enforce together. Offer fewer.")
        self._lines.append(f"{(name := f'{kind}_{len(self._lines)}')}: {body}")
        return name


def _lacking(markers: tuple[str, ...]) -> str:
    ends = " | ".join(map(json.dumps, markers))
    return f"~(/(?s:.*)/ ({ends}) /(?s:.*)/)"
