"""GGUF files as one table of tensors, read a few rows at a time."""

import math
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import gguf
import numpy as np
import torch
from torch import Tensor

from localmla.checkpoint.settings import Settings
from localmla.checkpoint.shards import DamagedError, Span, Stored
from localmla.checkpoint.sources import gguf_files
from localmla.errors import InputError, ModelError

MAX_PARTS = 1024
MAX_RECORDS = 2**16  # of tensors, and of keys; Kimi K2 has 1,096 tensors
MAX_STRINGS = 2**22  # in a list, such as the vocabulary

_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE)
_FLOATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


def open_gguf(path: Path) -> tuple[Settings, dict[str, Stored]]:
    """The metadata, without its lists, and the tensors.

    A tensor's dtype is a float's or GGUF's name, such as Q4_K. Its `read` takes a slice of rows,
    counted through all its leading axes, and gives their bytes.
    """
    parts = _parts(_only_model(path) if path.is_dir() else path)
    headers = [_read_header(part) for part in parts]
    for number, (part, (metadata, _)) in enumerate(zip(parts, headers, strict=True)):
        count = max(1, metadata.whole("split.count", 1, least=0))  # 0 in parts joined again
        if (found := (metadata.whole("split.no", 0, least=0), count)) != (number, len(parts)):
            raise ModelError(
                f"{part} is part {found[0] + 1} of {count}, but is not named so. Keep the parts "
                "together under their names, which end like -00001-of-00002.gguf."
            )
    return headers[0][0], {name: t for _, tensors in headers for name, t in tensors.items()}


def _only_model(folder: Path) -> Path:
    models = {_PART.sub(r"\1", path.name): path for path in reversed(gguf_files(folder))}
    if len(models) != 1:
        names = ", ".join(sorted(path.name for path in models.values()))
        raise InputError(f"{folder} holds several GGUF models. Name one of its files: {names}.")
    return models.popitem()[1]


def _parts(path: Path) -> list[Path]:
    if not (match := _PART.fullmatch(path.name)):
        return [path]
    stem, count, suffix = match.groups()
    if not 1 <= int(count) <= MAX_PARTS:
        raise ModelError(f"{path} is not one of 1 to {MAX_PARTS} parts. Give it its name back.")
    parts = [path.with_name(f"{stem}-{n + 1:05}-of-{count}{suffix}") for n in range(int(count))]
    if missing := next((part for part in parts if not part.is_file()), None):
        raise ModelError(f"The part {missing} is missing. Download it beside the others.")
    return parts


def _read_header(path: Path) -> tuple[Settings, dict[str, Stored]]:
    try:
        with np.errstate(over="raise"):
            reader = _Reader(path)
        if reader.endianess != gguf.GGUFEndian.LITTLE:
            raise ValueError("it is big-endian")
        values = {name: field.contents() for name, field in reader.fields.items() if field.data}
        return Settings(values, path.name), dict(_tensors(path, reader))
    except (ValueError, LookupError, ArithmeticError, struct.error) as error:
        raise DamagedError(
            f"{path} is cut short, damaged or not a GGUF file that localmla reads ({error}). "
            "Download it again."
        ) from None


def _tensors(path: Path, reader: gguf.GGUFReader) -> Iterator[tuple[str, Stored]]:
    def stored(shape: tuple[int, ...], kind: str, offset: int, nbytes: int) -> Stored:
        count = math.prod(shape[:-1])
        row_bytes = nbytes // count

        def read(rows: slice) -> Tensor:
            start, stop, _ = rows.indices(count)
            # Through the reader's mapping, every page would stay in this process's memory.
            size, skipped = (stop - start) * row_bytes, offset + start * row_bytes
            octets = np.fromfile(path, np.uint8, size, offset=skipped)
            return torch.from_numpy(octets).view(-1, row_bytes)

        span = Span(path.name, offset, offset + nbytes)
        return Stored(shape, _FLOATS.get(kind, kind), read, span)

    for tensor in reader.tensors:
        shape = tuple(reversed(tensor.shape.tolist()))
        kind = tensor.tensor_type.name
        yield tensor.name, stored(shape, kind, tensor.data_offset, tensor.n_bytes)


class _Reader(gguf.GGUFReader):
    """Steps over lists. The library makes arrays of every token, which takes seconds and gigabytes,
    and follows a damaged length without end.
    """

    def _build_fields(self, offs: int, count: int) -> int:
        if max(struct.unpack_from("<QQ", self.data.data, 8)) > MAX_RECORDS:
            raise ValueError(f"it has over {MAX_RECORDS} tensors or keys")
        return super()._build_fields(offs, count)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != gguf.GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        octets = self.data.data
        kind, count = struct.unpack_from("<IQ", octets, orig_offs)
        size = 12
        if kind != gguf.GGUFValueType.STRING:
            size += count * np.dtype(self.gguf_scalar_to_np[cast(Any, kind)]).itemsize
        elif count > MAX_STRINGS:
            raise ValueError(f"it has a list of over {MAX_STRINGS} strings")
        else:
            for _ in range(count):
                size += 8 + struct.unpack_from("<Q", octets, orig_offs + size)[0]
        return size, [], [], [gguf.GGUFValueType.ARRAY]
