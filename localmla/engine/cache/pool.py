"""Hands out the numbers of pages or state slots, and counts the references to each."""

from collections.abc import Callable


class Pool:
    def __init__(self, size: int, evict: Callable[[], None] | None = None) -> None:
        """`evict` is called until a number is free."""
        self._evict = evict
        self.size = self.free = size
        self._references = [0] * size
        self._taken = bytearray(size)  # the same as flags, which C code can search

    @property
    def extent(self) -> int:
        """One more than the highest number that is taken."""
        return self._taken.rfind(1) + 1

    def take(self) -> int:
        """The lowest free number, so that the end of a cache stays free to be lent."""
        while not self.free and self._evict:
            self._evict()
        number = self._taken.index(0)
        self._taken[number] = self._references[number] = 1
        self.free -= 1
        return number

    def share(self, number: int) -> int:
        assert self._references[number]
        self._references[number] += 1
        return number

    def release(self, number: int) -> None:
        assert self._references[number]
        self._references[number] -= 1
        if not self._references[number]:
            self._taken[number] = 0
            self.free += 1
