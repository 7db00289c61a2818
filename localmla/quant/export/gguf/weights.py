"""Fills a GGUF file's tensors, at the places where the reader will look for them."""

import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from localmla.checkpoint.gguf.header import Header
from localmla.checkpoint.gguf.names import Stack
from localmla.checkpoint.gguf.places import Place
from localmla.checkpoint.gguf.weights import unpaired
from localmla.checkpoint.inventory import Entry
from localmla.checkpoint.packings.recast import row_runs
from localmla.checkpoint.reader import Checkpoint
from localmla.errors import ModelError
from localmla.formats.matrix import Matrix
from localmla.platform.file_io import start_writeback
from localmla.quant.convert import Converter, check_finite
from localmla.quant.export.gguf.blocks import Encoded, encode
from localmla.quant.export.gguf.origins import Origin
from localmla.quant.export.gguf.plan import Plan
from localmla.reporting import Reporter

# A change that float32 would lose beside a tensor's largest scale. Granite has some near 1e-22.
_UNSEEN = 2.0**-24


class _Written(NamedTuple):
    factor: float
    scale_change: float
    largest_scale: float


def fill_weights(
    path: Path,
    header: Header,
    places: Mapping[Entry, Place],
    plan: Plan,
    checkpoint: Checkpoint,
    reporter: Reporter,
) -> None:
    def write(entry: Entry) -> _Written:
        origin, place, written = plan.origin(entry), places[entry], _Written(1.0, 0.0, 0.0)
        start = place.span.start
        for octets, factor, change, largest in _pieces(checkpoint.matrix, origin, place):
            if not math.isfinite(change):
                raise ModelError(
                    f"{origin.entry.name} has a scale of {largest:g}, which GGUF's fp16 cannot "
                    "hold. Export the model in the scheme none."
                )
            start += write_at(path, start, octets)
            written = _Written(factor, *map(max, written[1:], (change, largest)))
        assert start == place.span.stop
        return written

    weights = {entry: math.prod(entry.shape) for stack in plan.stacks for entry in stack.entries}
    results = {}
    with (
        Converter(torch.device("cpu")) as converter,
        reporter.task("Exporting", sum(weights.values())) as advance,
    ):
        done = converter.map(write, weights, lambda entry: 2 * weights[entry])
        for entry, written in zip(weights, done, strict=True):
            results[entry] = written
            advance(weights[entry])
    vectors = {stack.name: stack.entries[0] for stack in plan.stacks}
    for name, stack in plan.scaled().items():
        factors = _factors(stack, results)
        if name in vectors:  # Gemma's router has a scale for each expert under this name too
            factors *= checkpoint.vector(vectors[name]).float()
        write_at(path, header.tensors[name].span.start, factors)
    _report_scales(plan, results, reporter)


def write_at(path: Path, offset: int, values: Tensor) -> int:
    """Returns the count of bytes."""
    with path.open("r+b") as file:
        file.seek(offset)
        nbytes = file.write(values.contiguous().numpy().data)
        file.flush()
        start_writeback(file.fileno(), offset, nbytes)
    return nbytes


def _pieces(read: Callable[[Entry], Matrix], origin: Origin, place: Place) -> Iterator[Encoded]:
    matrix, order = read(origin.entry), origin.rows
    if not matrix.format.quantized:
        check_finite(origin.entry, matrix.codes)
    if place.paired_width:
        order = unpaired(torch.arange(matrix.rows), place.paired_width).argsort()
    if origin.entry.role == "vector":
        vector = (matrix if order is None else matrix[order]).expand()
        yield Encoded(_in_form(vector, place).contiguous().view(torch.uint8))
        return
    if origin.transposed_heads and order is not None:
        by_head = matrix[order].expand().unflatten(0, (origin.transposed_heads, -1))
        matrix, order = Matrix.plain(by_head.mT.flatten(0, 1)), None
    for rows in row_runs(matrix.rows if order is None else len(order), matrix.layout.columns):
        piece = encode(matrix[rows if order is None else order[rows]], place.element)
        if (heads := origin.column_heads) is not None:
            by_head = piece.octets.unflatten(1, (len(heads), -1))
            piece = piece._replace(octets=by_head[:, heads].flatten(1))
        yield piece


def _in_form(vector: Tensor, place: Place) -> Tensor:
    if place.element == "int32":
        return vector.int()
    if place.form == "decay":
        return -vector.exp()
    if place.form == "plain":
        return vector + place.offset if place.offset else vector
    return (vector if place.form == "transposed" else vector.flip(0)).T


def _factors(stack: Stack, results: Mapping[Entry, _Written]) -> Tensor:
    """One for each expert, or for the one matrix."""
    factors = torch.tensor([results[entry].factor for entry in stack.entries])
    by_expert = factors.view(math.prod(stack.shape[:-2]), -1)
    if not (by_expert == by_expert[:, :1]).all():
        raise ModelError(
            f"{stack.name} has room for one factor for an expert's gate and up matrix, and this "
            "model's differ. Export it in another scheme, such as int4."
        )
    return by_expert[:, 0]


def _report_scales(plan: Plan, results: Mapping[Entry, _Written], reporter: Reporter) -> None:
    shares = []
    for stack in plan.stacks:
        written = [results[entry] for entry in stack.entries]
        change = max(each.scale_change for each in written)
        if change > _UNSEEN * (largest := max(each.largest_scale for each in written)):
            shares.append(change / largest)
    if shares:
        reporter.notice(
            f"GGUF's scales are fp16, so some were rounded, in {len(shares):,} of "
            f"{len(plan.stacks):,} tensors. None moved by more than {100 * max(shares):.2g}% of "
            "its tensor's largest."
        )
