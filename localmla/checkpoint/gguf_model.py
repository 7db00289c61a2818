"""A GGUF file's weights, back under the names and in the order that its original has."""

import itertools
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from localmla.checkpoint.config import read_config
from localmla.checkpoint.gguf_file import open_gguf
from localmla.checkpoint.inventory import Entry
from localmla.checkpoint.mixers.gqa import GroupedAttention
from localmla.checkpoint.mixers.mla import LatentAttention
from localmla.checkpoint.packings import ggml
from localmla.checkpoint.packings.found import Found, spans_of
from localmla.checkpoint.packings.table import FLOATS, Shape, Table
from localmla.checkpoint.reader import Checkpoint
from localmla.checkpoint.settings import Settings
from localmla.checkpoint.shards import Stored
from localmla.formats.format import Format
from localmla.formats.matrix import Matrix

# llama.cpp's name for each family but DeepSeek's and its relatives.
_ARCHITECTURES = {
    "glm4_moe": "glm4moe",
    "granitemoe": "granitemoe",
    "llama": "llama",
    "minicpm3": "minicpm3",
    "minimax_m2": "minimax-m2",
    "mixtral": "llama",
    "qwen3": "qwen3",
    "qwen3_moe": "qwen3moe",
}
_PAIRED_ROPE = ("llama", "granitemoe")  # whose query and key rows it reorders
_MLP_NORMS = {"glm4moe": "post_attention_norm"}  # the others call it `ffn_norm`
_MIXER_MODULES = {
    "q_proj": "attn_q",
    "k_proj": "attn_k",
    "v_proj": "attn_v",
    "o_proj": "attn_output",
    "q_norm": "attn_q_norm",
    "k_norm": "attn_k_norm",
    "q_a_proj": "attn_q_a",
    "q_a_layernorm": "attn_q_a_norm",
    "q_b_proj": "attn_q_b",
    "kv_a_proj_with_mqa": "attn_kv_a_mqa",
    "kv_a_layernorm": "attn_kv_a_norm",
    "kv_b_proj": "attn_kv_b",
}
_MLP = ("ffn_gate", "ffn_up", "ffn_down")
_MTP_PARTS = ("eh_proj", "enorm", "hnorm", "shared_head_norm")
_IMPLIED_BY_CONFIG = re.compile(r"rope_(freqs|factors_long|factors_short)\.weight")
_ADVICE = "Name the model that it was made from with --base."


