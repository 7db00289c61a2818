"""The type of each tensor of an export, decided before anything is read or written."""

import collections
import math
import re

from localmla.checkpoint.gguf.names import Stack
from localmla.checkpoint.gguf.types import BLOCK_SIZES
from localmla.checkpoint.inventory import HASH_TABLE, Entry
from localmla.checkpoint.reader import Checkpoint
from localmla.errors import InputError
from localmla.quant.export import WIDENED
from localmla.quant.export.gguf.blocks import (
    REQUANTIZED,
    WITH_FACTOR,
    fitting_type,
    has_integer_levels,
)
from localmla.quant.export.gguf.origins import Origin, rearranged
from localmla.quant.export.gguf.target import Target
from localmla.quant.summary import describe

# The matrices of a layer that llama.cpp multiplies by a `.scale`.
_TAKES_FACTOR = re.compile(
    r"blk\.(\d+)\.(attn_([qkv]|qkv|gate|output)|ssm_(in|out|alpha|beta)"
    r"|ffn_(gate|up|gate_up|down)(_exps|_shexp)?)\.weight"
)
_IGNORE_HEADS_FACTOR = ("deepseek2", "deepseek32", "deepseek4", "glm-dsa")


class Plan:
    def __init__(self, checkpoint: Checkpoint, target: Target, requantize: bool) -> None:
        self._format_of, self._target = checkpoint.format, target
        self._origins = rearranged(checkpoint.inventory, target)
        self._misfits: collections.Counter[str] = collections.Counter()
        self.stacks = [s for s in target.tensors() if self.origin(s.entries[0]).entry in checkpoint]
        self.types = {stack.name: self._type(stack) for stack in self.stacks}
        if self._misfits and not requantize:
            raise InputError(
                f"GGUF has no type that keeps the values of {self._listed()}. Export the model in "
                "int4, w8a8 or none, or add --requantize to round these again, to Q8_0."
            )

    @property
    def notices(self) -> list[str]:
        notice = f"{self._listed()} are rounded again, to Q8_0, which adds a little to their error."
        entries = (self.origin(entry).entry for stack in self.stacks for entry in stack.entries)
        widens = any(self._format_of(entry).has_trellis for entry in entries)
        return [notice] * bool(self._misfits) + [WIDENED] * widens

    def origin(self, entry: Entry) -> Origin:
        return self._origins.get(entry) or Origin(entry)

    def scaled(self) -> dict[str, Stack]:
        """The tensors that need a factor for each matrix, by the name of the one that holds it."""
        scaled = (stack for stack in self.stacks if self.types[stack.name] == WITH_FACTOR)
        return {stack.name.removesuffix(".weight") + ".scale": stack for stack in scaled}

    def main_type(self) -> str:
        weights: collections.Counter[str] = collections.Counter()
        for stack in self.stacks:
            weights[self.types[stack.name]] += math.prod(stack.shape)
        return weights.most_common(1)[0][0]

    def _type(self, stack: Stack) -> str:
        if stack.entries[0].name.endswith(HASH_TABLE):
            return "int32"
        if stack.entries[0].role in ("vector", "router"):
            return "float32"
        formats = [self._format_of(self.origin(entry).entry) for entry in stack.entries]
        fitting = fitting_type(set(formats))
        if fitting == WITH_FACTOR and not self._takes_factor(stack.name):
            fitting = None
        if formats[0].quantized and self._tears_blocks(stack.entries[0], fitting or REQUANTIZED):
            return "float32"
        if not fitting:
            self._misfits.update(describe(f) for f in formats if not has_integer_levels(f))
        return fitting or REQUANTIZED

    def _takes_factor(self, name: str) -> bool:
        if self._target.name == "glm5-next":  # llama.cpp ignores all of its factors
            return False
        if self._target.name == "deepseek2" and name.endswith(".attn_q.weight"):
            return False  # llama.cpp loads this one, and DeepSeek's head's, and ignores them
        if found := _TAKES_FACTOR.fullmatch(name):  # it fails to load one in an MTP layer
            return int(found[1]) < self._target.architecture.stored_numbers[-1]
        return name == "output.weight" and self._target.name not in _IGNORE_HEADS_FACTOR

    def _tears_blocks(self, entry: Entry, element: str) -> bool:
        """Whether weights that share a scale would no longer be neighbours."""
        origin = self.origin(entry)
        if origin.column_heads is None:
            return origin.transposed_heads > 0
        return entry.shape[1] // len(origin.column_heads) % BLOCK_SIZES[element][0] > 0

    def _listed(self) -> str:
        return " and ".join(f"{count:,} matrices in {n}" for n, count in self._misfits.items())
