"""An entry is one page of the KV cache, or the snapshot at a page's end: its key and its file."""

import hashlib
import re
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
    tokens: bytes  # their cache keys; a snapshot has none
    depth: int  # how many pages come before it

    @property
    def key(self) -> bytes:
        return hashlib.sha256(self.parent + self.tokens).digest()

    @property
    def size(self) -> int:
        """In tokens."""
        return len(self.tokens) // TOKEN_BYTES

    @property
    def snapshot(self) -> "Entry":
        """The one at the end of this page. As the page's child, it is deleted with the page."""
        return Entry(self.key, b"", self.depth + 1)

    @property
    def is_snapshot(self) -> bool:
        return not self.tokens

    def shared_with(self, other: "Entry") -> int:
        """How many tokens both start with."""
        pairs = enumerate(zip(self.tokens, other.tokens, strict=False))
        differs = (place // TOKEN_BYTES for place, (a, b) in pairs if a != b)
        return next(differs, min(self.size, other.size))


def entries_of(model: bytes, tokens: Sequence[int]) -> Iterator[Entry]:
    parent = model
    for depth, start in enumerate(range(0, len(tokens), PAGE_TOKENS)):
        page = tokens[start : start + PAGE_TOKENS]
        yield (entry := Entry(parent, struct.pack(f"<{len(page)}I", *page), depth))
        parent = entry.key


def file_name(key: bytes) -> str:
    return key.hex() + SUFFIX


def files_in(folder: Path) -> list[Path]:
    """Only those that we can have written: someone may keep other files there."""
    return [path for path in folder.glob(f"*{SUFFIX}") if re.fullmatch("[0-9a-f]{64}", path.stem)]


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


def read_rows(folder: Path, entry: Entry, nbytes: int) -> memoryview | None:
    """None unless the file is whole, and this very entry's."""
    rows = memoryview(bytearray(nbytes))
    try:
        with (folder / file_name(entry.key)).open("rb") as file:
            header = file.read(HEADER_BYTES)
            fits = file.readinto(rows) == len(rows) and not file.read(1)
    except OSError:
        return None
    return rows if fits and header == _header(entry, rows) else None


def _header(entry: Entry, rows: memoryview) -> bytes:
    return _HEADER.pack(_MAGIC, FORMAT_VERSION, entry.key, zlib.crc32(rows))
