"""The tensor files of a folder, as one table. Nothing in them is ever run."""

import pickle
import zipfile
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from localmla.checkpoint.settings import Settings
from localmla.errors import ModelError

# In order of preference. Each may come as shards, listed by `NAME.index.json`.
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")

_DTYPES = {
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "I64": "int64",
    "I32": "int32",
    "I16": "int16",
    "I8": "int8",
    "U8": "uint8",
}


class Stored(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    read: Callable[[Any], Any]  # takes an index such as `...` and gives a tensor
    file: str = ""  # the name of its shard


def weight_files(present: Collection[str], fetch: Callable[[str], Path]) -> list[str]:
    """Which of the files present hold the weights. `fetch` finds a file by name."""
    for name in WEIGHT_FILES:
        if name in present:
            return [name]
        if (index_name := f"{name}.index.json") in present:
            index = Settings.read(fetch(index_name))
            shards = list(index.section("weight_map").values.values())
            if not shards or any(not isinstance(s, str) or Path(s).name != s for s in shards):
                index.refuse("weight_map", "a map from tensors to files beside it")
            return sorted(set(shards))
    raise ModelError(
        f"There are no weights: localmla reads {' or '.join(WEIGHT_FILES)}, whole or in shards. "
        "Name a model in Hugging Face's layout."
    )


def open_tensors(folder: Path) -> dict[str, Stored]:
    tensors: dict[str, Stored] = {}
    for name in weight_files({path.name for path in folder.iterdir()}, folder.joinpath):
        path = folder / name
        if not path.is_file():
            raise ModelError(f"The shard {path} is missing. Download the model again.")
        reader = _open_safetensors if path.suffix == ".safetensors" else _open_pickle
        tensors.update(reader(path))
    return tensors


def _open_safetensors(path: Path) -> Iterator[tuple[str, Stored]]:
    from safetensors import SafetensorError, safe_open

    try:
        # A mapping would keep every page that was read in this process's resident memory.
        file = safe_open(path, "pt", backend="pread")
        mapped = safe_open(path, "pt")  # for slices, of which pread reads the whole tensor
    except SafetensorError as error:
        raise ModelError(f"{path} is damaged ({error}). Download the model again.") from None

    def stored(name: str) -> Stored:
        view = mapped.get_slice(name)
        dtype = _DTYPES.get(view.get_dtype(), view.get_dtype())
        return Stored(
            tuple(view.get_shape()),
            dtype,
            lambda index: file.get_tensor(name) if index is ... else view[index],
            path.name,
        )

    return ((name, stored(name)) for name in file.offset_keys())


def _open_pickle(path: Path) -> Iterator[tuple[str, Stored]]:
    import torch

    try:
        state = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, LookupError, ValueError):
        state = None
    if not isinstance(state, dict) or not all(map(torch.is_tensor, state.values())):
        raise ModelError(
            f"{path} is damaged or holds more than tensors, and localmla runs no code from a "
            "checkpoint. Download it again, or use a safetensors version."
        )
    for name, tensor in state.items():
        dtype = str(tensor.dtype).removeprefix("torch.")
        yield name, Stored(tuple(tensor.shape), dtype, tensor.detach().__getitem__, path.name)
