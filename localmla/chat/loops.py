"""Notices a reply that has fallen into an exact loop, as small models and greedy sampling do."""

import re
import sys
from collections.abc import Callable, Sequence

# A loop is the same tokens, MIN_REPEATS times or more in a row, for at least so many tokens in all.
LOOP_TOKENS = 1500
# Tokens that spell no word get longer: a 32 x 32 matrix of zeros takes about 3,100.
WORDLESS_LOOP_TOKENS = 4000
MIN_REPEATS = 4
MAX_PERIOD = 4096
_CHECK_EVERY = 32
_WORD = re.compile(r"[^\W\d_]{2}")


class LoopDetector:
    def __init__(self, decode: Callable[[Sequence[int]], str]) -> None:
        self._decode = decode
        # One character for each token, newest first, since `str.find` searches in linear time.
        self._recent = ""
        self._unchecked: list[str] = []

    def add(self, token: int) -> bool:
        """Whether the reply is found to be in a loop, with this as its latest token."""
        self._unchecked.append(chr(token % sys.maxunicode))
        if len(self._unchecked) < _CHECK_EVERY:
            return False
        recent = "".join(reversed(self._unchecked)) + self._recent
        self._recent, self._unchecked = recent[: MIN_REPEATS * MAX_PERIOD], []
        return self._is_looping()

    def _is_looping(self) -> bool:
        recent = self._recent
        period = recent.find(recent[: LOOP_TOKENS - LOOP_TOKENS // MIN_REPEATS], 1)
        if period < 0 or not self._repeats(period, max(LOOP_TOKENS, MIN_REPEATS * period)):
            return False
        text = self._decode([ord(token) for token in reversed(recent[: 2 * period])])
        return bool(_WORD.search(text)) or self._repeats(period, WORDLESS_LOOP_TOKENS)

    def _repeats(self, period: int, count: int) -> bool:
        """Whether the last `count` tokens have this period."""
        recent = self._recent
        return len(recent) >= count and recent.startswith(recent[period:count])
