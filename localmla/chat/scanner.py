"""Reads text that is still arriving as if it were all there.

Each read is a generator that yields when it needs more. A parser made of them reads from top to
bottom, never goes back, and cannot tell how the text was cut up.
"""

import functools
import re
from collections.abc import Callable, Generator
from typing import TypeVar

_T = TypeVar("_T")
Reading = Generator[None, None, _T]
Sink = Callable[[str], object]
_OPENING, _CLOSING = tuple("{[("), tuple("}])")


class BrokenMarkupError(Exception):
    """What was read since the last `settle` is only text after all."""


class Scanner:
    def __init__(self) -> None:
        self._text, self._at, self._ended = "", 0, False
        self._unsettled: list[str] = []
        self._settled_at = 0

    def feed(self, text: str, last: bool) -> None:
        self._unsettled.append(self._text[self._settled_at : self._at])
        self._text, self._ended = self._text[self._at :] + text, last
        self._at = self._settled_at = 0

    def settle(self) -> str:
        """All that was read since the last call."""
        text = "".join(self._unsettled) + self._text[self._settled_at : self._at]
        self._unsettled, self._settled_at = [], self._at
        return text

    def peek(self, *markers: str) -> Reading[str | None]:
        """The longest of them that comes next."""
        while not self._ended and (
            self._at == len(self._text) or _patterns(markers)[1].match(self._text, self._at)
        ):
            yield
        match = _patterns(markers)[0].match(self._text, self._at)
        return match[0] if match else None

    def is_over(self) -> Reading[bool]:
        yield from self.peek()
        return self._at == len(self._text)

    def take(self, *markers: str) -> Reading[str | None]:
        found = yield from self.peek(*markers)
        self._at += len(found or "")
        return found

    def accept(self, *markers: str) -> Reading[str | None]:
        """After any white space."""
        yield from self.spaces()
        return (yield from self.take(*markers))

    def expect(self, *markers: str) -> Reading[str]:
        if found := (yield from self.accept(*markers)):
            return found
        raise BrokenMarkupError

    def spaces(self) -> Reading[str]:
        return self.run(r"\s")

    def run(self, kind: str) -> Reading[str]:
        """As many characters of this class as there are."""
        pattern, parts = re.compile(kind + "*"), []
        while True:
            match = pattern.match(self._text, self._at)
            assert match
            parts.append(match[0])
            self._at = match.end()
            if self._ended or self._at < len(self._text):
                return "".join(parts)
            yield

    def before(self, markers: tuple[str, ...], sink: Sink) -> Reading[str | None]:
        """Passes text on up to the first marker, and names it. None is the end of the text."""
        whole, _, either = _patterns(markers)
        while True:
            match = (whole if self._ended else either).search(self._text, self._at)
            start, self._at = self._at, match.start() if match else len(self._text)
            if self._at > start:
                sink(self._text[start : self._at])
            if match and match.lastgroup == "whole":
                return match[0]
            if self._ended:
                return None
            yield

    def through(self, markers: tuple[str, ...], sink: Sink) -> Reading[str | None]:
        """The same, and passes over the marker."""
        found = yield from self.before(markers, sink)
        self._at += len(found or "")
        return found

    def value(self, sink: Sink, ends: tuple[str, ...], quotes: tuple[str, ...]) -> Reading[None]:
        """A value of JSON or Python, unchecked. One of `ends` outside a string cuts it short."""
        depth, markers = 0, (*_OPENING, *_CLOSING, ",", *quotes, *ends)
        while (found := (yield from self.before(markers, sink))) and found not in ends:
            if depth == 0 and found in (",", *_CLOSING):
                return
            self._at += len(found)
            sink(found)
            if found in quotes:
                yield from self._string(found, sink)
            depth += (found in _OPENING) - (found in _CLOSING)
            if depth == 0:
                return

    def _string(self, quote: str, sink: Sink) -> Reading[None]:
        while found := (yield from self.through(("\\\\", "\\" + quote[0], quote), sink)):
            sink(found)
            if found == quote:
                return


@functools.cache
def _patterns(markers: tuple[str, ...]) -> tuple[re.Pattern[str], ...]:
    """For a whole marker, for the start of one at the end of the text, and for either."""
    starts = {marker[:size] for marker in markers for size in range(1, len(marker))}
    begun = f"(?:{'|'.join(map(re.escape, starts)) or '(?!)'})\\Z"
    longest_first = sorted(markers, key=len, reverse=True)
    whole = f"(?P<whole>{'|'.join(map(re.escape, longest_first)) or '(?!)'})"
    return re.compile(whole), re.compile(begun), re.compile(f"{begun}|{whole}")
