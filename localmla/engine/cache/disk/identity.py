"""Everything but the tokens that decides what a page holds."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from localmla.checkpoint.gguf.file import parts_of
from localmla.checkpoint.shards import weight_files
from localmla.checkpoint.sources import kind_of
from localmla.engine.cache.disk.entries import FORMAT_VERSION
from localmla.engine.cache.storage import CacheStorage
from localmla.errors import LocalmlaError


class Stamp(NamedTuple):
    """Tells a model's weights and settings from any others, without reading them.

    No program can change a file and keep its time of change. A manifest's checksums would not do:
    they stay as they are when a file is damaged.
    """

    folder: Path
    files: list[tuple[str, int, int, int, int]]  # none if they cannot be told
    base: Path | None = None

    @classmethod
    def of(cls, folder: Path, base: Path | None = None) -> "Stamp":
        """`folder` may be a GGUF file, and `base` the model whose config overrides that file's."""
        try:
            seen = {path.name: path.stat() for path in _deciding_files(folder)}
            if base:
                seen["base"] = (base / "config.json").stat()
        except (OSError, LocalmlaError):
            return cls(folder, [])
        return cls(
            folder,
            [(name, s.st_size, s.st_ino, s.st_mtime_ns, s.st_ctime_ns) for name, s in seen.items()],
            base,
        )

    @property
    def is_current(self) -> bool:
        return bool(self.files) and self == Stamp.of(self.folder, self.base)


def _deciding_files(model: Path) -> Sequence[Path]:
    if kind_of(model) == "gguf":
        return parts_of(model)
    present = {path.name for path in model.iterdir()}
    names = {name for name in present if name.endswith(("config.json", ".index.json"))}
    return [model / name for name in sorted({*names, *weight_files(present, model.joinpath)})]


def model_key(stamp: Stamp, storage: CacheStorage, kernels_name: str, long_rope: bool) -> bytes:
    """`long_rope` says that the context has switched the model to its other rope factors."""
    facts = {
        "version": FORMAT_VERSION,
        "files": stamp.files,
        "caches": [[c.type, c.rows.shape[1:], c.rows.device.type] for c in storage.paged()],
        "kernels": kernels_name.split()[0],  # without the card or the threads
        "long_rope": long_rope,
    }
    if storage.layout.snapshots:
        paged = (storage.paged(group + 1) for group in range(len(storage.layout.windows)))
        facts["snapshots"] = [storage.layout.windows, [caches[0].type for caches in paged]]
    return hashlib.sha256(json.dumps(facts).encode()).digest()
