"""Tells whether a model's folder still holds what a worker has loaded from it."""

from pathlib import Path

Stamp = frozenset[tuple[str, int, int, int]]
_MODEL_SUFFIXES = (".safetensors", ".gguf", ".json", ".jinja", ".model")


def stamp_of(folder: Path) -> Stamp:
    """Take it before loading, so that a change during the load counts too. No file is read."""
    try:
        files = {path.name: path.stat() for path in folder.iterdir() if _is_model_file(path)}
    except OSError:  # the folder is gone, or going
        return frozenset()
    return frozenset((name, s.st_ino, s.st_size, s.st_ctime_ns) for name, s in files.items())


def _is_model_file(path: Path) -> bool:
    return path.suffix in _MODEL_SUFFIXES and path.is_file()
