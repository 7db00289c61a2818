"""The tensor files of a folder, as one table. Nothing in them is ever run."""

import functools
import json
import math
import os
import threading
import weakref
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple

from localmla.checkpoint.quantization import PACKING_FILES
from localmla.checkpoint.settings import MAX_JSON_BYTES, Settings
from localmla.errors import ModelError
from localmla.platform.file_io import read_at
from localmla.sizes import MIB

# In order of preference. Each may come as shards, listed by `NAME.index.json`.
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")

# safetensors' name of a type, then torch's name and the size.
DTYPES = {
    "F64": ("float64", 8),
    "F32": ("float32", 4),
    "F16": ("float16", 2),
    "BF16": ("bfloat16", 2),
    "F8_E4M3": ("float8_e4m3fn", 1),
    "F8_E5M2": ("float8_e5m2", 1),
    "F8_E8M0": ("float8_e8m0fnu", 1),
    "I64": ("int64", 8),
    "I32": ("int32", 4),
    "U32": ("uint32", 4),
    "I16": ("int16", 2),
    "I8": ("int8", 1),
    "U8": ("uint8", 1),
    "BOOL": ("bool", 1),
}
_MAX_NUMBERS = 2**48
_MAPPED_BYTES = 128 * MIB
_LFS_POINTER_BYTES = 1024  # the limit in its specification

Fill = Callable[[int, memoryview], None]  # fills a buffer from an offset of a file


class DamagedError(ModelError):
    """The weights themselves are at fault, so that trying again is of no use."""


class Span(NamedTuple):
    """A run of bytes in one of a model's files."""

    file: str
    start: int = 0
    stop: int = 0

    @property
    def nbytes(self) -> int:
        return self.stop - self.start

    def within(self, other: "Span") -> "Span":
        return Span(self.file, max(self.start, other.start), min(self.stop, other.stop))

    def share(self, number: int, count: int) -> "Span":
        """One of `count` equal parts, such as one expert of a stack."""
        step = self.nbytes // count
        return Span(self.file, self.start + number * step, self.start + (number + 1) * step)


