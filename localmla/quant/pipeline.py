"""Writes a checkpoint again in the recipe's formats, a shard at a time."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from localmla.chat.files import CHAT_FILES
from localmla.checkpoint.formats import Format
from localmla.checkpoint.inventory import Entry
from localmla.checkpoint.manifest import MANIFEST, Manifest
from localmla.checkpoint.matrix import Matrix
from localmla.checkpoint.reader import Checkpoint
from localmla.errors import ModelError, ResourceError
from localmla.files import check_space, new_folder, sha256
from localmla.quant.compressed import quantization_config, tensors_of
from localmla.quant.recipe import Recipe
from localmla.quant.rounding import quantize
from localmla.reporting import Reporter
from localmla.sizes import GIB, MIB

# A shard is held in RAM until it is written, so small models get small ones.
_SHARD_BYTES = (128 * MIB, 2 * GIB)
_MOST_SHARDS = 32


def write_quantized(
    source: Path,
    out: Path,
    reporter: Reporter,
    repository: str | None,
    revision: str | None,
    recipe: Recipe | None = None,
) -> None:
    checkpoint, recipe = Checkpoint(source), recipe or Recipe()
    recipe.check(checkpoint.architecture)
    formats = {
        entry: recipe.format(checkpoint.architecture, entry, checkpoint.format(entry))
        for entry in _entries(checkpoint)
    }
    sizes = {entry: format.stored_bytes(*entry.shape) for entry, format in formats.items()}
    with new_folder(out, MANIFEST) as folder:
        check_space({folder: sum(sizes.values())})
        _write_shards(checkpoint, formats, sizes, folder, reporter)
        config = {**checkpoint.config.values, "quantization_config": quantization_config(formats)}
        config.pop("auto_map", None)  # it points at code, which is not copied
        _write_json(folder / "config.json", config)
        for path in source.iterdir():
            if path.is_file() and (path.name in CHAT_FILES or path.name.startswith("LICENSE")):
                shutil.copyfile(path, folder / path.name)
        checksums = {path.name: sha256(path) for path in sorted(folder.iterdir())}
        Manifest(recipe.name, repository, revision, checksums).write(folder)


def _entries(checkpoint: Checkpoint) -> list[Entry]:
    entries = list(checkpoint.inventory)
    for layer in checkpoint.prediction_layers:
        entries += checkpoint.inventory.layer(layer)
        for own, main in checkpoint.inventory.prediction_tables(layer).items():
            if own in checkpoint and not _same(checkpoint.matrix(own), checkpoint.matrix(main)):
                entries.append(own)
    return entries


def _same(a: Matrix, b: Matrix) -> bool:
    return a.scales is None and a.format == b.format and torch.equal(a.codes, b.codes)


def _write_shards(
    checkpoint: Checkpoint,
    formats: Mapping[Entry, Format],
    sizes: Mapping[Entry, int],
    folder: Path,
    reporter: Reporter,
) -> None:
    shards, weight_map, total_bytes = _split(sizes), {}, sum(sizes.values())
    with reporter.task("Quantizing", total_bytes) as advance:
        for number, entries in enumerate(shards, 1):
            tensors = {}
            for entry in entries:
                tensors.update(tensors_of(entry, _convert(checkpoint, entry, formats[entry])))
                advance(sizes[entry])
            name = f"model-{number:05}-of-{len(shards):05}.safetensors"
            try:
                save_file(tensors, folder / name, {"format": "pt"})
            except SafetensorError as error:
                raise ResourceError(f"Cannot write {name}: {error}. Is the disk full?") from None
            (folder / name).chmod(folder.stat().st_mode & 0o666)  # it ignores the umask
            weight_map.update(dict.fromkeys(tensors, name))
    index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
    _write_json(folder / "model.safetensors.index.json", index)


def _split(sizes: Mapping[Entry, int]) -> list[list[Entry]]:
    most = min(max(sum(sizes.values()) // _MOST_SHARDS, _SHARD_BYTES[0]), _SHARD_BYTES[1])
    shards: list[list[Entry]] = []
    room = 0
    for entry, nbytes in sizes.items():
        if nbytes > room:
            shards.append([])
            room = most
        shards[-1].append(entry)
        room -= nbytes
    return shards


def _convert(checkpoint: Checkpoint, entry: Entry, format: Format) -> Matrix:
    matrix = checkpoint.matrix(entry)
    if not matrix.format.quantized and not torch.stack(matrix.codes.aminmax()).isfinite().all():
        raise ModelError(f"{entry.name} holds a NaN or infinite weight. Download the model again.")
    return matrix if matrix.format == format else quantize(matrix.expand(), format)


def _write_json(path: Path, document: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(document, indent=2) + "\n", "utf-8")
