"""Starts a GGUF file: its header, and then room for the tensors."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, cast

import gguf
import numpy as np

from localmla.checkpoint.gguf.types import BLOCK_SIZES, NUMBERS
from localmla.sizes import round_up

_KINDS = {  # llama.cpp takes each key in one kind only, and counts are unsigned
    bool: gguf.GGUFValueType.BOOL,
    int: gguf.GGUFValueType.UINT32,
    float: gguf.GGUFValueType.FLOAT32,
    str: gguf.GGUFValueType.STRING,
    list: gguf.GGUFValueType.ARRAY,
}
_ALIGNMENT = gguf.GGUF_DEFAULT_ALIGNMENT


class Declared(NamedTuple):
    shape: tuple[int, ...]
    element: str

    @property
    def nbytes(self) -> int:
        weights, block_bytes = BLOCK_SIZES[self.element]
        return math.prod(self.shape) // weights * block_bytes


def start_file(
    path: Path, architecture: str, keys: Mapping[str, Any], tensors: Mapping[str, Declared]
) -> None:
    """The file has its full size, and reads as a model of zeros."""
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in keys.items():
        if isinstance(value, tuple):  # of numbers that need 64 bits
            writer.add_key_value(key, list(value), _KINDS[list], gguf.GGUFValueType.UINT64)
        elif value != []:
            writer.add_key_value(key, value, _KINDS[type(value)])
    for name, tensor in tensors.items():
        number = cast(gguf.GGMLQuantizationType, NUMBERS[tensor.element])  # its list lacks some
        writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), tensor.nbytes, number)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()
    sizes = path.stat().st_size, *(tensor.nbytes for tensor in tensors.values())
    with path.open("r+b") as file:
        file.truncate(sum(round_up(nbytes, _ALIGNMENT) for nbytes in sizes))
