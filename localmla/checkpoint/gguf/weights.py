"""Reads the matrices of a GGUF file, each in its own type."""

import functools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from localmla.checkpoint.gguf.file import GgufFile
from localmla.checkpoint.gguf.places import Place, find_places
from localmla.checkpoint.inventory import Entry, Inventory
from localmla.checkpoint.mixers.indexed_gqa import IndexedGroupedAttention
from localmla.checkpoint.ngram_shards import TableShard
from localmla.checkpoint.packings.found import Found
from localmla.checkpoint.packings.recast import row_runs
from localmla.checkpoint.packings.table import damaged
from localmla.checkpoint.runs import Run
from localmla.checkpoint.shards import OpenFile, Span
from localmla.formats.blocks import BLOCKS
from localmla.formats.codecs import codec_of, ggml
from localmla.formats.format import Format
from localmla.formats.matrix import Matrix, is_finite
from localmla.sizes import MIB, ceil_div, round_up

_PIECE_BYTES = 4 * MIB


class GgufWeights:
    def __init__(self, file: GgufFile, inventory: Inventory, has_base: bool) -> None:
        self._places = find_places(file.header, inventory, has_base)
        self._parts = {part.name: OpenFile(part) for part in file.parts}
        self._folder = file.path.parent

    def find_all(self) -> dict[Entry, Found]:
        return {entry: self._find(entry, place) for entry, place in self._places.items()}

    def pieces(self, entry: Entry) -> Iterator[Matrix]:
        """A matrix a few rows at a time. Whole, it would be in memory twice beside its target."""
        place, (rows, columns) = self._places[entry], entry.shape
        (file, start, _), row_bytes = place.span, place.span.nbytes // rows
        step = round_up(ceil_div(_PIECE_BYTES, row_bytes), place.paired_width or 1)
        for first in range(0, rows, step):
            end = min(first + step, rows)
            span = Span(file, start + first * row_bytes, start + end * row_bytes)
            piece = entry._replace(shape=(end - first, columns))
            yield self._matrix(piece, place._replace(span=span))

    def table_shard(self, entry: Entry) -> TableShard:
        place = self._places[entry]
        factor = functools.partial(self._factor, entry, place)
        return TableShard(self._folder, place.span, place.element, factor)

    def _factor(self, entry: Entry, place: Place) -> float:
        factor = float(self._octets(place.factor).view(torch.float32)) if place.factor else 1.0
        if not math.isfinite(factor):
            raise damaged(entry.name, "has a NaN or infinite scale")
        return factor

    def _find(self, entry: Entry, place: Place) -> Found:
        format, spans = place.format(entry), frozenset(filter(None, (place.span, place.factor)))
        read, because = functools.partial(self._matrix, entry, place), place.floats_because(entry)
        found = Found(format, read, spans, kept=format.quantized, floats_because=because)
        if place != Place(format.element, place.span):
            return found
        return found._replace(runs=(Run(place.span, "blocks" if format.block else "codes"),))

    def _matrix(self, entry: Entry, place: Place) -> Matrix:
        if place.form in ("transposed", "taps by lag"):
            turned = entry._replace(shape=entry.shape[::-1])
            weights = self._matrix(turned, place._replace(form="plain")).codes.T
            return Matrix.plain(
                (weights if place.form == "transposed" else weights.flip(0)).contiguous()
            )
        format = place.format(entry)
        rows = self._octets(place.span).view(math.prod(entry.shape[:-1]), -1)
        factor = self._factor(entry, place)
        if format.quantized:
            return _quantized(entry, unpaired(rows, place.paired_width), format, factor)
        weights = _floats(entry, rows, place.element, format, factor).view(entry.shape)
        if place.form == "decay":
            weights = _log_of_negated(entry, weights)
        elif place.offset:
            weights = weights - place.offset
        return Matrix.plain(unpaired(weights, place.paired_width))

    def _octets(self, span: Span) -> Tensor:
        octets = torch.empty(span.nbytes, dtype=torch.uint8)
        self._parts[span.file].fill(span.start, octets.numpy().data)
        return octets


def with_whole_index(found: dict[Entry, Found], inventory: Inventory) -> dict[Entry, Found]:
    """For a folder, which has an indexer's queries and key as one matrix."""
    found = dict(found)
    for layer in range(len(inventory.architecture.layers) + 1):
        spec, entries = inventory.architecture.layer(layer).mixer, inventory.mixer(layer)
        if isinstance(spec, IndexedGroupedAttention) and entries["indexer.q_proj"] in found:
            queries, key = (entries[name] for name in spec.index_heights)
            shape = queries.shape[0] + key.shape[0], key.shape[1]
            whole = Entry(key.name.replace("k_proj", "index_qk_proj"), shape, key.role)
            found[whole] = _stacked_floats(found.pop(queries), found.pop(key))
    return found


def _stacked_floats(upper: Found, lower: Found) -> Found:
    is_plain = upper.format == lower.format and not upper.format.quantized
    format = upper.format if is_plain else Format("bfloat16")

    def read() -> Matrix:
        weights = torch.cat((upper.read().expand(), lower.read().expand()))
        return Matrix.plain(weights.to(getattr(torch, format.element)))

    because = "" if is_plain else "a folder has two of them as one"
    return Found(format, read, upper.spans | lower.spans, floats_because=because)


def _quantized(entry: Entry, rows: Tensor, format: Format, factor: float = 1.0) -> Matrix:
    if not format.block:
        if codec_of(format).has_nan(codes := rows.view(torch.int32)):
            raise damaged(entry.name, "holds a NaN weight")
        return Matrix(codes, torch.full((len(rows), 1), factor), format)
    matrix = Matrix.of_blocks(format.element, rows, factor)
    assert matrix.scales is not None
    if not ggml.has_finite_scales(format.element, matrix.scales):
        raise damaged(entry.name, "has a NaN or infinite scale")
    return matrix


def _floats(entry: Entry, rows: Tensor, element: str, format: Format, factor: float) -> Tensor:
    dtype = getattr(torch, format.element)
    if element == format.element and factor == 1:
        return rows.view(dtype)
    weights = torch.empty(len(rows), entry.shape[-1], dtype=dtype)
    for run in row_runs(*weights.shape):
        if element in BLOCKS:
            piece = _quantized(entry, rows[run], Format.of_blocks(element)).expand()
        else:
            stored = torch.float8_e4m3fn if element == "fp8" else getattr(torch, element)
            piece = rows[run].view(stored).float()
        weights[run] = piece * factor
    if not is_finite(weights):
        raise damaged(entry.name, "holds a NaN or infinite weight")
    return weights


def _log_of_negated(entry: Entry, decays: Tensor) -> Tensor:
    """A decay that was rounded to 0 gets the least logarithm that float32 brings back."""
    if not (decays <= 0).all():
        raise damaged(entry.name, "has a decay that would make the state grow")
    return decays.neg().clamp_(min=torch.finfo(torch.float32).tiny).log_()


def unpaired(rows: Tensor, head_width: int) -> Tensor:
    """llama.cpp puts a head's rows i and i + width / 2, which rotate together, side by side."""
    if not head_width:
        return rows
    pairs = rows.view(-1, head_width // 2, 2, *rows.shape[1:])
    return pairs.transpose(1, 2).reshape(rows.shape)
