"""A model's weights, checked against its config. Every quirk of a checkpoint ends here."""

import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import Protocol

from torch import Tensor

from localmla.checkpoint.architecture import Architecture
from localmla.checkpoint.config import parse_architecture
from localmla.checkpoint.folder import Folder
from localmla.checkpoint.gguf.base import base_config
from localmla.checkpoint.gguf.config import read_gguf_config
from localmla.checkpoint.gguf.file import GgufFile, open_gguf
from localmla.checkpoint.gguf.places import as_stored
from localmla.checkpoint.gguf.weights import GgufWeights, with_whole_index
from localmla.checkpoint.inventory import Entry, Inventory
from localmla.checkpoint.manifest import read_manifest
from localmla.checkpoint.multimodal import text_config, text_tensors
from localmla.checkpoint.ngram_shards import TableShard
from localmla.checkpoint.packings import ggml
from localmla.checkpoint.packings.found import Found, as_floats
from localmla.checkpoint.packings.orders import mark_differing_orders
from localmla.checkpoint.quantization import read_quantization
from localmla.checkpoint.runs import Run, are_whole
from localmla.checkpoint.settings import Settings
from localmla.checkpoint.shards import Span, Stored, open_tensors
from localmla.checkpoint.sources import kind_of
from localmla.formats.format import Format, Layout
from localmla.formats.matrix import Matrix
from localmla.platform.disk import FileIdentity


class WeightSource(Protocol):
    architecture: Architecture
    mtp_layers: range

    def format(self, entry: Entry) -> Format: ...

    def matrix(self, entry: Entry) -> Matrix: ...

    def vector(self, entry: Entry) -> Tensor: ...


class Checkpoint:
    """Opening one fails on a missing, surplus or misshapen tensor.

    Opening reads no tensor data, except column orders, and surplus biases to see that they are 0.
    """

    architecture: Architecture
    files: dict[str, FileIdentity]  # of the weights, by name, as they were when it was opened
    gguf: GgufWeights | None = None  # if its matrices are a GGUF file's, unchanged

    def __init__(
        self,
        path: Path,
        tensors: dict[str, Stored] | None = None,
        base: Path | None = None,
        to_convert: bool = False,
    ) -> None:
        """`path` is a folder or a GGUF file. `open_source` explains the others."""
        self.notices: list[str] = []
        self._table_shards: list[TableShard] = []
        self._hold(self._open(path, tensors, base, to_convert))

    def _open(
        self, path: Path, tensors: dict[str, Stored] | None, base: Path | None, to_convert: bool
    ) -> dict[Entry, Found]:
        if tensors is None and kind_of(path) == "gguf":
            return self._open_gguf(open_gguf(path), base, to_convert)
        return self._open_folder(path, tensors)

    def _open_gguf(self, file: GgufFile, base: Path | None, to_convert: bool) -> dict[Entry, Found]:
        config = base_config(base, file.header) if base else read_gguf_config(file)
        self._describe(base or file.path, config)
        stored = Inventory(as_stored(self.architecture, file.header))
        weights = GgufWeights(file, stored, base is not None)
        self.files = {part.name: FileIdentity.of(part) for part in file.parts}
        found = weights.find_all()
        self._table_shards = [weights.table_shard(e) for e in found if e.role == "table"]
        if not to_convert:
            self.architecture, self.inventory = stored.architecture, stored
            self.gguf = weights
            return found
        formats = {each.format for each in found.values()}
        if expanded := sorted(format.element for format in formats if ggml.is_expanded(format)):
            self.notices.append(
                f"The {', '.join(expanded).upper()} weights of {file.path.name} are expanded to "
                "floats. If they are quantized again, that adds to their error. The file runs as "
                "it is, and the original model is a better source."
            )
        for entry, shard in found.items():
            if entry.role == "table" and shard.format.quantized:  # a folder keeps scales apart
                found[entry] = as_floats(shard, entry.shape[1], "bfloat16", "they are read by rows")
        return ggml.for_a_folder(with_whole_index(found, stored), stored)

    def _open_folder(self, folder: Path, tensors: dict[str, Stored] | None) -> dict[Entry, Found]:
        read_manifest(folder)  # refuses a format that is too new
        config = Settings.read(folder / "config.json")
        self._describe(folder, text_config(config))
        quantization = read_quantization(folder, self.config)
        self.files = {}
        if tensors is None:
            tensors = open_tensors(folder)
            names = {stored.span.file for stored in tensors.values()}
            self.files = {name: FileIdentity.of(folder / name) for name in sorted(names)}
        finder = Folder(folder, text_tensors(config, tensors), self.inventory, quantization)
        found, self._table_shards = finder.find_all(), finder.table_shards
        return found

    def _describe(self, folder: Path, config: Settings) -> None:
        """`folder` is a file where a GGUF file describes itself."""
        self.folder = self.tokenizer_folder = folder
        self.config = config
        self.architecture = parse_architecture(config)
        self.inventory = Inventory(self.architecture)

    def _hold(self, found: dict[Entry, Found]) -> None:
        first = len(self.architecture.layers)
        last = next(n for n in itertools.count(first) if self.inventory.norms(n)[0] not in found)
        for layer in range(last):
            mark_differing_orders(found, self.inventory, layer)
        self.mtp_layers = range(first, last)
        self.notices += _notices(found)
        self._found = found

    def __contains__(self, entry: Entry) -> bool:
        return entry in self._found

    def format(self, entry: Entry) -> Format:
        return self._found[entry].format

    def matrix(self, entry: Entry) -> Matrix:
        return self._found[entry].read()

    def vector(self, entry: Entry) -> Tensor:
        return self.matrix(entry).codes

    def table_shards(self) -> list[TableShard]:
        """Of the n-gram table, if the model has one."""
        return self._table_shards

    def spans_of(self, entry: Entry) -> frozenset[Span]:
        """The bytes of the weight files that `matrix` reads."""
        return self._found[entry].spans

    def runs_of(self, entry: Entry) -> tuple[Run, ...]:
        """Where a matrix lies in `files`. Empty if only `matrix` can make it of them."""
        found = self._found[entry]
        if entry.role == "vector" or any(run.span.file not in self.files for run in found.runs):
            return ()
        layout = Layout(entry.shape[0], entry.shape[1], found.format)
        return found.runs if are_whole(found.runs, layout) else ()

    def keeps_values(self, entry: Entry) -> bool:
        """Whether the entry is quantized already, and kept so unless a scheme is asked for."""
        return self._found[entry].kept


def pieces_of(source: WeightSource, entry: Entry) -> Iterable[Matrix]:
    """A matrix from top to bottom, in as little memory at a time as the source allows."""
    if isinstance(source, Checkpoint) and source.gguf:
        return source.gguf.pieces(entry)
    return [source.matrix(entry)]


def _notices(found: dict[Entry, Found]) -> list[str]:
    names: dict[str, list[str]] = {}
    for entry, matrix in found.items():
        if matrix.floats_because:
            names.setdefault(matrix.floats_because, []).append(entry.name)
    return [
        f"Some quantized weights are read as floats, because {because}: {first}"
        + (f" and {len(others)} more." if others else ".")
        for because, (first, *others) in names.items()
    ]
