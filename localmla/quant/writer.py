"""safetensors shards that are laid out first, and then filled in any order, by any thread."""

import functools
import json
import math
import os
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from localmla.checkpoint.formats import Format, Layout
from localmla.checkpoint.inventory import Entry
from localmla.checkpoint.matrix import Matrix
from localmla.checkpoint.shards import DTYPES
from localmla.quant.compressed import tensors_of
from localmla.sizes import GIB, MIB, round_up

_SHARD_BYTES = (128 * MIB, 2 * GIB)
_MOST_SHARDS = 32  # unless that makes them larger than the above
_STORED_TYPES = {dtype: name for name, (dtype, _) in DTYPES.items()}


class _Part(NamedTuple):
    """One of the tensors that a matrix is stored as."""

    suffix: str  # follows the entry's name
    dtype: str
    shape: tuple[int, ...]

    @property
    def itemsize(self) -> int:
        return DTYPES[self.dtype][1]


class Shard:
    def __init__(self, path: Path, formats: Mapping[Entry, Format]) -> None:
        self.path = path
        self.entries = list(formats)
        parts = [
            (entry.name + part.suffix, part)
            for entry, format in formats.items()
            for part in _parts(entry._replace(name=""), format)
        ]
        self.tensors: dict[str, dict[str, Any]] = {}
        self.data_bytes = 0
        # The format allows no gaps, so the widest types come first, and all stay aligned.
        for name, part in sorted(parts, key=lambda named: -named[1].itemsize):
            span = [self.data_bytes, self.data_bytes + math.prod(part.shape) * part.itemsize]
            self.tensors[name] = {"dtype": part.dtype, "shape": part.shape, "data_offsets": span}
            self.data_bytes = span[1]
        text = json.dumps({"__metadata__": {"format": "pt"}, **self.tensors}, separators=(",", ":"))
        padded = text.ljust(round_up(len(text), 8)).encode()
        self.header = len(padded).to_bytes(8, "little") + padded

    def create(self) -> None:
        """What an earlier run has written stays."""
        self.path.touch()
        self._write([(0, memoryview(self.header))])

    def write(self, entry: Entry, matrix: Matrix) -> None:
        runs = []
        for name, tensor in tensors_of(entry, matrix).items():
            first, end = self.tensors[name]["data_offsets"]
            assert tensor.nbytes == end - first, name
            runs.append((len(self.header) + first, tensor.view(-1).view(torch.uint8).numpy().data))
        self._write(runs)

    def _write(self, runs: Iterable[tuple[int, memoryview]]) -> None:
        with self.path.open("r+b") as file:
            for offset, data in runs:
                file.seek(offset)
                file.write(data)
                # This starts the writing to disk, so that a flush finds little left to wait for.
                os.posix_fadvise(file.fileno(), offset, len(data), os.POSIX_FADV_DONTNEED)


def lay_out(folder: Path, formats: Mapping[Entry, Format], apart: Collection[Entry]) -> list[Shard]:
    """Each entry that is `apart` gets a file of its own, which can be dropped afterwards."""
    sizes = {e: format.stored_bytes(*e.shape) for e, format in formats.items() if e not in apart}
    most = min(max(sum(sizes.values()) // _MOST_SHARDS, _SHARD_BYTES[0]), _SHARD_BYTES[1])
    groups: list[dict[Entry, Format]] = []
    room = 0
    for entry, nbytes in sizes.items():
        if nbytes > room:
            groups.append({})
            room = most
        groups[-1][entry] = formats[entry]
        room -= nbytes
    return [
        Shard(folder / f"model-{number:05}-of-{len(groups):05}.safetensors", group)
        for number, group in enumerate(groups, 1)
    ] + [Shard(folder / f"{entry.name}.safetensors", {entry: formats[entry]}) for entry in apart]


def index_of(shards: Collection[Shard]) -> dict[str, Any]:
    return {
        "metadata": {"total_size": sum(shard.data_bytes for shard in shards)},
        "weight_map": {name: shard.path.name for shard in shards for name in shard.tensors},
    }


@functools.cache
def _parts(nameless: Entry, format: Format) -> list[_Part]:
    """Learnt from a blank matrix, whose memory is never touched."""
    if nameless.role == "vector":
        blank = Matrix.plain(torch.empty(nameless.shape, dtype=getattr(torch, format.element)))
    else:
        layout = Layout(nameless.shape[0], nameless.shape[1], format)
        blank = Matrix.over(torch.empty(layout.nbytes, dtype=torch.uint8), layout)
    return [
        _Part(suffix, _STORED_TYPES[str(tensor.dtype).removeprefix("torch.")], tuple(tensor.shape))
        for suffix, tensor in tensors_of(nameless, blank).items()
    ]
