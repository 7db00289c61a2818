"""Finds words in the history, and in a text. Letter case makes no difference."""

import bisect
import itertools
import re
import sqlite3
from collections.abc import Callable
from typing import NamedTuple

LISTED = 200  # of the chats that are found, those that get a `Match`
_BEFORE, _AFTER = 24, 120  # characters of an excerpt, around the start of the words

Span = tuple[int, int]

_CHATS = """
SELECT id, title, updated, (SELECT count(*) FROM messages WHERE chat = chats.id) FROM chats
WHERE :words = '' OR matches(title, :words) OR EXISTS (
    SELECT 1 FROM messages WHERE chat = chats.id AND matches(content, :words)
) ORDER BY updated DESC
"""
_BEST_MESSAGE = """
WITH RECURSIVE in_view (id) AS (
    SELECT leaf FROM chats WHERE id = :chat
    UNION SELECT parent FROM messages JOIN in_view USING (id) WHERE parent IS NOT NULL
) SELECT id, content, id IN in_view FROM messages WHERE chat = :chat AND matches(content, :words)
ORDER BY 3 DESC, number LIMIT 1
"""


class Match(NamedTuple):
    message: str  # its id
    excerpt: str
    is_in_view: bool  # whether it is on the branch that the chat was left at


class Summary(NamedTuple):
    id: str
    title: str
    updated: float
    messages: int
    match: Match | None = None  # none if only the title has the words


def search(database: sqlite3.Connection, words: str) -> list[Summary]:
    """Newest first: chats with all the words in their title, or in one message."""
    database.create_function("matches", 2, _matches)
    words = words.strip().casefold()
    found = [Summary(*row) for row in database.execute(_CHATS, {"words": words})]
    for number, chat in enumerate(found[:LISTED] if words else ()):
        for key, text, in_view in database.execute(
            _BEST_MESSAGE, {"chat": chat.id, "words": words}
        ):
            found[number] = chat._replace(match=Match(key, _excerpt(text, words), bool(in_view)))
    return found


def spans_of(text: str, words: str) -> list[Span]:
    """Every place at which one of the words stands."""
    folded, unfold = _folded(text)
    found = (re.finditer(re.escape(word), folded) for word in set(words.casefold().split()))
    return sorted(unfold(*match.span()) for match in itertools.chain(*found))


def best_span(text: str, words: str) -> Span:
    """Where the words first stand together, or else the longest of them, which says the most."""
    (folded, unfold), each = _folded(text), words.casefold().split()
    for sought in " ".join(each), max(each, key=len, default=""):
        if (start := folded.find(sought)) >= 0:
            return unfold(start, start + len(sought))
    return 0, 0


def _folded(text: str) -> tuple[str, Callable[[int, int], Span]]:
    """With the way back to the text's own positions, since `ß` folds to two letters."""
    if len(folded := text.casefold()) == len(text):
        return folded, lambda start, end: (start, end)
    ends = list(itertools.accumulate(len(character.casefold()) for character in text))
    return folded, lambda start, end: (
        bisect.bisect_right(ends, start),
        bisect.bisect_left(ends, end) + 1,
    )


def _excerpt(text: str, words: str) -> str:
    start, _ = best_span(text, words)
    before = text[max(0, start - _BEFORE) : start]
    if start > _BEFORE:
        before = "…" + re.sub(r"^\S*\s+", "", before)  # from the start of a word
    return " ".join((before + text[start : start + _AFTER]).split())


def _matches(text: str, words: str) -> bool:
    """SQLite's own LIKE knows the two cases of ASCII letters alone."""
    folded = text.casefold()
    return all(word in folded for word in words.split())
