"""A PEFT LoRA adapter, merged into its base as each matrix is read."""

import functools
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, cast

import torch
from torch import Tensor

from localmla.checkpoint.adapter_config import AdapterConfig
from localmla.checkpoint.config import parse_architecture
from localmla.checkpoint.folder import on_disk
from localmla.checkpoint.inventory import Entry, Inventory
from localmla.checkpoint.multimodal import in_a_tower, unprefixed
from localmla.checkpoint.packings.found import Found, as_floats, plain
from localmla.checkpoint.packings.recast import row_runs
from localmla.checkpoint.packings.table import Table
from localmla.checkpoint.reader import Checkpoint
from localmla.checkpoint.settings import Settings
from localmla.checkpoint.shards import DamagedError, Stored, open_file
from localmla.checkpoint.sources import ADAPTER_WEIGHTS
from localmla.checkpoint.stacks import BY_TURNS
from localmla.errors import ModelError
from localmla.formats.format import Float, Format
from localmla.formats.matrix import Matrix

# In config.json: calibration has moved factors from the rows of up matrices to the columns of down.
BALANCED_MARK = "localmla_balanced"
_PREFIX = "base_model.model."
_ADVICE = "Name the model that the adapter was trained on with --base."
_TOKENIZERS = ("tokenizer.json", "tiktoken.model")


class _Update(NamedTuple):
    """`scale * left @ right` is added to the weights."""

    factors: Callable[[], tuple[Tensor, Tensor]]
    scale: float
    lengths: Stored | None = None  # of the rows afterwards, in DoRA


class MergedCheckpoint(Checkpoint):
    """`spans_of` names the base's files only."""

    def __init__(self, adapter: Path, base: Path, tensors: dict[str, Stored] | None = None) -> None:
        config, table = AdapterConfig(adapter), _open_adapter(adapter)
        self.notices = []
        found, before = self._open(base, tensors, None, to_convert=True), self.inventory
        for name in [name for name in table if in_a_tower(self.config, name)]:
            del table[name]
        self._describe(self.folder, _config_after(self.config, table))
        after = self.inventory
        tables = {after.embedding: found[before.embedding], after.head: found[before.head]}
        if after.embedding != before.embedding:
            if "lm_head.weight" not in table:
                raise table.mismatch("the embedding has another size than the base's, and no head")
            found = {e: f for e, f in found.items() if e.role not in ("embedding", "head")}
        found.update(tables)
        unmerged = dict(found)
        _Adapter(table, config, after).merge_into(found)
        if self.config.flag(BALANCED_MARK):
            _refuse_balanced(after, {e for e in found if found[e] is not unmerged.get(e)}, base)
        self._hold(found)
        if any((adapter / name).is_file() for name in _TOKENIZERS):
            self.tokenizer_folder = adapter
        if before.architecture.tied_head and not self.architecture.tied_head:
            self.notices.append("The adapter unties the head, which is then stored apart.")


def _refuse_balanced(inventory: Inventory, changed: set[Entry], base: Path) -> None:
    layers = range(len(inventory.architecture.layers))
    if any({mlp.up, mlp.down} & changed for layer in layers for mlp in inventory.mlps(layer)):
        raise ModelError(
            f"--calibrate has rescaled the MLPs of {base}, so this adapter's changes to them would "
            "be wrong. Name the original model with --base, and add --calibrate."
        )


def _open_adapter(folder: Path) -> Table:
    path = next((folder / name for name in ADAPTER_WEIGHTS if (folder / name).is_file()), None)
    if path is None or not (tensors := open_file(path)):
        raise ModelError(
            f"{folder} has no weights in {ADAPTER_WEIGHTS[0]}. Save the adapter again."
        )
    renamed = {
        name.removeprefix(_PREFIX).replace(".base_layer.weight", ".weight"): stored
        for name, stored in tensors.items()
    }
    return Table(renamed, path, _ADVICE)


def _config_after(config: Settings, table: Table) -> Settings:
    """An adapter may add tokens, and trains a tied embedding and head apart."""
    values, tensors = dict(config.values), {unprefixed(name): table[name] for name in table}
    embedding_name = parse_architecture(config).names.embedding
    if any(name.startswith((f"{embedding_name}.", "lm_head.")) for name in tensors):
        values["tie_word_embeddings"] = False
    if embedding := tensors.get(f"{embedding_name}.weight"):
        values["vocab_size"] = math.prod(embedding.shape[:1])
    return Settings(values, config.origin)


