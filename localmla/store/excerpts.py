"""The small tensors that are read while a checkpoint is opened, before any weight is."""

import collections
import zlib
from collections.abc import Iterable
from pathlib import Path

from localmla.checkpoint.shards import Span
from localmla.files import replace_file
from localmla.store.revisions import note_of
from localmla.store.schedule import Pieces


class Excerpts:
    """They are copied out of each piece into a file, which outlasts the piece for a later run."""

    def __init__(self, folder: Path, pieces: Pieces, spans: Iterable[Span]) -> None:
        self._folder, self._pieces = folder, pieces
        self._parts: dict[Span, list[Span]] = collections.defaultdict(list)  # by piece
        self._offsets: dict[Span, int] = {}  # of each part, in its piece's file of excerpts
        filled: collections.Counter[Span] = collections.Counter()
        for span in sorted(spans):
            for piece in pieces.covering(span):
                part = span.within(piece)
                self._parts[piece].append(part)
                self._offsets[part] = filled[piece]
                filled[piece] += part.nbytes

    def missing(self) -> list[Span]:
        """The pieces whose excerpts are not on disk, or are damaged there."""
        return [piece for piece in self._parts if not self._is_sound(piece)]

    def take_from(self, piece: Span, path: Path) -> None:
        data = bytearray()
        with path.open("rb") as file:
            for part in self._parts[piece]:
                file.seek(part.start - piece.start)
                data += file.read(part.nbytes)
        replace_file(self._path(piece), bytes(data) + self._seal(piece, bytes(data)))

    def read(self, span: Span) -> bytes | None:
        data = b""
        for piece in self._pieces.covering(span):
            if (part := span.within(piece)) not in self._offsets:
                return None
            with self._path(piece).open("rb") as file:
                file.seek(self._offsets[part])
                data += file.read(part.nbytes)
        return data

    def _path(self, piece: Span) -> Path:
        return note_of(self._folder, piece.file, f"{piece.start}.excerpt")

    def _seal(self, piece: Span, data: bytes) -> bytes:
        """It covers the list of parts too, so a file with any other layout counts as damaged."""
        layout = repr([tuple(part) for part in self._parts[piece]]).encode()
        return zlib.crc32(data, zlib.crc32(b"version 1" + layout)).to_bytes(4, "little")

    def _is_sound(self, piece: Span) -> bool:
        stored = path.read_bytes() if (path := self._path(piece)).exists() else b""
        return stored[-4:] == self._seal(piece, stored[:-4])
