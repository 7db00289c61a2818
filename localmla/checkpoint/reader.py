"""A folder's weights, checked against its config. Every quirk of a checkpoint ends here."""

import functools
import itertools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Protocol, cast

import torch
from torch import Tensor

from localmla.checkpoint.architecture import Architecture
from localmla.checkpoint.config import parse_architecture
from localmla.checkpoint.formats import GROUP_SIZES, Element, Format
from localmla.checkpoint.inventory import Entry, Inventory
from localmla.checkpoint.manifest import read_manifest
from localmla.checkpoint.matrix import Matrix
from localmla.checkpoint.settings import Settings
from localmla.checkpoint.shards import Stored, open_tensors
from localmla.errors import ModelError
from localmla.sizes import ceil_div

_FLOATS = ("float32", "float16", "bfloat16")
_ROTARY_TABLE = re.compile(r".*rotary_emb\.(inv_freq|original_inv_freq|cos_cached|sin_cached)")
# Names that the stacks of all experts go by: gate and up together, then down.
_STACKS = (
    ("experts.gate_up_proj", "experts.down_proj"),
    ("input_linear.weight", "output_linear.weight"),
)


class WeightSource(Protocol):
    architecture: Architecture

    def format(self, entry: Entry) -> Format: ...

    def matrix(self, entry: Entry) -> Matrix: ...

    def vector(self, entry: Entry) -> Tensor: ...


class _Found(NamedTuple):
    format: Format
    read: Callable[[], Matrix]