class _Adapter:
    def __init__(self, table: Table, config: AdapterConfig, inventory: Inventory) -> None:
        self.table = table
        self.config = config
        self.inventory = inventory

    def merge_into(self, found: dict[Entry, Found]) -> None:
        entries = {entry.name: entry for entry in found}
        updates = dict(self._stacks())
        for module in self._modules():
            if (entry := entries.get(self._entry_name(module))) and entry.role != "vector":
                updates[entry] = self._matrix(module, entry)
        for name in list(self.table):  # modules that were trained whole
            tensor = on_disk(unprefixed(name), self.inventory)
            if entry := entries.get(tensor) or entries.get(tensor.removesuffix(".weight")):
                found[entry] = _replaced(entry, found[entry], self.table.claim(name, entry.shape))
        self.table.refuse_surplus(iter(self.table))
        for entry, update in updates.items():
            found[entry] = _merged(entry, found[entry], update)

    def _modules(self) -> list[str]:
        marks = (".lora_A.weight", ".lora_embedding_A")
        return [name.removesuffix(m) for name in self.table for m in marks if name.endswith(m)]

    def _entry_name(self, module: str) -> str:
        return on_disk(unprefixed(f"{module}.weight"), self.inventory).removesuffix(".weight")

    def _matrix(self, module: str, entry: Entry) -> _Update:
        rows, columns = entry.shape
        if entry.role == "embedding":
            if self.config.dora:
                raise ModelError(f"{module} is an embedding with DoRA. Merge it with PEFT first.")
            a, b = self._claim(f"{module}.lora_embedding_{{}}", columns, rows)
            scale = self.config.scale(module, a.shape[0])
            return _Update(lambda: (a.read(...).T, b.read(...).T), scale)
        a, b = self._claim(f"{module}.lora_{{}}.weight", rows, columns)
        lengths = None
        if self.config.dora:
            lengths = self.table.claim(f"{module}.lora_magnitude_vector", (rows,))
        scale = self.config.scale(module, a.shape[0])
        return _Update(lambda: (b.read(...), a.read(...)), scale, lengths)

    def _claim(
        self, names: str, outputs: int, inputs: int, count: int = 1
    ) -> tuple[Stored, Stored]:
        """LoRA's factors A and B, for a stack of `count` matrices."""
        ranks = max(1, math.prod(self.table.shape(names.format("A"))[:1]) // count) * count
        a = self.table.claim(names.format("A"), (ranks, inputs))
        return a, self.table.claim(names.format("B"), (outputs, ranks))

    def _stacks(self) -> Iterator[tuple[Entry, _Update]]:
        """`target_parameters` on all of a layer's experts. Only shapes say which stack is meant."""
        layers = {
            self.inventory.block(n): n for n in range(len(self.inventory.architecture.layers))
        }
        # Every version of PEFT has the axes of gpt-oss's stacks right.
        names = self.inventory.architecture.names
        transposed = self.config.transposed_stacks and not names.transposed
        for module in self._modules():
            owner = module.replace(".base_layer", "")
            block, _, kind = self._entry_name(owner).rpartition(".")
            experts = self.inventory.experts(layers[block]) if block in layers else []
            if not experts or kind not in ("experts", "input_linear", "output_linear"):
                continue
            if len(experts[0].gate_up) == 1:
                raise ModelError(
                    f"{owner} is a stack of experts with no gate. Merge it with PEFT first."
                )
            width, hidden = experts[0].gate.shape
            turn = -1 if transposed else 1
            a_shape, b_shape = (self.table.shape(f"{module}.lora_{x}.weight") for x in "AB")
            down = (b_shape[:1] + a_shape[1:])[::turn] == (hidden, width)
            sides = ((hidden, width) if down else (2 * width, hidden))[::turn]
            a, b = self._claim(f"{module}.lora_{{}}.weight", sides[0], sides[1], len(experts))
            parameter = "weight" if kind != "experts" else "down_proj" if down else "gate_up_proj"
            rank = a.shape[0] // len(experts)
            scale = self.config.scale(f"{owner}.{parameter}", rank)
            stack = _Stack(a, b, rank, transposed)
            halves = BY_TURNS if names.interleaved else (slice(width), slice(width, None))
            for number, expert in enumerate(experts):
                parts = dict(zip(expert[:2], halves, strict=True))
                for entry, rows in ({expert.down: slice(None)} if down else parts).items():
                    yield entry, _Update(functools.partial(stack.factors, number, rows), scale)


class _Stack(NamedTuple):
    """A holds one expert's rows after another's. In B, the experts' columns take turns."""

    a: Stored
    b: Stored
    rank: int
    transposed: bool

    def factors(self, expert: int, rows: slice) -> tuple[Tensor, Tensor]:
        a = self.a.read(slice(expert * self.rank, (expert + 1) * self.rank))
        b = _last_read(self.b)[:, expert :: self.b.shape[1] // self.rank]
        return (a.T[rows], b.T) if self.transposed else (b[rows], a)


@functools.lru_cache(maxsize=4)
def _last_read(stored: Stored) -> Tensor:
    """Every expert of a layer takes columns from the same B."""
    return cast(Tensor, stored.read(...))


def _float_type(base: Found) -> Float:
    return "bfloat16" if base.format.quantized else cast(Float, base.format.element)


def _replaced(entry: Entry, base: Found, stored: Stored) -> Found:
    whole = plain(stored)._replace(spans=base.spans)
    if entry.role in ("vector", "router"):
        return whole
    return as_floats(whole, entry.shape[1], _float_type(base), "")


def _merged(entry: Entry, base: Found, update: _Update) -> Found:
    dtype = _float_type(base)

    def read() -> Matrix:
        matrix, (left, right) = base.read(), update.factors()
        right = right.float() * update.scale
        lengths = update.lengths.read(...).float() if update.lengths else None
        weights = torch.empty(entry.shape, dtype=getattr(torch, dtype))
        for rows in row_runs(*entry.shape):
            piece = torch.addmm(matrix[rows].expand(), left[rows].float(), right)
            if lengths is not None:
                piece *= (lengths[rows] / piece.norm(dim=1).clamp_(min=1e-30))[:, None]
            weights[rows] = piece
            if not weights[rows].isfinite().all():
                raise DamagedError(
                    f"{entry.name} is NaN or infinite once the adapter is merged. "
                    "Use an adapter from before its training diverged, and a sound base."
                )
        return Matrix.plain(weights)

    because = "the adapter is merged into them" if base.format.quantized else base.floats_because
    return Found(Format(dtype), read, base.spans, floats_because=because)
