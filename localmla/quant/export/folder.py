"""Writes an export, a matrix at a time."""

import collections
import functools
import math
from collections.abc import Callable, Mapping
from pathlib import Path

import torch

from localmla.checkpoint.config import parse_architecture
from localmla.checkpoint.inventory import Entry, Inventory
from localmla.checkpoint.multimodal import as_deepseek_v4
from localmla.checkpoint.packings import fp4, trellis
from localmla.checkpoint.packings.recast import recast, row_runs
from localmla.checkpoint.reader import Checkpoint
from localmla.checkpoint.settings import Settings
from localmla.errors import ModelError
from localmla.files import check_space
from localmla.formats.format import Format
from localmla.formats.matrix import Matrix
from localmla.quant import extras
from localmla.quant.convert import Converter, check_finite
from localmla.quant.export import EXPORT_MARK, EXPORT_VERSION, WIDENED
from localmla.quant.export.formats import (
    export_formats,
    keeps_levels,
    quantization_config,
    stored_name,
)
from localmla.quant.export.model import Origin, export_config, origins
from localmla.quant.export.stacks import (
    MXFP4,
    Stacks,
    mxfp4_config,
    stack_format,
    stacked_entries,
    stacked_layers,
    write_hash_constants,
    write_message_queries,
)
from localmla.quant.export.tokenizer import write_chat_files
from localmla.quant.staging import new_folder
from localmla.quant.summary import describe
from localmla.quant.writer import Shard, lay_out, write_index
from localmla.reporting import Reporter

_EXPANDED = (
    "transformers takes this family's experts only as floats, or gpt-oss's in MXFP4. They are "
    "expanded to bf16, so the export is as large as an original in bf16."
)


def write_export(source: Path, out: Path, reporter: Reporter, base: Path | None = None) -> None:
    """`source` is a folder, or a GGUF file, whose config and tokenizer a `base` may replace."""
    checkpoint = Checkpoint(source, base=base, to_convert=True)
    if checkpoint.architecture.family == "glm5_next":
        raise ModelError(
            "Other engines load this family only with its vision tower, which localmla does not "
            "keep. Export it as GGUF: give --out a name that ends in .gguf."
        )
    config = export_config(checkpoint.config)
    inventory = Inventory(parse_architecture(Settings(config, "config.json")))
    origin_of = origins(checkpoint.inventory, inventory)
    stored = {entry: checkpoint.format(origin.entry) for entry, origin in origin_of.items()}
    widened = {entry: trellis.plain_format(f) for entry, f in stored.items() if f.has_trellis}
    stored |= widened
    in_stacks, stacks_are = stacked_entries(inventory), stack_format(inventory.architecture, stored)
    formats = {
        e: f for e, f in export_formats(stored, bool(in_stacks)).items() if e not in in_stacks
    }
    layers = stacked_layers(inventory.architecture)
    with new_folder(out, "config.json", reporter) as folder:
        shards = lay_out(folder, formats, (), _naming(inventory))
        stacks = [Stacks(folder, inventory, layer, stacks_are) for layer in layers]
        check_space((folder, sum(file.data_bytes for file in (*shards, *stacks))))
        write_chat_files(checkpoint.tokenizer_folder, folder)
        for notice in [*checkpoint.notices, *_notices(stored, formats)]:
            reporter.notice(notice)
        if widened:
            reporter.notice(WIDENED)
        if stacks_are != MXFP4 and any(stored[entry].quantized for entry in in_stacks):
            reporter.notice(_EXPANDED)
        _fill(shards, formats, origin_of, checkpoint, reporter)
        _fill_stacks(stacks, in_stacks, checkpoint, reporter)
        queries = write_message_queries(folder, inventory, checkpoint.matrix)
        write_index([*shards, *stacks, *queries, *write_hash_constants(folder, inventory)], folder)
        extras.copy_licences([source], folder)
        quantization = mxfp4_config() if stacks_are == MXFP4 else quantization_config(formats)
        extras.write_config({**config, EXPORT_MARK: EXPORT_VERSION}, quantization, folder)


def _naming(inventory: Inventory) -> Callable[[str, Format], str]:
    if inventory.architecture.family == "deepseek_v4":
        return lambda name, format: as_deepseek_v4(stored_name(name, format))
    return stored_name


def _notices(stored: Mapping[Entry, Format], formats: Mapping[Entry, Format]) -> list[str]:
    rounded_again = collections.Counter(
        (describe(stored[entry]), describe(format))
        for entry, format in formats.items()
        if format.quantized and not keeps_levels(stored[entry], format)
    )
    return [
        f"{count} matrices are stored as {old}, which not every engine takes here. They are "
        f"rounded to {new}, which adds a little to their error."
        for (old, new), count in rounded_again.items()
    ]


def _fill(
    shards: list[Shard],
    formats: Mapping[Entry, Format],
    origin_of: Mapping[Entry, Origin],
    checkpoint: Checkpoint,
    reporter: Reporter,
) -> None:
    shard_of = {entry: shard for shard in shards for entry in shard.entries}
    weights = {entry: math.prod(entry.shape) for entry in formats}
    for shard in shards:
        shard.create()

    def write(entry: Entry) -> int:
        origin, format = origin_of[entry], formats[entry]
        matrix = checkpoint.matrix(origin.entry)
        if matrix.format.has_trellis and format.quantized:
            matrix = trellis.as_plain(matrix)
        put = functools.partial(shard_of[entry].write, entry)
        if not format.quantized and (matrix.format.quantized or origin.gain != 1):
            _put_floats(origin, matrix, format, put)
        elif matrix.format.block and keeps_levels(matrix.format, format):
            for rows in row_runs(*entry.shape):
                put(fp4.as_int8(matrix[rows]), rows.start)
        else:
            carried = recast(matrix, format) if keeps_levels(matrix.format, format) else matrix
            converter.convert(origin.entry, carried, format, put)
        return weights[entry]

    with (
        Converter(torch.device("cpu")) as converter,
        reporter.task("Exporting", sum(weights.values())) as advance,
    ):
        for count in converter.map(write, formats, lambda entry: 2 * weights[entry]):
            advance(count)


def _fill_stacks(
    stacks: list[Stacks], entries: set[Entry], checkpoint: Checkpoint, reporter: Reporter
) -> None:
    if stacks:
        weights = sum(math.prod(entry.shape) for entry in entries if entry.role == "expert")
        with reporter.task("Exporting experts", weights) as advance:
            for layer in stacks:
                layer.fill(checkpoint.matrix, advance)


def _put_floats(
    origin: Origin, matrix: Matrix, format: Format, put: Callable[[Matrix, int], None]
) -> None:
    for rows in row_runs(*matrix.layout[:2]):
        weights = matrix[rows].expand() * origin.gain
        check_finite(origin.entry, weights)
        put(Matrix.plain(weights.to(getattr(torch, format.element))), rows.start)
