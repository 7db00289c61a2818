"""A file is downloaded in pieces, several at once. Each is a hidden file that grows to its size."""

import contextlib
import itertools
import os
import re
import shutil
import threading
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import CancelledError, Future
from pathlib import Path
from typing import Self

from localmla.checkpoint.shards import Span
from localmla.files import plain_files
from localmla.reporting import Advance
from localmla.sizes import MIB, round_up
from localmla.store.hub import CONNECTIONS, Repository
from localmla.store.revisions import note_of
from localmla.store.threads import DaemonPool

# Small enough to keep every connection busy, and large enough for the hub's limit on requests.
PIECE_BYTES = (8 * MIB, 64 * MIB)
_PIECES_IN_A_FILE = 64
_PIECE = re.compile(r"\.(.+)\.(\d+)\.piece")


def cut(file: str, size: int, also_at: Iterable[int] = ()) -> list[Span]:
    least, most = PIECE_BYTES
    step = min(max(least, round_up(size // _PIECES_IN_A_FILE, least)), most)
    offsets = sorted({*range(0, size, step), *(at for at in also_at if at < size), size})
    return [Span(file, start, stop) for start, stop in itertools.pairwise(offsets)]


def path_of(folder: Path, piece: Span) -> Path:
    return note_of(folder, piece.file, f"{piece.start}.piece")


def pieces_in(folder: Path) -> list[Span]:
    """What has arrived, and is not yet used up. A stopped piece counts as far as it got."""
    found = ((_PIECE.fullmatch(name), path) for name, path in plain_files(folder).items())
    return [Span(m[1], int(m[2]), int(m[2]) + path.stat().st_size) for m, path in found if m]


def size_on_disk(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def split(partial: Path, pieces: list[Span]) -> None:
    """Turns the start of a file into its pieces. Working from the end takes no room."""
    with partial.open("r+b") as source:
        for piece in reversed(pieces):
            if piece.start < source.seek(0, os.SEEK_END):
                source.seek(piece.start)
                with path_of(partial.parent, piece).open("wb") as target:
                    shutil.copyfileobj(source, target)
                source.truncate(piece.start)
    partial.unlink()


class Fetcher:
    """Once it is left, none of its threads touches the disk again, though one may still wait."""

    def __init__(
        self, hub: Repository, folder: Path, pieces: Collection[Span], advance: Advance
    ) -> None:
        self._hub, self._folder, self._advance = hub, folder, advance
        later = next((piece for piece in pieces if piece.start), None)
        self.connections = hub.connections_for(later.file) if later else CONNECTIONS
        self._pool = DaemonPool(self.connections)
        self._stopped, self._writing = threading.Event(), threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._writing:
            self._stopped.set()
        self._pool.shutdown()

    def start(self, piece: Span) -> Future[Path]:
        return self._pool.submit(self.fetch, piece)

    def fetch(self, piece: Span, afresh: bool = False) -> Path:
        """Goes on from what is on disk of it, unless that is known to be damaged."""
        path = path_of(self._folder, piece)
        with self._unless_stopped():
            file = path.open("wb" if afresh else "ab")
        with file:
            if (present := file.tell()) > piece.nbytes:
                file.truncate(piece.nbytes)
            for chunk in self._hub.stream(
                piece._replace(start=piece.start + present), self._stopped
            ):
                with self._unless_stopped():
                    file.write(chunk)
                    file.flush()
                    self._advance(len(chunk))
        return path

    @contextlib.contextmanager
    def _unless_stopped(self) -> Iterator[None]:
        with self._writing:
            if self._stopped.is_set():
                raise CancelledError
            yield