class Stored(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    read: Callable[[Any], Any]  # takes an index such as `...` and gives a tensor, on any thread
    span: Span  # empty in a pickle, where only torch knows the place
    is_verbatim: bool = True  # whether `read` gives the span's bytes, all and in their order


def is_file_name(name: object) -> bool:
    """Whether it can only mean a file of the folder itself, on any system."""
    if not (isinstance(name, str) and name.isprintable()):
        return False
    return name not in ("", ".", "..") and not {"/", "\\"} & set(name) and len(name.encode()) <= 255


def weight_files(present: Collection[str], fetch: Callable[[str], Path]) -> list[str]:
    """Which of the files present hold the weights. `fetch` finds a file by name."""
    for name in WEIGHT_FILES:
        if name in present:
            return [name]
        if (index_name := f"{name}.index.json") in present:
            refuse_lfs_pointer(path := fetch(index_name))
            index = Settings.read(path)
            shards = index.section("weight_map").values.values()
            files = {shard if isinstance(shard, str) else "" for shard in shards}
            if not files or not all(map(is_file_name, files)):
                index.refuse("weight_map", "a map from tensors to files beside it")
            return sorted(files)
    others = [name for name in present if name.endswith(".safetensors") and "/" not in name]
    if len(others) == 1 and any(name in present for name in PACKING_FILES):
        return others  # AutoGPTQ names the file after its settings
    raise ModelError(
        f"There are no weights: localmla reads {' or '.join(WEIGHT_FILES)}, whole or in shards. "
        "Name a model in Hugging Face's layout."
    )


def open_tensors(folder: Path) -> dict[str, Stored]:
    tensors: dict[str, Stored] = {}
    for name in weight_files({path.name for path in folder.iterdir()}, folder.joinpath):
        if not (folder / name).is_file():
            raise ModelError(f"The shard {folder / name} is missing. Download the model again.")
        tensors.update(open_file(folder / name))
    return tensors


def open_file(path: Path) -> dict[str, Stored]:
    refuse_lfs_pointer(path)
    if path.suffix != ".safetensors":
        return _Pickle(path).tensors()
    fill, size, title = OpenFile(path).fill, path.stat().st_size, str(path.resolve())
    return tensors_in(read_header(fill, size, title), fill, size, title, path.name)


class OpenFile:
    """Read without a mapping, which would keep every page in this process's resident memory."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    def fill(self, offset: int, buffer: memoryview) -> None:
        while buffer:
            if not (count := read_at(self._descriptor, buffer, offset)):
                raise _damaged(str(self._path), "it was cut short while it was read")
            offset, buffer = offset + count, buffer[count:]


def refuse_lfs_pointer(path: Path) -> None:
    """A clone made without Git LFS has a few lines of text in place of each large file."""
    if path.is_file() and path.stat().st_size < _LFS_POINTER_BYTES:
        _refuse_lfs_text(path.read_bytes(), str(path))


def _refuse_lfs_text(content: bytes, title: str) -> None:
    if content.startswith(b"version https://git-lfs"):
        raise ModelError(
            f"{title} is a Git LFS pointer, not the file itself. In a clone, run `git lfs install` "
            "and `git lfs pull`. Or let `localmla pull ORG/NAME` download the original."
        )


def read_header(fill: Fill, size: int, title: str) -> bytes:
    """The JSON at the start of a safetensors file of `size` bytes, which may be far away."""
    if size < _LFS_POINTER_BYTES:
        fill(0, memoryview(content := bytearray(size)))
        _refuse_lfs_text(bytes(content), title)
    if size < 8:
        raise _damaged(title, f"it has only {size} bytes")
    fill(0, memoryview(prefix := bytearray(8)))
    if (length := int.from_bytes(prefix, "little")) > min(size - 8, MAX_JSON_BYTES):
        raise _damaged(title, "it is truncated, or no safetensors file")
    fill(8, memoryview(header := bytearray(length)))
    return bytes(header)


def tensors_in(header: bytes, fill: Fill, size: int, title: str, file: str) -> dict[str, Stored]:
    tensors, start, filled = {}, 8 + len(header), 0
    try:
        table = [item for item in json.loads(header).items() if item[0] != "__metadata__"]
        for name, fields in sorted(table, key=lambda item: item[1]["data_offsets"]):
            if fields["dtype"] not in DTYPES:
                raise ModelError(
                    f"{title} holds {name} as {fields['dtype']}, which localmla does not read. "
                    "Start from the maker's original model."
                )
            shape, (dtype, itemsize) = tuple(fields["shape"]), DTYPES[fields["dtype"]]
            if not all(type(side) is int and side >= 0 for side in shape):
                raise ValueError(name)
            if math.prod(filter(None, shape)) > _MAX_NUMBERS:  # an empty one may claim any sides
                raise ValueError(name)
            end = filled + math.prod(shape) * itemsize
            if fields["data_offsets"] != [filled, end]:
                raise ValueError(name)
            read = functools.partial(_read, fill, start + filled, shape, dtype, itemsize)
            tensors[name] = Stored(shape, dtype, read, Span(file, start + filled, start + end))
            filled = end
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        raise _damaged(title, "its header makes no sense") from None
    if size != (promised := start + filled):
        problem = "it is truncated: " if size < promised else ""
        raise _damaged(title, f"{problem}it has {size:,} bytes in place of {promised:,}")
    return tensors


def _read(
    fill: Fill, offset: int, shape: tuple[int, ...], dtype: str, itemsize: int, index: Any
) -> Any:
    """Reads only the run of bytes that the leading indices name, such as one expert of a stack."""
    import torch

    rest = index if isinstance(index, tuple) else (index,)
    while shape and rest and isinstance(rest[0], int):
        offset += range(shape[0])[rest[0]] * math.prod(shape[1:]) * itemsize
        shape, rest = shape[1:], rest[1:]
    if shape and rest and isinstance(rest[0], slice) and rest[0].step in (None, 1):
        rows = range(shape[0])[rest[0]]
        offset += rows.start * math.prod(shape[1:]) * itemsize
        shape, rest = (len(rows), *shape[1:]), (slice(None), *rest[1:])
    tensor = torch.empty(shape, dtype=getattr(torch, dtype))
    if tensor.numel():
        fill(offset, tensor.view(-1).view(torch.uint8).numpy().data)
    return tensor[rest]


def _damaged(title: str, why: str) -> DamagedError:
    return DamagedError(f"{title} is damaged ({why}). Replace it, or download the model again.")


class _Pickle:
    """torch can only map such a file. Mapping it anew now and then lets the read pages go."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with path.open("rb") as file:
            self._mapped = file.read(2) == b"PK"  # a zip file; older ones cannot be mapped
        self._state = self._load()
        self._touched_bytes = 0
        self._lock = threading.Lock()

    def tensors(self) -> dict[str, Stored]:
        return {
            name: Stored(
                tuple(tensor.shape),
                str(tensor.dtype).removeprefix("torch."),
                functools.partial(self._read, name),
                Span(self._path.name),
            )
            for name, tensor in self._state.items()
        }

    def _read(self, name: str, index: Any) -> Any:
        with self._lock:
            if self._mapped and self._touched_bytes > _MAPPED_BYTES:
                self._state, self._touched_bytes = self._load(), 0
            tensor = self._state[name].detach()[index]
            self._touched_bytes += tensor.nbytes
        return tensor

    def _load(self) -> dict[str, Any]:
        import torch

        try:
            state = torch.load(self._path, "cpu", weights_only=True, mmap=self._mapped)
        except Exception:  # damage fails in whichever function it reaches
            state = None
        if not isinstance(state, dict) or not all(
            isinstance(name, str) and torch.is_tensor(tensor) for name, tensor in state.items()
        ):
            raise DamagedError(
                f"{self._path} is damaged or holds more than tensors, and localmla runs no code "
                "from a checkpoint. Download it again, or use a safetensors version."
            )
        return state
