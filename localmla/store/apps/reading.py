"""Reads folders that are not ours: within limits, and passing over what cannot be read."""

import collections
import contextlib
import itertools
import json
import os
from pathlib import Path
from typing import Any

from localmla.files import expanded
from localmla.sizes import MIB

MAX_ENTRIES = 20_000  # that are looked at below one folder
MAX_SMALL_FILE_BYTES = MIB


def folder_in(variable: str) -> Path | None:
    text = os.environ.get(variable, "").strip().strip("\"'")
    return expanded(text).absolute() if text else None


def user_cache() -> Path:
    return folder_in("XDG_CACHE_HOME") or expanded("~/.cache")


def entries_of(folder: Path) -> list[os.DirEntry[str]]:
    """By name, without hidden ones."""
    try:
        with os.scandir(folder) as entries:
            first = list(itertools.islice(entries, MAX_ENTRIES))
    except (OSError, ValueError):
        return []
    return sorted((entry for entry in first if entry.name[0] != "."), key=lambda each: each.name)


def files_below(root: Path, depth: int) -> dict[str, Path]:
    """By their paths from the root, which have at most `depth` parts. Links are followed."""
    files, folders, seen = {}, collections.deque([(root, "")]), 0
    while folders and seen < MAX_ENTRIES:
        folder, lead = folders.popleft()
        for entry in entries_of(folder):
            seen += 1
            with contextlib.suppress(OSError):
                if entry.is_file():
                    files[lead + entry.name] = folder / entry.name
                elif entry.is_dir() and lead.count("/") + 1 < depth:
                    folders.append((folder / entry.name, f"{lead}{entry.name}/"))
    return files


def size_of(path: Path) -> int | None:
    """None for anything but a file."""
    with contextlib.suppress(OSError, ValueError):
        return path.stat().st_size if path.is_file() else None
    return None


def small_text(path: Path) -> str | None:
    size = size_of(path)
    if size is not None and size <= MAX_SMALL_FILE_BYTES:
        with contextlib.suppress(OSError, ValueError):
            return path.read_text("utf-8-sig")
    return None


def small_json(path: Path) -> Any:
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(small_text(path) or "")
    return None


def text_in(document: Any, key: str) -> str:
    value = document.get(key) if isinstance(document, dict) else None
    return value if isinstance(value, str) else ""


def list_in(document: Any, key: str) -> list[Any]:
    value = document.get(key) if isinstance(document, dict) else None
    return value if isinstance(value, list) else []
