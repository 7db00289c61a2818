"""A source that is quantized as it is read, so that it can run before anything is written."""

import threading

import torch

from localmla.checkpoint.inventory import Entry
from localmla.checkpoint.ngram_shards import StoresTable, TableShard
from localmla.checkpoint.reader import WeightSource
from localmla.formats.format import Format
from localmla.formats.matrix import Matrix
from localmla.quant.recipe import Recipe
from localmla.quant.rounding import quantize


class Rounded:
    """In a recipe's formats, with no calibration."""

    mtp_layers = range(0)

    def __init__(self, source: WeightSource, recipe: Recipe, device: torch.device) -> None:
        self.architecture, self.vector = source.architecture, source.vector
        self._source, self._recipe, self._device = source, recipe, device
        self._lock = threading.Lock()  # the loader's threads would each take working space

    def format(self, entry: Entry) -> Format:
        format = self._recipe.format(self.architecture, entry)
        return format if format.quantized else self._source.format(entry)

    def matrix(self, entry: Entry) -> Matrix:
        matrix, format = self._source.matrix(entry), self.format(entry)
        if matrix.format == format:
            return matrix
        with self._lock:
            matrix = matrix.to(self._device)
            return quantize(matrix.expand() if matrix.format.quantized else matrix.codes, format)

    def table_shards(self) -> list[TableShard]:
        assert isinstance(self._source, StoresTable)
        return self._source.table_shards()
