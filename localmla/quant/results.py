"""Keeps slow results on disk, under a key of all that they depend on."""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from localmla.checkpoint.inventory import Entry, Inventory
from localmla.checkpoint.packings.bits import bytes_of
from localmla.checkpoint.reader import WeightSource
from localmla.files import home, plain_files
from localmla.platform.cpu import usable_cores
from localmla.reporting import Reporter
from localmla.sizes import GIB

VERSION = 1
MOST_BYTES = 2 * GIB  # past this, the entries that were used longest ago go
_MOST_THREADS = 8
_ENTRY = re.compile(r"\w+-[0-9a-f]{64}\.(safetensors|\d+\.partial)")


def fingerprint(source: WeightSource, reporter: Reporter) -> str:
    """Of the maths and every weight, wherever they lie and however they are split into files."""

    def digest_of(entry: Entry) -> bytes:
        matrix = source.matrix(entry)
        hashed = hashlib.sha256(repr(tuple(matrix.format)).encode())
        for part in matrix.parts:
            if part is not None:
                hashed.update(bytes_of(part))
        return hashed.digest()

    entries = list(Inventory(source.architecture))
    digest = hashlib.sha256(repr(source.architecture).encode())
    with (
        reporter.task("Reading the original", len(entries)) as advance,
        ThreadPoolExecutor(min(usable_cores(), _MOST_THREADS)) as pool,
    ):
        for matrix_digest in pool.map(digest_of, entries):
            digest.update(matrix_digest)
            advance(1)
    return digest.hexdigest()


def remembered(kind: str, key: object, compute: Callable[[], Tensor], reporter: Reporter) -> Tensor:
    """`key` is anything that JSON takes. A damaged entry is computed again."""
    name = hashlib.sha256(json.dumps(key).encode()).hexdigest()
    path = home() / "cache" / f"results-{VERSION}" / f"{kind}-{name}.safetensors"
    if (result := _read(path)) is None:
        result = compute().cpu().contiguous()
        try:
            _write(path, result)
        except (OSError, SafetensorError) as error:
            reporter.notice(f"A result cannot be kept in {path.parent} ({error}). Going on.")
    return result


def _read(path: Path) -> Tensor | None:
    try:
        with safe_open(path, "pt", backend="pread") as file:
            result: Tensor = file.get_tensor("result")
            notes = file.metadata() or {}
    except (OSError, SafetensorError):
        return None
    if notes.get("sha256") != _checksum(result):
        return None
    with contextlib.suppress(OSError):
        path.touch()
    return result


def _write(path: Path, result: Tensor) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    _make_room(path.parent, MOST_BYTES - result.nbytes)
    partial = path.with_suffix(f".{os.getpid()}.partial")
    try:
        save_file({"result": result}, partial, {"sha256": _checksum(result)})
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _make_room(folder: Path, room: int) -> None:
    entries = (path for name, path in plain_files(folder).items() if _ENTRY.fullmatch(name))
    for path in sorted(entries, key=lambda path: -path.stat().st_mtime):
        if (room := room - path.stat().st_size) < 0:
            path.unlink()


def _checksum(result: Tensor) -> str:
    digest = hashlib.sha256(f"{result.dtype} {list(result.shape)}".encode())
    digest.update(bytes_of(result))
    return digest.hexdigest()
