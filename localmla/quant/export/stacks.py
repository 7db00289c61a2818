"""The experts of families that transformers takes only as stacks, with a file for each layer."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from localmla.checkpoint.architecture import Architecture
from localmla.checkpoint.inventory import Entry, Inventory
from localmla.checkpoint.ngram_shards import hash_constants
from localmla.checkpoint.packings import fp4
from localmla.checkpoint.packings.bits import bytes_of
from localmla.formats.format import Format
from localmla.formats.matrix import Matrix
from localmla.quant.convert import check_finite
from localmla.quant.writer import TensorFile

MXFP4, BFLOAT16 = Format.of_blocks("mxfp4"), Format("bfloat16")
# By family: the stack of the gates and ups, and that of the downs.
_STACKS = {
    **dict.fromkeys(("gemma4", "gpt_oss"), ("gate_up_proj", "down_proj")),
    "inkling2_loop": ("w13_weight", "w2_weight"),
}
_GROUP = fp4.GROUPS["mxfp4"]


def stacked_entries(inventory: Inventory) -> set[Entry]:
    layers = stacked_layers(inventory.architecture)
    matrices = {entry for n in layers for expert in inventory.experts(n) for entry in expert}
    return matrices.union(*map(inventory.expert_biases, layers), _message_queries(inventory))


def stacked_layers(architecture: Architecture) -> tuple[int, ...]:
    return architecture.moe_layers if architecture.family in _STACKS else ()


def stack_format(architecture: Architecture, stored: Mapping[Entry, Format]) -> Format:
    """gpt-oss's MXFP4 is the one quantized layout of stacks that transformers reads."""
    formats = {format for entry, format in stored.items() if entry.role == "expert"}
    return MXFP4 if architecture.family == "gpt_oss" and formats == {MXFP4} else BFLOAT16


def mxfp4_config() -> dict[str, Any]:
    floats = ("model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens")
    return {"quant_method": "mxfp4", "modules_to_not_convert": [*floats, "lm_head"]}


def write_message_queries(
    folder: Path, inventory: Inventory, read: Callable[[Entry], Matrix]
) -> list[TensorFile]:
    """Inkling's, as two stacks over the layers: those of q and the MLP, and those of k and v."""
    if not (entries := _message_queries(inventory)):
        return []
    queries = torch.stack([read(entry).codes.float() for entry in entries])
    stacks = {
        f"model.middle_cycle_cross_pass_{name}": queries[:, rows].flatten(0, 1)
        for name, rows in {"queries": [0, 3], "kv_queries": [1, 2]}.items()
    }
    return [_written(folder / "model-queries.safetensors", "F32", stacks)]


def write_hash_constants(folder: Path, inventory: Inventory) -> list[TensorFile]:
    """Of an n-gram table. Other engines read them, although they follow from the config."""
    tensors = {name: torch.tensor(numbers) for name, numbers in hash_constants(inventory).items()}
    return [_written(folder / "model-hash.safetensors", "I64", tensors)] if tensors else []


def _written(path: Path, dtype: str, tensors: dict[str, Tensor]) -> TensorFile:
    (file := TensorFile(path, {n: (dtype, tuple(t.shape)) for n, t in tensors.items()})).create()
    file.write_runs((file.span_of(name)[0], memoryview(bytes_of(t))) for name, t in tensors.items())
    return file


def _message_queries(inventory: Inventory) -> list[Entry]:
    summed = map(inventory.summing, range(len(inventory.architecture.layers)))
    return [each["message_queries"] for each in summed if "message_queries" in each]


class Stacks(TensorFile):
    """One layer's."""

    def __init__(self, folder: Path, inventory: Inventory, layer: int, format: Format) -> None:
        self._experts, self._biases = inventory.experts(layer), inventory.expert_biases(layer)
        names, stacks = inventory.architecture.names, _STACKS[inventory.architecture.family]
        self._format, self._interleaved = format, names.interleaved
        self._transposed = names.transposed and format != MXFP4
        self._names = [f"{inventory.block(layer)}.experts.{stack}" for stack in stacks]
        path = folder / f"model-experts-{layer:05}.safetensors"
        super().__init__(path, dict(self._declared()))

    def _declared(self) -> Iterator[tuple[str, tuple[str, tuple[int, ...]]]]:
        count, (width, hidden) = len(self._experts), self._experts[0].gate.shape
        shapes = (2 * width, hidden), (hidden, width)
        for name, (rows, columns) in zip(self._names, shapes, strict=True):
            if self._format == MXFP4:
                yield f"{name}_blocks", ("U8", (count, rows, columns // _GROUP, _GROUP // 2))
                yield f"{name}_scales", ("U8", (count, rows, columns // _GROUP))
            else:
                sides = (columns, rows) if self._transposed else (rows, columns)
                yield name, ("BF16", (count, *sides))
            if self._biases:
                yield f"{name}_bias", ("BF16", (count, rows))

    def fill(self, read: Callable[[Entry], Matrix], advance: Callable[[int], None]) -> None:
        self.create()
        for number, expert in enumerate(self._experts):
            gate, up, down = (self._parts(entry, read(entry)) for entry in expert)
            both = {part: self._joined(gate[part], up[part]) for part in gate}
            for name, parts in zip(self._names, (both, down), strict=True):
                for part, tensor in parts.items():
                    self._put(name + part, tensor.T if self._transposed else tensor, number)
            advance(sum(rows * columns for _, (rows, columns), _ in expert))
        if self._biases:
            gates, ups, downs = (read(entry).codes.bfloat16() for entry in self._biases)
            self._put(f"{self._names[0]}_bias", self._joined(gates.T, ups.T).T)
            self._put(f"{self._names[1]}_bias", downs)

    def _parts(self, entry: Entry, matrix: Matrix) -> dict[str, Tensor]:
        """By what follows the stack's name."""
        if self._format == MXFP4:
            tensors = fp4.tensors_of(matrix)
            return {"_blocks": tensors["weight_packed"], "_scales": tensors["weight_scale"]}
        check_finite(entry, weights := matrix.expand())
        return {"": weights.bfloat16()}

    def _joined(self, gate: Tensor, up: Tensor) -> Tensor:
        return torch.stack((gate, up), int(self._interleaved)).flatten(0, 1)

    def _put(self, name: str, tensor: Tensor, expert: int = 0) -> None:
        data = memoryview(bytes_of(tensor.contiguous()))
        self.write_runs([(self.span_of(name)[0] + expert * len(data), data)])
