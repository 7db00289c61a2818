"""Writes a grammar in llguidance's dialect of Lark."""

import functools
import json
import re
from collections.abc import Mapping
from typing import Literal

import llguidance

from localmla.chat.constraints.patterns import ANY_TEXT

ANY_NUMBER = "\0"  # stands for a call's number in a literal
MAX_GRAMMAR_CHARACTERS = 2**22
# Any layout that a model may choose. It is bounded because a model that is kept from writing what
# it wants will sometimes write white space for as long as it may.
GAP = r"/([ \t]{0,2}\r?\n){1,3}( {0,64}|\t{0,16})|[ \t]{1,20}/?"


class UnenforceableError(Exception):
    """A grammar cannot be built. The message is a clause that says why."""


class Rules:
    """Each method returns an expression for use in others."""

    def __init__(self, controls: Mapping[str, int]) -> None:
        self._controls = controls
        self._special = re.compile(f"({'|'.join(map(re.escape, [ANY_NUMBER, *controls]))})")
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}  # by kind and body
        self._count = self._size = 0

    def literal(self, text: str) -> str:
        """With its control tokens as tokens."""
        return " ".join(self._piece(part) for part in self._special.split(text) if part)

    def spaced(self, markup: str) -> str:
        """Markup in any layout: white space is free before each of its tags and lines."""
        parts = (part.strip() for part in re.split(r"\n|(?<=>)|(?=<)", markup))
        return " ".join(f"{GAP} {self.literal(part)}" for part in parts if part)

    def text_before(self, marker: str, text: str = ANY_TEXT, lead: str = "") -> str:
        """Text that fits a terminal and lacks the marker; then any `lead`, and the marker."""
        body = f"({text} & ~({ANY_TEXT} {spelled(marker)} {ANY_TEXT}))"
        if lead:  # which never counts as the text's own end
            body = f"({body} {spelled(lead)} | {body} & ~({ANY_TEXT} {spelled(lead)}))"
        head, *from_control_on = self._special.split(marker)
        if from_control_on:
            body += f" {spelled(head)}" if head else ""
            return f"{self.terminal(body)} {self.literal(''.join(from_control_on))}"
        # As one terminal, since the lexer never goes back to where the marker began.
        return self.terminal(f"{body} {spelled(marker)}")

    def terminal(self, body: str) -> str:
        return self._shared("TERMINAL", body)

    def rule(self, *choices: str) -> str:
        return self._shared("rule", " | ".join(choice.strip() or '""' for choice in choices))

    def reserve(self, kind: str = "rule") -> str:
        """A name that can be used before it is defined."""
        self._count += 1
        return f"{kind}_{self._count}"

    def define(self, name: str, *choices: str) -> None:
        self._lines.append(f"{name}: {' | '.join(choices)}")
        self._size += len(self._lines[-1])
        if self._size > MAX_GRAMMAR_CHARACTERS:
            raise UnenforceableError("it is too large")

    def grammar(self, start: str) -> str:
        # Where only one text can follow, llguidance would also dictate how it is cut into tokens.
        options = '%llguidance {"no_forcing": true}'
        return "\n".join([options, f"start: {start}", *self._lines])

    def _piece(self, part: str) -> str:
        if part in self._controls:
            return f"<[{self._controls[part]}]>"
        return "/[0-9]{1,6}/" if part == ANY_NUMBER else spelled(part)

    def _shared(self, kind: str, body: str) -> str:
        if (kind, body) not in self._names:
            self._names[kind, body] = self.reserve(kind)
            self.define(self._names[kind, body], body)
        return self._names[kind, body]


def spelled(text: str) -> str:
    return json.dumps(text)


def any_of(*expressions: str) -> str:
    return f"({' | '.join(dict.fromkeys(expressions))})"


@functools.lru_cache(1024)
def probe(expression: str) -> Literal["sound", "empty", "unsupported"]:
    """What llguidance makes of a `%json` schema, or of a terminal's body."""
    name = "probed" if expression.startswith("%json") else "PROBED"
    grammar = f'start: {name} "\\u0000"\n{name}: {expression}'
    matcher = llguidance.LLMatcher(_byte_tokenizer(), grammar, log_level=0)
    matcher.compute_bitmask()
    if not matcher.is_error():
        return "sound"
    is_empty = re.match(r"NoExtension|[^\n]*Unsatisfiable schema", matcher.get_error())
    return "empty" if is_empty else "unsupported"


@functools.cache
def _byte_tokenizer() -> llguidance.LLTokenizer:
    return llguidance.LLTokenizer("byte")
