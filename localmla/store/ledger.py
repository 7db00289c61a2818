"""Holds shards to the hub's SHA-256, though no more than a part of one is ever on disk."""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from localmla.checkpoint.shards import Span
from localmla.platform.sha256 import Sha256
from localmla.quant.job import CorruptFile
from localmla.sizes import MIB
from localmla.store.hub import RemoteFile

_READ_BYTES = 4 * MIB


class Ledger:
    """Every piece goes into its shard's SHA-256 once, in order.

    A piece that is also read at another time, ahead of its turn or by a later run, is tied to
    that one reading by its CRC-32.
    """

    def __init__(self, saved: dict[str, Any], describe: Callable[[str], RemoteFile]) -> None:
        self._describe = describe
        self._hashes = {file: Sha256(notes["sha256"]) for file, notes in saved.items()}
        self._saved = dict(saved)  # its values are replaced and never changed, so `saved` can copy

    @property
    def saved(self) -> dict[str, Any]:
        """For the journal, which thus vouches for tensors and their source in one write."""
        return dict(self._saved)

    def hashed_bytes(self, file: str) -> int:
        return self._hashes[file].nbytes if file in self._hashes else 0

    def unconfirmed(self) -> set[str]:
        """The shards that have been read from, but not to their ends."""
        return {file for file in self._saved if not self._saved[file]["confirmed"]}

    def agrees_with(self, piece: Span, path: Path) -> bool:
        """Whether these are the bytes that were seen before, if any were."""
        seen = self._saved.get(piece.file, {}).get("crc32", {}).get(_key(piece))
        return seen is None or seen == _crc32(path)

    def enter(self, piece: Span, path: Path, in_turn: bool) -> None:
        """Raises if the shard turns out not to be the hub's."""
        file, digest = piece.file, self._hashes.setdefault(piece.file, Sha256())
        notes = self._saved.get(file) or {"sha256": "", "confirmed": False, "crc32": {}}
        if piece.start < digest.nbytes and _key(piece) not in notes["crc32"]:
            raise CorruptFile(file)  # it was cut otherwise then, so nothing ties the two readings
        checksum = _crc32(path, digest if in_turn else None)
        size, sha256 = self._describe(file)
        if digest.nbytes == size and sha256 not in (None, digest.hexdigest()):
            raise CorruptFile(file)
        self._saved[file] = {
            "sha256": digest.saved,
            "confirmed": notes["confirmed"] or digest.nbytes == size,
            "crc32": {**notes["crc32"], _key(piece): checksum},
        }


def _key(piece: Span) -> str:
    return f"{piece.start}-{piece.stop}"


def _crc32(path: Path, digest: Sha256 | None = None) -> int:
    checksum = 0
    with path.open("rb") as file:
        while data := file.read(_READ_BYTES):
            checksum = zlib.crc32(data, checksum)
            if digest:
                digest.update(data)
    return checksum
