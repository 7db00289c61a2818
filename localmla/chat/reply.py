"""A reply's tokens to text: whole characters, reasoning apart, and nothing past a stop string."""

from collections.abc import Sequence

from localmla.chat.ask import Piece, Reasoning, Text
from localmla.chat.tokenizer import Tokenizer

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
_BROKEN = "\N{REPLACEMENT CHARACTER}"
_MOST_HELD_TOKENS = 16  # a character has four bytes at most, so more than this is not one


class Detokenizer:
    """A token's text depends on the one before, and a character may span several."""

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int] = ()) -> None:
        self._tokenizer = tokenizer
        self._sent = list(before)
        self._held: list[int] = []

    def add(self, token: int) -> str:
        self._held.append(token)
        text = self._held_text()
        if not text or (text.endswith(_BROKEN) and len(self._held) < _MOST_HELD_TOKENS):
            return ""
        self._sent, self._held = self._held, []
        return text

    def flush(self) -> str:
        """What is left, without a character that was cut short."""
        return self._held_text().rstrip(_BROKEN)

    def _held_text(self) -> str:
        decode = self._tokenizer.decode
        return decode(self._sent + self._held)[len(decode(self._sent)) :]


class Finder:
    """Passes text on up to the first marker, holding back what may turn out to start one."""

    def __init__(self, markers: Sequence[str]) -> None:
        self._markers = markers
        self.held = ""
        self.found: str | None = None

    def add(self, text: str) -> tuple[str, str | None]:
        """The text that is surely before any marker; and, once one is found, what follows it."""
        text, self.held = self.held + text, ""
        found = [(at + len(m), at) for m in self._markers if (at := text.find(m)) >= 0]
        if found:
            end, start = min(found)  # the first to be complete, however the text was cut up
            self.found = text[start:end]
            return text[:start], text[end:]
        longest = max(map(len, self._markers), default=0)
        for start in range(max(0, len(text) - longest), len(text)):
            if any(marker.startswith(text[start:]) for marker in self._markers):
                text, self.held = text[:start], text[start:]
                break
        return text, None


class ReplyParser:
    """Reasoning is what a reply opens with between think tags. Stop strings end the answer."""

    def __init__(self, stops: Sequence[str], in_reasoning: bool, raw: bool = False) -> None:
        self._stops = Finder(stops)
        self._closer = Finder([THINK_CLOSE]) if in_reasoning else None
        self._opening: str | None = None if in_reasoning or raw else ""  # None once it is decided
        self._answering = raw
        self.stopped = False
        self.calls = 0

    @property
    def stop(self) -> str | None:
        return self._stops.found

    @property
    def in_reasoning(self) -> bool:
        return self._closer is not None

    def add(self, text: str, last: bool = False) -> list[Piece]:
        if self.stopped:
            return []
        if self._opening is not None:
            text, self._opening = (self._opening + text).lstrip(), None
            if text.startswith(THINK_OPEN):
                text, self._closer = text.removeprefix(THINK_OPEN), Finder([THINK_CLOSE])
            elif THINK_OPEN.startswith(text) and not last:
                text, self._opening = "", text
        reasoning = ""
        if closer := self._closer:
            reasoning, rest = closer.add(text)
            if rest is None:
                reasoning += closer.held if last else ""
                return [Reasoning(reasoning)] if reasoning else []
            text, self._closer = rest, None
        if not self._answering:  # templates put white space before an answer
            text = text.lstrip()
            self._answering = bool(text)
        text, rest = self._stops.add(text)
        self.stopped = rest is not None
        text += self._stops.held if last else ""
        return [piece for piece in (Reasoning(reasoning), Text(text)) if piece.text]
