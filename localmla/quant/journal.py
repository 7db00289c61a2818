"""How far a run has come, so that the next can go on from there."""

import contextlib
import json
from dataclasses import dataclass, field
from pathlib import Path

from localmla.files import replace_file


@dataclass
class Journal:
    identity: str  # of the source, the recipe and the layout
    errors: dict[str, float] = field(default_factory=dict)  # of every tensor that is on disk
    digests: dict[str, str] = field(default_factory=dict)  # of the tables that MTP may repeat
    calibrated: bool = False

    @classmethod
    def read(cls, path: Path, identity: str) -> "Journal | None":
        """None if there is none, or it is about other work."""
        with contextlib.suppress(FileNotFoundError, ValueError, TypeError):
            journal = cls(**json.loads(path.read_bytes()))
            if journal.identity == identity:
                return journal
        return None

    def write(self, path: Path) -> None:
        replace_file(path, json.dumps(vars(self)).encode())
