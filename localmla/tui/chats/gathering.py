"""The files that a typed name, folder or pattern means, and the names that a start may become."""

import fnmatch
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from localmla.errors import InputError
from localmla.files import in_short
from localmla.tui.chats.attachments import (
    MAX_BYTES,
    MAX_FILES,
    Attachment,
    read_attachment,
    typed_path,
)

MAX_ENTRIES = 20_000  # that are looked at for one folder or pattern
_WILDCARD = re.compile(r"[*?\[]")
_MADE_BY_TOOLS = ("__pycache__", "node_modules")
_NARROW_IT = "Name a smaller folder, or a pattern such as src/**/*.py."


class Gathered(NamedTuple):
    attachments: list[Attachment]
    left_out: list[str]  # the names of files that are no text, empty, too large or unreadable


def is_many(text: str) -> bool:
    """A file whose own name has brackets or a star is that file."""
    path = typed_path(text)
    if os.path.lexists(path):
        return bool(text.strip()) and os.path.isdir(path)  # noqa: PTH112  it never raises
    return bool(_WILDCARD.search(str(path)))


def gather(text: str) -> Gathered:
    if not is_many(text):
        return Gathered([read_attachment(typed_path(text))], [])
    attachments, left_out, characters = [], [], 0
    for name, path in matching_files(text).items():
        try:
            attachments.append(read_attachment(path, name))
        except InputError:
            left_out.append(name)
            continue
        characters += len(attachments[-1].content)
        if len(attachments) > MAX_FILES:
            raise InputError(f"That is over {MAX_FILES} text files. {_NARROW_IT}")
        if characters > MAX_BYTES:
            raise InputError(f"That is over {MAX_BYTES // 2**20} MiB of text. {_NARROW_IT}")
    if not attachments:
        others = f", only {in_short(left_out)}" if left_out else ""
        raise InputError(f"There is no text file in {text.strip()}{others}. Name another.")
    return Gathered(attachments, left_out)


def matching_files(text: str) -> dict[str, Path]:
    """By the name that the model sees: the path from the last folder that was spelt out."""
    path = typed_path(text)
    root, pattern = path, ["**"]
    if not os.path.lexists(path):
        # The longest start that exists is no pattern, even if a folder's name has brackets.
        root = next((each for each in path.parents if os.path.lexists(each)), Path())
        pattern = list(path.relative_to(root).parts)
    shown = Path(root.name if root.name != ".." else "")
    found = sorted(set(_Walk().files(root, pattern)))
    return {str(shown / each.relative_to(root)): each for each in found}


def completions(text: str) -> list[str]:
    """What the last part of the path may become. A folder ends in a slash."""
    folder, slash, start = text.rpartition("/")
    try:
        with os.scandir(typed_path(folder + slash) if slash else Path()) as entries:
            names = [e.name + "/" * e.is_dir() for e in entries if e.name.startswith(start)]
    except (OSError, ValueError):
        return []
    return sorted(name for name in names if name.isprintable() and (start or name[0] != "."))


class _Walk:
    """`glob` would follow links in circles, and look at a whole disk for `/**`."""

    def __init__(self) -> None:
        self._listed: dict[Path, list[os.DirEntry[str]]] = {}
        self._seen: set[tuple[Path, int]] = set()
        self._entries = 0

    def files(self, root: Path, parts: list[str]) -> Iterator[Path]:
        """As in a shell, a wildcard takes no hidden name. Nor does it take a link."""
        parts = [*parts, "*"] if parts[-1] == "**" else parts
        waiting = [(root, 0)]
        while waiting:
            if (step := waiting.pop()) in self._seen:
                continue
            self._seen.add(step)
            folder, depth = step
            part, is_last = parts[depth], depth == len(parts) - 1
            if part == "**":
                waiting.append((folder, depth + 1))
            for entry in self._matching(folder, part):
                if is_last and entry.is_file():
                    yield folder / entry.name
                elif not is_last and entry.is_dir() and not (part == "**" and _is_built(entry)):
                    waiting.append((folder / entry.name, depth + (part != "**")))

    def _matching(self, folder: Path, part: str) -> Iterator[os.DirEntry[str]]:
        for entry in self._list(folder):
            is_hidden = entry.name.startswith(".") and not part.startswith(".")
            if entry.name == part or (
                fnmatch.fnmatchcase(entry.name, part) and not (is_hidden or entry.is_symlink())
            ):
                yield entry

    def _list(self, folder: Path) -> list[os.DirEntry[str]]:
        if folder not in self._listed:
            self._listed[folder] = found = []
            try:
                with os.scandir(folder) as entries:
                    for entry in entries:
                        found.append(entry)
                        if self._entries + len(found) > MAX_ENTRIES:
                            break
            except (OSError, ValueError):
                pass  # as in a shell, a folder that cannot be read has no matches
            self._entries += len(found)
            if self._entries > MAX_ENTRIES:
                raise InputError(f"That has over {MAX_ENTRIES:,} names to look at. {_NARROW_IT}")
        return self._listed[folder]


def _is_built(folder: os.DirEntry[str]) -> bool:
    """Whether a package manager or Python has filled it."""
    return folder.name in _MADE_BY_TOOLS or os.path.lexists(Path(folder.path, "pyvenv.cfg"))
