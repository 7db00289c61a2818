"""An entry is one page of the KV cache: its key, and its file."""

import hashlib
import struct
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from localmla.checkpoint.cache_specs import PAGE_TOKENS

FORMAT_VERSION = 1  # raise it also when a kernel comes to lay out or compute its rows otherwise
SUFFIX = ".page"
TOKEN_BYTES = 4
_MAGIC = b"LMLAPAGE"
_HEADER = struct.Struct("<8sI32sI")  # the magic, the version, the key, and the rows' CRC-32
HEADER_BYTES = _HEADER.size


class Entry(NamedTuple):
    parent: bytes  # the key of the page before, or the model's for the first
    tokens: bytes
    depth: int  # how many pages come before it

    @property
    def key(self) -> bytes:
        return hashlib.sha256(self.parent + self.tokens).digest()

    @property
    def size(self) -> int:
        """In tokens."""
        return len(self.tokens) // TOKEN_BYTES

    def shared_with(self, other: "Entry") -> int:
        """How many tokens both start with."""
        pairs = enumerate(zip(self.tokens, other.tokens, strict=False))
        differs = (place // TOKEN_BYTES for place, (a, b) in pairs if a != b)
        return next(differs, min(self.size, other.size))


def entries_of(model: bytes, tokens: Sequence[int]) -> Iterator[Entry]:
    parent = model
    for depth, start in enumerate(range(0, len(tokens), PAGE_TOKENS)):
        own = tokens[start : start + PAGE_TOKENS]
        yield (entry := Entry(parent, struct.pack(f"<{len(own)}I", *own), depth))
        parent = entry.key


def file_name(key: bytes) -> str:
    return key.hex() + SUFFIX


def write_rows(folder: Path, entry: Entry, rows: memoryview) -> None:
    """With no fsync: what a power cut spoils fails its checksum."""
    path = folder / file_name(entry.key)
    path.unlink(missing_ok=True)
    try:
        path.touch(0o600)
        with path.open("ab") as file:
            file.write(_header(entry, rows))
            file.write(rows)
    except OSError:
        path.unlink(missing_ok=True)
        raise


def read_rows(folder: Path, entry: Entry, token_bytes: int) -> memoryview | None:
    """None unless the file is whole, and this very entry's."""
    rows = memoryview(bytearray(entry.size * token_bytes))
    try:
        with (folder / file_name(entry.key)).open("rb") as file:
            header = file.read(HEADER_BYTES)
            fits = file.readinto(rows) == len(rows) and not file.read(1)
    except OSError:
        return None
    return rows if fits and header == _header(entry, rows) else None


def _header(entry: Entry, rows: memoryview) -> bytes:
    return _HEADER.pack(_MAGIC, FORMAT_VERSION, entry.key, zlib.crc32(rows))
