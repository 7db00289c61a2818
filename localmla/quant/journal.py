"""How far a run has come, so that the next can go on from there."""

import contextlib
import json
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from localmla.files import replace_file

VERSION = 2  # version 1 has no number, no checksum and no `source_checks`


@dataclass
class Journal:
    identity: str  # of the source, the recipe and the layout
    errors: dict[str, float] = field(default_factory=dict)  # of every tensor that is on disk
    digests: dict[str, str] = field(default_factory=dict)  # of the tables that MTP may repeat
    calibrated: bool = False
    seals: dict[str, int] = field(default_factory=dict)  # by tensor, from `seal_of`
    source_checks: dict[str, Any] = field(default_factory=dict)  # by file, from `Feed.checks`

    @classmethod
    def read(cls, path: Path, identity: str) -> "Journal | None":
        """None if there is none, or it is damaged, or about other work."""
        with contextlib.suppress(FileNotFoundError, ValueError, TypeError):
            fields = dict(json.loads(path.read_bytes()))
            mark = fields.pop("version", 1), fields.pop("crc32", None)
            if (
                mark in ((1, None), (VERSION, _crc32(fields)))
                and fields.get("identity") == identity
            ):
                return cls(**fields)
        return None

    def seal_of(self, name: str, checksum: int) -> int:
        """Changes if a tensor's bytes on disk are damaged, or what is noted here about it."""
        return zlib.crc32(repr((self.errors.get(name), self.digests.get(name))).encode(), checksum)

    def write(self, path: Path) -> None:
        document = {"version": VERSION, "crc32": _crc32(vars(self)), **vars(self)}
        replace_file(path, json.dumps(document).encode())


def _crc32(fields: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(fields).encode())
