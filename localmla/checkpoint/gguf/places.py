"""Finds each entry among a GGUF file's tensors, from the header alone."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from localmla.checkpoint.architecture import Architecture
from localmla.checkpoint.gguf.config import family_of
from localmla.checkpoint.gguf.header import Header, TensorInfo
from localmla.checkpoint.gguf.rope import FACTOR_TENSORS
from localmla.checkpoint.inventory import Entry, Inventory
from localmla.checkpoint.mixers.gqa import GroupedAttention
from localmla.checkpoint.mixers.mla import LatentAttention
from localmla.checkpoint.mixers.spec import Shape
from localmla.checkpoint.shards import Span
from localmla.errors import ModelError
from localmla.formats.blocks import BLOCKS
from localmla.formats.format import WHOLE_ROW, Format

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
    "k_b_proj": "attn_k_b",
    "v_b_proj": "attn_v_b",
}
_MLP = ("ffn_gate", "ffn_up", "ffn_down")
_HALVES = ("attn_k_b", "attn_v_b")
# The scales that other engines round activations and the cache with.
_UNUSED = (".input_scale", ".k_scale", ".v_scale", *FACTOR_TENSORS)
_ADVICE = "The file is damaged, or of a variant that localmla does not run."
_ADVICE_ON_BASE = "Name the model that it was made from with --base, or leave that out."


class Place(NamedTuple):
    """An entry's bytes: a whole tensor, or a run of its rows."""

    element: str
    span: Span
    factor: Span | None = None  # of a float32 that multiplies every weight
    paired_width: int = 0  # of a head whose rows i and i + width / 2 lie side by side

    def format(self, entry: Entry) -> Format:
        """The file's own, wherever the kernels take it."""
        is_quantized = self.element == "fp8" or self.element in BLOCKS
        if entry.role in ("vector", "router"):
            return Format("float32" if is_quantized or self.factor else self.element)
        if self.floats_because(entry):
            return Format("bfloat16")
        if self.element == "fp8":
            return Format("fp8", WHOLE_ROW, "float32")
        return Format.of_blocks(self.element) if is_quantized else Format(self.element)

    def floats_because(self, entry: Entry) -> str:
        if self.element == "fp8":
            return "32 does not divide their width" if entry.shape[-1] % 32 else ""
        if self.factor and self.element != "nvfp4":
            return "their type has no place for the factor that the file gives them"
        return ""


Placed = Iterator[tuple[Entry, Place]]


def as_stored(architecture: Architecture, header: Header) -> Architecture:
    """With MLA's `kv_b_proj` in two halves, unless the file has it whole, as early ones do."""
    if "blk.0.attn_kv_b.weight" in header.tensors:
        return architecture
    layers = tuple(
        dataclasses.replace(layer, mixer=dataclasses.replace(layer.mixer, split_kv_up=True))
        if isinstance(layer.mixer, LatentAttention)
        else layer
        for layer in architecture.layers
    )
    return dataclasses.replace(architecture, layers=layers)


def find_places(header: Header, inventory: Inventory, has_base: bool = False) -> dict[Entry, Place]:
    """Fails on a missing, surplus or misshapen tensor."""
    return _Finder(header, inventory, _ADVICE_ON_BASE if has_base else _ADVICE).find_all()


