"""The keys and values of a GGUF file. Long lists, such as the tokens, are decoded on request."""

import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

from localmla.checkpoint.settings import Settings

FLOAT32, STRING, LIST = 6, 8, 9
# struct's letter for each of the other kinds of value.
LETTERS = {
    0: "B",
    1: "b",
    2: "H",
    3: "h",
    4: "I",
    5: "i",
    6: "f",
    7: "?",
    10: "Q",
    11: "q",
    12: "d",
}
LENGTH = struct.Struct("<Q")


class StoredList(NamedTuple):
    kind: int  # of its items
    length: int
    octets: bytes

    def items(self) -> list[Any]:
        """Strings come as bytes."""
        if self.kind != STRING:
            return list(struct.unpack(f"<{self.length}{LETTERS[self.kind]}", self.octets))
        strings, end, octets, length_at = [], 0, self.octets, LENGTH.unpack_from
        for _ in range(self.length):
            start = end + LENGTH.size
            end = start + length_at(octets, end)[0]
            strings.append(octets[start:end])
        return strings


class Metadata(Settings):
    """`values` has all but the long lists, and `lists` has every list."""

    def __init__(
        self, values: Mapping[str, Any], lists: Mapping[str, StoredList], origin: str
    ) -> None:
        super().__init__(values, origin)
        self.lists = lists

    def text(self, key: str, default: str | None = None) -> str:
        if not isinstance(value := self._get(key, default), str):
            self.refuse(key, "a string")
        return value

    def byte_strings(self, key: str) -> list[bytes]:
        """Like `array`, it is empty if the key is missing."""
        return self._list(key, of_strings=True)

    def array(self, key: str) -> list[Any]:
        """A list of numbers."""
        return self._list(key, of_strings=False)

    def _list(self, key: str, of_strings: bool) -> list[Any]:
        stored = self.lists.get(key)
        if stored is None and key not in self:
            return []
        if stored is None or (stored.length and (stored.kind == STRING) != of_strings):
            shown = self if key in self else Settings({key: "another kind of list"}, self.origin)
            shown.refuse(key, f"a list of {'strings' if of_strings else 'numbers'}")
        return stored.items()


def decoded(string: bytes) -> str:
    return string.decode(errors="replace")
