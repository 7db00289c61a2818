"""Reads back the part of a model that is written already, so that a walk can follow the work."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from localmla.checkpoint.architecture import Architecture
from localmla.checkpoint.inventory import HASH_TABLE, Entry, Inventory
from localmla.checkpoint.modules import Modules
from localmla.checkpoint.ngram_shards import TableShard, claim_shards
from localmla.checkpoint.packings.table import Table
from localmla.checkpoint.quantization import parse_quantization
from localmla.checkpoint.settings import Settings
from localmla.checkpoint.shards import OpenFile, Stored, tensors_in
from localmla.formats.format import Format, Layout
from localmla.formats.matrix import Matrix
from localmla.quant.compressed import quantization_config
from localmla.quant.writer import Shard


class Written:
    """With no head or final norm. To save memory, its token `i` is the model's `vocabulary[i]`."""

    mtp_layers = range(0)

    def __init__(
        self,
        architecture: Architecture,
        formats: Mapping[Entry, Format],
        shards: Sequence[Shard],
        is_written: Callable[[Entry], bool],
        vocabulary: Sequence[int],
    ) -> None:
        self.architecture = dataclasses.replace(
            architecture, vocabulary=len(vocabulary), tied_head=True
        )
        self._embedding, self._rows = Inventory(architecture).embedding, torch.tensor(vocabulary)
        self._final_norm = Inventory(architecture).final_norm
        self._formats, self._is_written = formats, is_written
        self._quantization = parse_quantization(Settings(quantization_config(formats), "config"))
        self._folder = shards[0].path.parent
        self._stored: dict[str, Stored] = {}
        for shard in shards:
            size, name = len(shard.header) + shard.data_bytes, shard.path.name
            self._stored |= tensors_in(
                shard.header[8:], OpenFile(shard.path).fill, size, name, name
            )
        self._names_of = {e: shard.names_of(e) for shard in shards for e in shard.entries}

    def format(self, entry: Entry) -> Format:
        return self._formats[self._embedding if entry.role == "embedding" else entry]

    def matrix(self, entry: Entry) -> Matrix:
        if entry.role == "embedding":
            return self._read(self._embedding)[self._rows]
        if entry.role == "mlp" and not self._is_written(entry):
            # A visit loads its dense MLP at the start, and again before it runs it.
            layout = Layout(entry.shape[0], entry.shape[1], self.format(entry))
            return Matrix.over(torch.zeros(layout.nbytes, dtype=torch.uint8), layout)
        return self._read(entry)

    def vector(self, entry: Entry) -> Tensor:
        if entry.name.endswith(HASH_TABLE):
            whole = entry._replace(shape=(self._embedding.shape[0], entry.shape[1]))
            return self._read(whole).codes[self._rows]
        return torch.ones(entry.shape) if entry == self._final_norm else self._read(entry).codes

    def table_shards(self) -> list[TableShard]:
        tensors, inventory = Table(self._stored, self._folder), Inventory(self.architecture)
        return [shard for *_, shard in claim_shards(tensors, inventory)]

    def _read(self, entry: Entry) -> Matrix:
        assert self._is_written(entry), entry.name
        table = Table({name: self._stored[name] for name in self._names_of[entry]}, self._folder)
        return Modules(table, self._quantization).find(entry).read()
