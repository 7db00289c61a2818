"""The parts that a message is made of, whichever API it came through."""

import json
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from localmla.chat.request import Call

_BLOB = re.compile(r"(?<![A-Za-z0-9+/=])[A-Za-z0-9+/=]{4096,}")


class Thought(NamedTuple):
    text: str


class Result(NamedTuple):
    call_id: str
    tool: str
    text: str


class Unreadable(NamedTuple):
    """Refused in the new turn. Anywhere else the model reads `text` in its place."""

    text: str
    place: str  # in the request, such as messages.0.content.1
    problem: str  # goes on from `place`, as a sentence
    given: Any = None


Part = str | Thought | Call | Result | Unreadable


def text_of(parts: Iterable[Part]) -> str:
    """What is said, without reasoning, calls and results."""
    said = (part for part in parts if isinstance(part, str | Unreadable))
    return joined(part if isinstance(part, str) else part.text for part in said)


def joined(texts: Iterable[str], between: str = "\n") -> str:
    """Texts that bring no space of their own are kept from running together."""
    pieces: list[str] = []
    for text in filter(None, texts):
        touches = pieces and not (pieces[-1][-1].isspace() or text[0].isspace())
        pieces += [between, text] if touches else [text]
    return "".join(pieces)


def as_text(value: Any) -> str:
    """Any JSON value. Encoded files inside it are left out, since one could fill the context."""
    if value is None or isinstance(value, str):
        return value or ""
    return _BLOB.sub("[encoded data]", json.dumps(value, ensure_ascii=False))


def first_of(fields: dict[str, Any], *names: str) -> Any:
    """Clients have several names for most fields."""
    return next((fields[name] for name in names if fields.get(name) not in (None, "")), None)


def as_object(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def kind_of(value: Any) -> str:
    kind = as_object(value).get("type")
    return kind if isinstance(kind, str) else ""
