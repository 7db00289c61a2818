"""Checks the files of Ollama and the hub's cache, which are named by their SHA-256."""

import re
from pathlib import Path

from localmla.checkpoint.gguf.file import parts_of
from localmla.errors import ModelError
from localmla.files import sha256
from localmla.reporting import Reporter

_BLOB = re.compile(r"(?:sha256-)?([0-9a-f]{64})")


def problems_in_blobs(model: Path, reporter: Reporter) -> dict[str, str]:
    """`changed`, by file name."""
    files = sorted(filter(Path.is_file, model.iterdir())) if model.is_dir() else parts_of(model)
    checksums = {path: m[1] for path in files if (m := _BLOB.fullmatch(path.resolve().name))}
    if not checksums:
        raise ModelError(
            f"{model} has no checksum here. Compare its `sha256sum` with the published one."
        )
    problems = {}
    with reporter.task("Checking", sum(path.stat().st_size for path in checksums)) as advance:
        for path, checksum in checksums.items():
            if sha256(path) != checksum:
                problems[path.name] = "changed"
            advance(path.stat().st_size)
    return problems
