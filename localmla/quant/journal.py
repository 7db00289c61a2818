"""How far a run has come, so that the next can go on from there."""

import contextlib
import json
import zlib
from dataclasses import dataclass, field
from pathlib import Path

from localmla.files import replace_file


@dataclass
class Journal:
    identity: str  # of the source, the recipe and the layout
    errors: dict[str, float] = field(default_factory=dict)  # of every tensor that is on disk
    digests: dict[str, str] = field(default_factory=dict)  # of the tables that MTP may repeat
    calibrated: bool = False
    seals: dict[str, int] = field(default_factory=dict)  # by tensor, from `seal_of`

    @classmethod
    def read(cls, path: Path, identity: str) -> "Journal | None":
        """None if there is none, or it is about other work."""
        with contextlib.suppress(FileNotFoundError, ValueError, TypeError):
            journal = cls(**json.loads(path.read_bytes()))
            if journal.identity == identity:
                return journal
        return None

    def seal_of(self, name: str, checksum: int) -> int:
        """Changes if a tensor's bytes on disk are damaged, or what is noted here about it."""
        return zlib.crc32(repr((self.errors.get(name), self.digests.get(name))).encode(), checksum)

    def write(self, path: Path) -> None:
        replace_file(path, json.dumps(vars(self)).encode())
