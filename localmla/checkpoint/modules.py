"""Finds a matrix among a folder's tensors, in whichever packing they are."""

from collections.abc import Callable

from localmla.checkpoint.inventory import Entry
from localmla.checkpoint.packings import awq, compressed_tensors, fp4, fp8, gptq, nf4, trellis
from localmla.checkpoint.packings.found import Found, Packed, plain, settle
from localmla.checkpoint.packings.table import Shape, Table
from localmla.checkpoint.quantization import Quantization

_PACKINGS: dict[tuple[str, ...], Callable[[Table, str, Shape, Quantization], Packed]] = {
    ("weight_packed", "weight_scale"): compressed_tensors.find,
    (nf4.STATE,): nf4.find,
    (trellis.CODES,): trellis.find,
}
_CODES = ("weight", "weight_packed", "qweight", trellis.CODES)


class Modules:
    def __init__(self, table: Table, quantization: Quantization) -> None:
        self.table, self.quantization = table, quantization

    def has(self, name: str, marks: tuple[str, ...] = _CODES) -> bool:
        return any(f"{name}.{mark}" in self.table for mark in marks)

    def find(self, entry: Entry) -> Found:
        if entry.role == "vector":
            return plain(self.table.claim(entry.name, entry.shape))
        if fp4.holds(self.table, entry.name):
            return fp4.claim(self.table, entry.name, entry.shape).found(entry)
        if packed := self.packed(entry.name, entry.shape):
            return settle(entry, packed)
        return plain(self.table.claim(f"{entry.name}.weight", entry.shape))

    def packed(self, name: str, shape: Shape) -> Packed | None:
        """Goes by the matrix's tensors, not by the config: a model may leave some as floats."""
        if fp8.holds(self.table, name, self.quantization):
            return fp8.find(self.table, name, shape, self.quantization)
        for marks, find in _PACKINGS.items():
            if self.has(name, marks):
                return find(self.table, name, shape, self.quantization)
        if not self.has(name, ("qweight",)):
            return None
        if self.quantization.method not in ("awq", "gptq"):
            raise self.table.mismatch(f"{name} is packed, but no config says by AWQ or by GPTQ")
        find = awq.find if self.quantization.method == "awq" else gptq.find
        return find(self.table, name, shape, self.quantization)
