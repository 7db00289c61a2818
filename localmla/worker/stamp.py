"""Tells whether a model's files still hold what a worker has loaded from them."""

from pathlib import Path

from localmla.checkpoint.gguf.file import part_names
from localmla.store.runnable import Runnable

Stamp = frozenset[tuple[str, int, int, int]]
_MODEL_SUFFIXES = (".safetensors", ".gguf", ".json", ".jinja", ".model")


def stamp_of(model: Runnable) -> Stamp:
    """Take it before loading, so that a change during the load counts too. No file is read."""
    try:
        paths = [path for place in (model.path, model.base) if place for path in _files_of(place)]
        files = {str(path): path.stat() for path in paths if path.is_file()}
    except OSError:  # the folder is gone, or going
        return frozenset()
    return frozenset((name, s.st_ino, s.st_size, s.st_ctime_ns) for name, s in files.items())


def bytes_of(stamp: Stamp) -> int:
    return sum(size for _, _, size, _ in stamp)


def _files_of(place: Path) -> list[Path]:
    if place.is_dir():
        return [path for path in place.iterdir() if path.suffix in _MODEL_SUFFIXES]
    return [place, *map(place.with_name, part_names(place.name))]