class Checkpoint:
    """Opening one reads headers only, and fails on a missing, surplus or misshapen tensor."""

    def __init__(self, folder: Path) -> None:
        read_manifest(folder)
        self.folder = folder
        self.config = Settings.read(folder / "config.json")
        self.architecture = parse_architecture(self.config)
        self.inventory = Inventory(self.architecture)
        self._unclaimed = open_tensors(folder)
        self._found: dict[str, _Found] = {}
        self.prediction_layers = self._prediction_layers()
        self._rename_in_memory_names()
        for entry in self.inventory.outer():
            self._find(entry)
        for layer in range(self.prediction_layers.stop):
            self._unstack_experts(layer)
            for entry in self.inventory.layer(layer):
                self._find(entry)
        for layer in self.prediction_layers:
            for entry in self.inventory.prediction_tables(layer):
                if {f"{entry.name}.weight", f"{entry.name}.weight_packed"} & self._unclaimed.keys():
                    self._find(entry)
        self._refuse_surplus()

    def __contains__(self, entry: Entry) -> bool:
        return entry.name in self._found

    def format(self, entry: Entry) -> Format:
        return self._found[entry.name].format

    def matrix(self, entry: Entry) -> Matrix:
        return self._found[entry.name].read()

    def vector(self, entry: Entry) -> Tensor:
        return self.matrix(entry).codes

    def _prediction_layers(self) -> range:
        # The config's count of MTP layers is often wrong; their tensors are not.
        first = self.architecture.layers
        for layer in itertools.count(first):
            name = f"model.layers.{layer}.eh_proj.weight"
            if name not in self._unclaimed and f"{name}_packed" not in self._unclaimed:
                break
        return range(first, layer)

    def _rename_in_memory_names(self) -> None:
        """Accept the names that transformers' `state_dict()` gives."""
        names = self.architecture.names

        def on_disk(name: str) -> str:
            name = name.replace(".mlp.", f".{names.block}.")
            return name.replace(".router.weight", f".{names.router}.weight")

        self._unclaimed = {on_disk(name): stored for name, stored in self._unclaimed.items()}

    def _unstack_experts(self, layer: int) -> None:
        block = self.inventory.block(layer)
        stacks = next((s for s in _STACKS if f"{block}.{s[0]}" in self._unclaimed), None)
        if not stacks or not (experts := self.inventory.experts(layer)):
            return
        width, hidden = experts[0].gate.shape
        gate_up = self._claim(f"{block}.{stacks[0]}", (len(experts), 2 * width, hidden), _FLOATS)
        down = self._claim(f"{block}.{stacks[1]}", (len(experts), hidden, width), _FLOATS)
        parts = ((gate_up, slice(width)), (gate_up, slice(width, None)), (down, slice(None)))
        for number, expert in enumerate(experts):
            for entry, (stack, rows) in zip(expert, parts, strict=True):
                read = functools.partial(_read_part, stack, (number, rows))
                self._unclaimed[f"{entry.name}.weight"] = Stored(entry.shape, stack.dtype, read)

    def _find(self, entry: Entry) -> None:
        name = entry.name if entry.role == "vector" else f"{entry.name}.weight"
        if f"{name}_packed" in self._unclaimed and entry.role not in ("vector", "router"):
            found = self._find_packed(name, *entry.shape)
        elif f"{name}_scale_inv" in self._unclaimed and entry.role != "vector":
            found = self._find_fp8(name, *entry.shape)
        else:
            stored = self._claim(name, entry.shape, _FLOATS)
            format = Format(cast(Element, stored.dtype))
            found = _Found(format, lambda: Matrix(stored.read(...), None, format))
        self._found[entry.name] = found

    def _find_packed(self, name: str, rows: int, columns: int) -> _Found:
        words = self._unclaimed[f"{name}_packed"].shape[-1:]
        bits = 8 if words == (columns // 4,) else 4
        groups = self._unclaimed.get(f"{name}_scale", Stored((), "", id)).shape[-1:]
        sizes = [size for size in GROUP_SIZES if columns % size == 0]
        if not sizes:
            raise ModelError(f"{name} is packed, but its {columns} columns make no groups of 32.")
        group = next((size for size in sizes if groups == (columns // size,)), sizes[0])
        codes = self._claim(f"{name}_packed", (rows, columns * bits // 32), ("int32",))
        scales = self._claim(f"{name}_scale", (rows, columns // group), ("bfloat16",))
        self._unclaimed.pop(f"{name}_shape", None)
        format = Format("int8" if bits == 8 else "int4", group)
        return _Found(format, lambda: Matrix(codes.read(...), scales.read(...), format))

    def _find_fp8(self, name: str, rows: int, columns: int) -> _Found:
        quantization = self.config.section("quantization_config")
        block = quantization.over({"weight_block_size": [128, 128]}).numbers("weight_block_size", 2)
        tall, wide = (max(1, int(side)) for side in block)
        codes = self._claim(name, (rows, columns), ("float8_e4m3fn",))
        grid = (ceil_div(rows, tall), ceil_div(columns, wide))
        scales = self._claim(f"{name}_scale_inv", grid, _FLOATS)

        def read() -> Matrix:
            by_column = scales.read(...).float()[:, torch.arange(columns) // wide]
            weights = codes.read(...).float()
            for band, scale in zip(weights.split(tall), by_column, strict=True):
                band *= scale
            return Matrix.plain(weights.bfloat16())

        return _Found(Format("bfloat16"), read)

    def _claim(self, name: str, shape: tuple[int, ...], dtypes: tuple[str, ...]) -> Stored:
        stored = self._unclaimed.pop(name, None)
        if stored is None:
            problem = "is missing"
        elif stored.shape != shape:
            problem = f"has the shape {list(stored.shape)}, where the config implies {list(shape)}"
        elif stored.dtype not in dtypes:
            problem = f"is {stored.dtype}, where localmla reads {' or '.join(dtypes)}"
        else:
            return stored
        raise self._mismatch(f"the tensor {name} {problem}")

    def _refuse_surplus(self) -> None:
        if surplus := sorted(self._surplus()):
            more = f" (and {len(surplus) - 1} more)" if len(surplus) > 1 else ""
            raise self._mismatch(f"the tensor {surplus[0]}{more} has no place in this model")

    def _surplus(self) -> Iterator[str]:
        for name, stored in self._unclaimed.items():
            head_copy = self.architecture.tied_head and name == "lm_head.weight"
            zero_bias = name.endswith(".bias") and not stored.read(...).any()
            if not (head_copy or zero_bias or _ROTARY_TABLE.fullmatch(name)):
                yield name

    def _mismatch(self, problem: str) -> ModelError:
        return ModelError(
            f"In {self.folder}, {problem}. Check that config.json and the weights belong together, "
            "or start from the maker's original model."
        )


def _read_part(stack: Stored, part: Any, _index: Any) -> Any:
    return stack.read(part)