class _Finder:
    def __init__(self, header: Header, inventory: Inventory, advice: str) -> None:
        self.family = family_of(header)
        self.left = dict(header.tensors)
        self.title, self.advice = header.metadata.origin, advice
        self.inventory, self.architecture = inventory, inventory.architecture

    def find_all(self) -> dict[Entry, Place]:
        places: dict[Entry, Place] = {}
        names = ("token_embd.weight", "output_norm.weight", "output.weight")
        for entry, name in zip(self.inventory.outer(), names, strict=False):
            places.update(self._rows(name, [entry]))
        for layer in itertools.count():
            if layer >= len(self.architecture.layers):
                if f"blk.{layer}.nextn.eh_proj.weight" not in self.left:
                    break
                places.update(self._mtp_parts(layer, places[self.inventory.final_norm]))
            places.update([*self._mixer(layer), *self._others(layer), *self._experts(layer)])
        if surplus := sorted(name for name in self.left if not name.endswith(_UNUSED)):
            more = f" (and {len(surplus) - 1} more)" if len(surplus) > 1 else ""
            raise self._mismatch(f"{surplus[0]:.80}{more} has no place in this model")
        return places

    def _mixer(self, layer: int) -> Placed:
        spec, entries = self.architecture.layer(layer).mixer, self.inventory.mixer(layer)
        if isinstance(spec, GroupedAttention):
            for tensor in ("weight", "bias") if spec.qkv_bias else ("weight",):
                shorts = [f"{short}.{tensor}".removesuffix(".weight") for short in spec.inputs]
                yield from self._qkv(layer, spec, tensor, [entries.pop(s) for s in shorts])
        for short, entry in entries.items():
            module, _, tensor = short.partition(".")
            name = f"blk.{layer}.{_MIXER_MODULES[module]}.{tensor or 'weight'}"
            shape = None
            if isinstance(spec, LatentAttention) and _MIXER_MODULES[module] in _HALVES:
                shape = (spec.heads, entry.shape[0] // spec.heads, entry.shape[1])
            yield from self._rows(name, [entry], shape)
        if "kv_b_proj" in entries:  # some files have both forms
            for half in _HALVES:
                self.left.pop(f"blk.{layer}.{half}.weight", None)

    def _qkv(self, layer: int, spec: GroupedAttention, tensor: str, entries: list[Entry]) -> Placed:
        if (fused := f"blk.{layer}.attn_qkv.{tensor}") in self.left:
            placed = list(self._rows(fused, entries))
        else:
            names = (f"blk.{layer}.{_MIXER_MODULES[short]}.{tensor}" for short in spec.inputs)
            placed = [next(self._rows(name, [e])) for name, e in zip(names, entries, strict=True)]
        for entry, place in placed[:2]:
            yield entry, place._replace(paired_width=spec.head_width * self.family.paired_rope)
        yield placed[2]

    def _others(self, layer: int) -> Placed:
        router, dense = self.inventory.router(layer), self.inventory.dense_mlp(layer)
        shared = "_shexp" if router else ""
        norms = "attn_norm.weight", f"{self.family.mlp_norm}.weight"
        for entry, name in (
            *zip(self.inventory.norms(layer), norms, strict=True),
            *zip(router, ("ffn_gate_inp.weight", "exp_probs_b.bias"), strict=False),
            *zip(dense or (), (f"{name}{shared}.weight" for name in _MLP), strict=False),
        ):
            yield from self._rows(f"blk.{layer}.{name}", [entry])

    def _experts(self, layer: int) -> Placed:
        experts = self.inventory.experts(layer)
        if f"blk.{layer}.ffn_down.0.weight" in self.left:  # as in the first files of Mixtral
            for number, expert in enumerate(experts):
                for name, entry in zip(_MLP, expert, strict=True):
                    yield from self._rows(f"blk.{layer}.{name}.{number}.weight", [entry])
            return
        stacks = {name: [member] for member, name in enumerate(_MLP)}
        if f"blk.{layer}.ffn_gate_up_exps.weight" in self.left:
            stacks = {"ffn_gate_up": [0, 1], "ffn_down": [2]}
        for name, members in stacks.items() if experts else ():
            rows, columns = experts[0][members[0]].shape
            entries = [expert[member] for expert in experts for member in members]
            shape = (len(experts), len(members) * rows, columns)
            yield from self._rows(f"blk.{layer}.{name}_exps.weight", entries, shape, len(experts))

    def _mtp_parts(self, layer: int, final_norm: Place) -> Placed:
        """The tensors that an MTP layer has beyond an ordinary one."""
        tables = self.inventory.mtp_tables(layer)
        for entry in (*self.inventory.mtp_parts(layer).values(), *tables):
            short = entry.name.split(".", 3)[3].removesuffix(".weight").replace(".", "_")
            name = f"blk.{layer}.nextn.{short}.weight"
            if short == "shared_head_norm" and name not in self.left:
                yield entry, final_norm
            elif entry not in tables or name in self.left:
                yield from self._rows(name, [entry])

    def _rows(
        self, name: str, entries: Sequence[Entry], shape: Shape | None = None, factors: int = 1
    ) -> Placed:
        """Deals a tensor's rows to the entries in turn, and the `factors` that it may have."""
        rows = sum(entry.shape[0] for entry in entries)
        tensor = self._claim(name, shape or (rows, *entries[0].shape[1:]))
        assert tensor.element
        if len(entries) > 1 and tensor.element in BLOCKS and entries[0].role == "vector":
            raise self._mismatch(f"{name} is {tensor.type_name}, where localmla reads floats")
        scale = self._factors(name, factors)
        file, start, _ = tensor.span
        for number, entry in enumerate(entries):
            stop = start + tensor.span.nbytes * entry.shape[0] // rows
            factor = scale and scale.share(number * factors // len(entries), factors)
            yield entry, Place(tensor.element, Span(file, start, stop), factor)
            start = stop

    def _factors(self, weights: str, count: int) -> Span | None:
        name = weights.removesuffix(".weight") + ".scale"
        if name not in self.left:
            return None
        if (tensor := self._claim(name, (count,))).element != "float32":
            raise self._mismatch(f"{name} is {tensor.type_name}, where localmla reads F32")
        return tensor.span

    def _claim(self, name: str, shape: Shape) -> TensorInfo:
        if name not in self.left:
            raise self._mismatch(f"{name} is missing")
        if _squeezed(found := self.left[name].shape) != _squeezed(shape):
            raise self._mismatch(f"{name} has the shape {list(found)} in place of {list(shape)}")
        return self.left.pop(name)

    def _mismatch(self, problem: str) -> ModelError:
        return ModelError(f"In {self.title}, the tensor {problem}. {self.advice}")


def _squeezed(shape: Shape) -> Shape:
    """llama.cpp's tools drop leading axes of size 1."""
    return tuple(itertools.dropwhile(lambda side: side == 1, shape))