class GgufCheckpoint(Checkpoint):
    def __init__(self, path: Path, base: Path) -> None:
        config = read_config(base)
        metadata, tensors = open_gguf(path)
        values = {k: v for k, v in config.values.items() if k != "quantization_config"}
        if "output.weight" in tensors:  # a fine-tune may have trained a head of its own
            values["tie_word_embeddings"] = False
        self._describe(base, Settings(values, config.origin))
        self._table = Table(tensors, path, _ADVICE)
        self._kind = _ARCHITECTURES.get(self.architecture.family, "deepseek2")
        self._check_base(metadata)
        self._hold(dict(self._find_all()))
        self._table.refuse_surplus(n for n in self._table if not _IMPLIED_BY_CONFIG.fullmatch(n))
        if others := sorted({t.dtype for t in tensors.values()} - {*FLOATS, *ggml.KEPT}):
            self.notices.insert(
                0,
                f"The {', '.join(others)} weights of {path.name} are expanded and quantized again, "
                "which adds to their error. The original model gives a better result.",
            )

    def _check_base(self, metadata: Settings) -> None:
        """Compares the facts that the tensors' shapes would not give away."""
        attention, mixture = self.architecture.layers[0].mixer, self.architecture.mixture
        assert isinstance(attention, GroupedAttention | LatentAttention)
        if (kind := metadata.values.get("general.architecture")) != self._kind:
            raise self._table.mismatch(f"the architecture is {kind!r:.40}, not {self._kind!r}")
        expected = {
            "attention.head_count": attention.heads,
            "rope.freq_base": attention.rope.theta,
            **({"expert_used_count": mixture.top_k} if mixture else {}),
        }
        for key, value in expected.items():
            found = metadata.number(f"{kind}.{key}", value, zero=True)
            if not math.isclose(found, value, rel_tol=1e-6):
                raise self._table.mismatch(f"{key} is {found:g}, where the config has {value:g}")

    def _find_all(self) -> Iterator[tuple[Entry, Found]]:
        names = ("token_embd", "output_norm", "output")
        for entry, name in zip(self.inventory.outer(), names, strict=False):
            yield entry, ggml.find(entry, self._claim(f"{name}.weight", entry.shape))
        for layer in itertools.count():
            is_mtp = layer >= len(self.architecture.layers)
            if is_mtp and f"blk.{layer}.nextn.eh_proj.weight" not in self._table:
                return
            yield from self._mixer(layer)
            extras = self._mtp_parts(layer) if is_mtp else ()
            for entry, stored in (*self._experts(layer), *self._others(layer), *extras):
                yield entry, ggml.find(entry, stored)

    def _claim(self, name: str, shape: Shape) -> Stored:
        return self._table.claim(name, shape, None)

    def _mixer(self, layer: int) -> Iterator[tuple[Entry, Found]]:
        spec = self.architecture.layer(layer).mixer
        for short, entry in self.inventory.mixer(layer).items():
            module, _, tensor = short.partition(".")
            name = f"blk.{layer}.{_MIXER_MODULES[module]}.{tensor or 'weight'}"
            if isinstance(spec, LatentAttention) and short == "kv_b_proj":
                halves = f"blk.{layer}.attn_k_b.weight", f"blk.{layer}.attn_v_b.weight"
                if name not in self._table:
                    yield entry, self._joined(entry, spec, *halves)
                    continue
                for half in halves:  # some files have both forms
                    self._table.pop(half, None)
            stored = self._claim(name, entry.shape)
            if module in ("q_proj", "k_proj") and self._kind in _PAIRED_ROPE:
                assert isinstance(spec, GroupedAttention)
                yield entry, _unpaired(entry, stored, spec.head_width)
            else:
                yield entry, ggml.find(entry, stored)

    def _joined(self, entry: Entry, spec: LatentAttention, keys: str, values: str) -> Found:
        """`kv_b_proj` as floats: GGUF stores its keys' half transposed, groups and all."""
        key = self._claim(keys, (spec.heads, spec.rank, spec.nope_width))
        value = self._claim(values, (spec.heads, spec.value_width, spec.rank))
        dtypes = {ggml.float_type(entry, half) for half in (key, value)}
        format = Format(dtypes.pop() if len(dtypes) == 1 else "float32")

        def read() -> Matrix:
            heads = ggml.floats(entry, key).mT, ggml.floats(entry, value)
            return Matrix.plain(torch.cat(heads, 1).flatten(0, 1))

        lost = not ggml.KEPT.keys().isdisjoint((key.dtype, value.dtype))
        because = "GGUF stores half of each transposed" if lost else ""
        return Found(format, read, spans_of(key, value), floats_because=because)

    def _experts(self, layer: int) -> Iterator[tuple[Entry, Stored]]:
        experts = self.inventory.experts(layer)
        fused = f"blk.{layer}.ffn_gate_up_exps.weight"
        stacks = {f"blk.{layer}.{name}_exps.weight": [n] for n, name in enumerate(_MLP)}
        if fused in self._table:
            stacks = {fused: [0, 1], f"blk.{layer}.ffn_down_exps.weight": [2]}
        for name, members in stacks.items() if experts else ():
            rows, columns = experts[0][members[0]].shape
            stack = self._claim(name, (len(experts), len(members) * rows, columns))
            for number, (expert, member) in enumerate(itertools.product(experts, members)):
                yield expert[member], _rows_of(stack, number * rows, rows)

    def _others(self, layer: int) -> Iterator[tuple[Entry, Stored]]:
        inventory = self.inventory
        router, dense = inventory.router(layer), inventory.dense_mlp(layer)
        shared = "_shexp" if router else ""
        norms = "attn_norm.weight", f"{_MLP_NORMS.get(self._kind, 'ffn_norm')}.weight"
        pairs = [
            *zip(inventory.norms(layer), norms, strict=True),
            *zip(router, ("ffn_gate_inp.weight", "exp_probs_b.bias"), strict=False),
            *zip(dense or (), (f"{name}{shared}.weight" for name in _MLP), strict=False),
        ]
        for entry, name in pairs:
            yield entry, self._claim(f"blk.{layer}.{name}", entry.shape)

    def _mtp_parts(self, layer: int) -> Iterator[tuple[Entry, Stored]]:
        """The tensors that an MTP layer has beyond an ordinary one."""
        optional = self.inventory.mtp_tables(layer)
        for entry in [*self.inventory.layer(layer), *optional]:
            short = entry.name.split(".", 3)[3].removesuffix(".weight").replace(".", "_")
            name = f"blk.{layer}.nextn.{short}.weight"
            if short in _MTP_PARTS or (entry in optional and name in self._table):
                yield entry, self._claim(name, entry.shape)


def _rows_of(stack: Stored, first: int, count: int) -> Stored:
    def read(rows: slice) -> Any:
        start, stop, _ = rows.indices(count)
        return stack.read(slice(first + start, first + stop))

    return stack._replace(shape=(count, stack.shape[-1]), read=read)


def _unpaired(entry: Entry, stored: Stored, head_width: int) -> Found:
    """llama.cpp puts a head's rows i and i + width / 2, which rotate together, side by side."""
    places = torch.arange(stored.shape[0]).view(-1, head_width // 2, 2).mT.flatten()
    if entry.role == "vector":  # a bias, which the file holds as one row
        bias = ggml.find(entry, stored)
        return bias._replace(read=lambda: Matrix.plain(bias.read().codes[places]))
    reordered = stored._replace(read=lambda rows: stored.read(slice(None))[places[rows]])
    return ggml.find(entry, reordered)
