"""Prompt lookup: drafts what followed the last time that the text ended in the same way."""

import bisect
from collections.abc import Sequence

from localmla.engine.speculation.acceptance import AcceptanceRates

# A match's kind is the last of these lengths that it reaches. Each kind has its acceptance rate.
_LENGTHS, _PRIORS = (2, 3, 5, 8, 16), (0.25, 0.35, 0.5, 0.65, 0.85)
_SHORTEST, _LONG_ENOUGH = _LENGTHS[0], _LENGTHS[-1]


class PromptLookup:
    """For each token it checks what it would have drafted, so it learns its rates at no cost."""

    def __init__(self, prompt: Sequence[int]) -> None:
        self._text = "".join(map(chr, prompt))  # a character a token, for the speed of `rfind`
        self._rates = AcceptanceRates(_PRIORS)
        self._source = self._matched = 0  # where the match ends, and its length
        self._search()

    def add(self, token: int) -> None:
        hit = self._matched > 0 and self._text[self._source] == chr(token)
        self._rates.decay()
        if self._matched:
            self._rates.note(_kind(self._matched), hit)
        self._text += chr(token)
        if hit:
            self._source, self._matched = self._source + 1, self._matched + 1
        else:
            self._search()

    def chances(self, count: int) -> list[float]:
        """The chance that each draft token is accepted, given that those before it are."""
        lengths = range(self._matched, self._matched + count) if self._matched else ()
        return [self._rates.of(_kind(length)) for length in lengths]

    def draft(self, count: int) -> list[int]:
        """A match that runs into the end of the text is a loop, which goes round again."""
        known = self._text[self._source : self._source + count]
        return [ord(known[number % len(known)]) for number in range(count)]

    def _search(self) -> None:
        """Finds the latest of the longest matches of the text's end."""
        text, limit = self._text, len(self._text) - 1
        self._source = self._matched = 0
        for length in range(_SHORTEST, _LONG_ENOUGH + 1):
            if (start := text.rfind(text[-length:], 0, limit)) < 0:
                return
            self._source = limit = start + length
            self._matched = length


def _kind(matched: int) -> int:
    return bisect.bisect_right(_LENGTHS, matched) - 1
