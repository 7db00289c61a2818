"""Tokenizes a long text a window at a time, with the same result as all at once.

The tokenizers library needs over 100 bytes for each character that it is given in one call.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from typing import NamedTuple

WINDOW_CHARACTERS = 2**15
_OVERLAP_CHARACTERS = 1536


class Window(NamedTuple):
    tokens: list[int]
    starts: list[int]  # of each token, as a position in the whole text

    def between(self, start: int, end: int) -> "Window":
        part = slice(bisect_left(self.starts, start), bisect_left(self.starts, end))
        return Window(self.tokens[part], self.starts[part])


def in_windows(tokenize: Callable[[int, int], Window], length: int) -> Iterator[list[int]]:
    """`tokenize` takes the start and the end of a part of the text.

    A cut changes the tokens near it. So windows overlap, and are joined in the middle third of the
    overlap, if both have the same tokens there. If not, the first one is tried again, longer.
    """
    third = _OVERLAP_CHARACTERS // 3
    start, end, done = 0, WINDOW_CHARACTERS, 0
    window = tokenize(start, end)
    while end < length:
        seam = end - 2 * third
        # From a token's start: inside a run such as `aaaa`, the next window must keep in step.
        next_start = next(iter(window.between(seam - third, seam).starts), seam - third)
        following = tokenize(next_start, end + WINDOW_CHARACTERS)
        shared = window.between(seam, seam + third)
        if shared.tokens and shared == following.between(seam, seam + third):
            yield window.between(done, seam).tokens
            window, start, end, done = following, next_start, end + WINDOW_CHARACTERS, seam
        else:
            end += end - start
            window = tokenize(start, end)
    yield window.between(done, length + 1).tokens
