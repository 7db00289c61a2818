"""A GGUF model on disk, whole or split into parts."""

import functools
import re
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import NamedTuple

from localmla.checkpoint.gguf.dialects import standardized
from localmla.checkpoint.gguf.header import MAGIC, Header, read_header, read_leading_metadata
from localmla.checkpoint.shards import DamagedError, OpenFile, refuse_lfs_pointer
from localmla.errors import InputError, ModelError

MAX_PARTS = 1024

_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})((?:\.\w+)?)", re.DOTALL)
_NOT_MODELS = re.compile(r"(^|[-_.])(mmproj|imatrix)([-_.]|$)", re.IGNORECASE)


class GgufFile(NamedTuple):
    parts: tuple[Path, ...]
    header: Header  # the first part's metadata, and the tensors of all

    @property
    def path(self) -> Path:
        return self.parts[0]


def is_gguf(path: Path) -> bool:
    """Goes by the first bytes: Ollama's files have no suffix."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def gguf_files(folder: Path) -> list[Path]:
    paths = (path for path in folder.glob("[!.]*") if path.suffix.lower() == ".gguf")
    return sorted(path for path in paths if path.is_file())


def open_gguf(path: Path) -> GgufFile:
    """`path` is the file, any of its parts, or a folder with one model. Only headers are read."""
    parts = parts_of(path)
    return _open_parts(parts, tuple(map(_signature, parts)))


def parts_of(path: Path) -> tuple[Path, ...]:
    """By their names, as llama.cpp finds them."""
    path = _only_model(path) if path.is_dir() else path
    parts = tuple(map(path.with_name, part_names(path.name)))
    missing = [part for part in parts if not part.is_file()]
    if missing and len(parts) > 1:
        if path.is_file() and _part_number(_header_of(path)) == (0, 1):
            return (path,)  # joined again, under the name of a part
        raise ModelError(f"The part {missing[0]} is missing. Download it beside the others.")
    if missing:
        raise ModelError(f"There is no file {missing[0]}. Check the name.")
    return parts


def part_names(name: str) -> list[str]:
    """Of all the parts, given the name of any."""
    if not (match := _PART.fullmatch(name)) or not 1 <= int(match[2]) <= MAX_PARTS:
        return [name]
    stem, count, suffix = match.groups()
    return [f"{stem}-{number + 1:05}-of-{count}{suffix}" for number in range(int(count))]


def join_parts(headers: Sequence[Header]) -> Header:
    """Checks that these are all the parts of one model, in order."""
    for place, header in enumerate(headers):
        number, count = _part_number(header)
        if (number, count) != (place, len(headers)):
            raise ModelError(
                f"{header.metadata.origin} is part {number + 1} of {count}, but is not named so. "
                "Keep the parts together under their names, which end like -00001-of-00002.gguf."
            )
    metadata = headers[0].metadata
    tensors = {name: tensor for header in headers for name, tensor in header.tensors.items()}
    listed = sum(len(header.tensors) for header in headers)
    if len(headers) > 1 and {listed, metadata.whole("split.tensors.count", listed)} != {
        len(tensors)
    }:
        raise DamagedError(
            f"The parts of {metadata.origin} do not belong together. Download them all again."
        )
    return standardized(Header(metadata, tensors))


def _part_number(header: Header) -> tuple[int, int]:
    """Counted from 0, and then the count of parts, which is 0 in a file that was joined again."""
    number, count = (header.metadata.whole(f"split.{key}", 0, least=0) for key in ("no", "count"))
    return number, max(1, count)


def _only_model(folder: Path) -> Path:
    files = gguf_files(folder)
    models = [path for path in files if not _is_companion(path)] or files
    firsts = {part_names(path.name)[0]: path for path in reversed(models)}
    if not firsts:
        raise ModelError(f"{folder} holds no GGUF file. Name a model's file or folder.")
    if len(firsts) > 1:
        names = ", ".join(sorted(firsts))
        raise InputError(f"{folder} holds several GGUF models. Name one of its files: {names}.")
    return firsts.popitem()[1]


def _is_companion(path: Path) -> bool:
    """A model may be named for the importance matrix that made it, so its header decides."""
    if not _NOT_MODELS.search(path.name):
        return False
    try:
        metadata = read_leading_metadata(OpenFile(path).fill, path.stat().st_size, str(path))
    except ModelError:
        return True
    is_projector = metadata.values.get("general.architecture") == "clip"
    return is_projector or metadata.values.get("general.type", "model") != "model"


def _signature(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_size, status.st_dev, status.st_ino, status.st_mtime_ns, status.st_ctime_ns


@functools.lru_cache(maxsize=4)
def _open_parts(parts: tuple[Path, ...], signatures: Hashable) -> GgufFile:
    """Remembered while the files stay the same: config, weights and tokenizer each ask for it."""
    return GgufFile(parts, join_parts([_header_of(part) for part in parts]))


def _header_of(path: Path) -> Header:
    refuse_lfs_pointer(path)
    return read_header(OpenFile(path).fill, path.stat().st_size, str(path), path.name)
