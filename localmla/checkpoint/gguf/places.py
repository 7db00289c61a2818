"""Finds each entry among a GGUF file's tensors, from the header alone."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from localmla.checkpoint.architecture import Architecture
from localmla.checkpoint.gguf.config import facts_of, family_of
from localmla.checkpoint.gguf.header import Header, TensorInfo
from localmla.checkpoint.gguf.rope import FACTOR_TENSORS
from localmla.checkpoint.inventory import Entry, Inventory
from localmla.checkpoint.mixers.delta import GatedDelta
from localmla.checkpoint.mixers.gqa import GroupedAttention
from localmla.checkpoint.mixers.mla import LatentAttention
from localmla.checkpoint.mixers.spec import MixerSpec, Shape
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
    "sinks": "attn_sinks",
}
_DELTA_TENSORS = {
    "in_proj_qkvz": "ssm_in.weight",
    "in_proj_qkv": "attn_qkv.weight",
    "in_proj_z": "attn_gate.weight",
    "in_proj_ba": "ssm_ba.weight",
    "in_proj_b": "ssm_beta.weight",
    "in_proj_a": "ssm_alpha.weight",
    "conv1d.weight": "ssm_conv1d.weight",
    "A_log": "ssm_a",
    "dt_bias": "ssm_dt.bias",
    "norm.weight": "ssm_norm.weight",
    "out_proj": "ssm_out.weight",
}
# Some files hold two of those as one, the first above the second.
_DELTA_PAIRS = {
    "attn_qkv_gate.weight": ("in_proj_qkv", "in_proj_z"),
    "ssm_beta_alpha.weight": ("in_proj_b", "in_proj_a"),
}
_ROUTER_VECTORS = {
    "bias": "exp_probs_b.bias",
    "logit_bias": "ffn_gate_inp.bias",
    "scale": "ffn_gate_inp.scale",
    "per_expert_scale": "ffn_down_exps.scale",  # it may include NVFP4's factors
}
_EXTRA_NORMS = {
    "post_attention_layernorm": "post_attention_norm.weight",
    "post_feedforward_layernorm": "post_ffw_norm.weight",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2.weight",
    "post_feedforward_layernorm_1": "post_ffw_norm_1.weight",
    "post_feedforward_layernorm_2": "post_ffw_norm_2.weight",
    "layer_scalar": "layer_output_scale.weight",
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
    offset: float = 0.0  # that the converter has added to a norm's weights
    is_decay: bool = False  # whether it holds -exp of the entry

    def format(self, entry: Entry) -> Format:
        """The file's own, wherever the kernels take it."""
        is_quantized = self.element == "fp8" or self.element in BLOCKS
        if entry.role in ("vector", "router"):
            is_computed = is_quantized or self.factor or self.offset or self.is_decay
            return Format("float32" if is_computed else self.element)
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
    """With each mixer's matrices cut and ordered as the file has them."""
    facts, tiled = facts_of(header), family_of(header).tiled_values
    is_split, is_fused = not facts.has("attn_kv_b.weight"), facts.has("ssm_in.weight")

    def stored(mixer: MixerSpec) -> MixerSpec:
        if isinstance(mixer, LatentAttention):  # early files have `kv_b_proj` whole
            return dataclasses.replace(mixer, split_kv_up=is_split)
        if isinstance(mixer, GatedDelta):
            return dataclasses.replace(
                mixer,
                fused_qkvz=mixer.fused_qkvz and is_fused,
                tiled_values=tiled and facts.flag("ssm.v_head_reordered", True),
            )
        return mixer

    layers = (dataclasses.replace(each, mixer=stored(each.mixer)) for each in architecture.layers)
    return dataclasses.replace(architecture, layers=tuple(layers))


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
                is_second = self.architecture.mtp_apart and layer > len(self.architecture.layers)
                if is_second or f"blk.{layer}.nextn.eh_proj.weight" not in self.left:
                    break
                places.update(self._mtp_parts(layer, places[self.inventory.final_norm]))
            places.update([*self._mixer(layer), *self._others(layer), *self._experts(layer)])
        if surplus := sorted(name for name in self.left if not name.endswith(_UNUSED)):
            more = f" (and {len(surplus) - 1} more)" if len(surplus) > 1 else ""
            raise self._mismatch(f"{surplus[0]:.80}{more} has no place in this model")
        return places

    def _mixer(self, layer: int) -> Placed:
        spec, entries = self.architecture.layer(layer).mixer, self.inventory.mixer(layer)
        if isinstance(spec, GatedDelta):
            yield from self._delta(layer)
            return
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
        yield from placed[2:]

    def _delta(self, layer: int) -> Placed:
        entries = self.inventory.mixer(layer)
        for name, pair in _DELTA_PAIRS.items():
            if f"blk.{layer}.{name}" in self.left and pair[0] in entries:
                yield from self._rows(f"blk.{layer}.{name}", [entries.pop(short) for short in pair])
        for short, entry in entries.items():
            shape = entry.shape[::2] if short == "conv1d.weight" else None
            [(_, place)] = self._rows(f"blk.{layer}.{_DELTA_TENSORS[short]}", [entry], shape)
            yield entry, place._replace(is_decay=short == "A_log")

    def _others(self, layer: int) -> Placed:
        """The router's vectors come first, so that their `.scale` is taken for no matrix's."""
        inventory = self.inventory
        router, dense = inventory.router(layer), inventory.dense_mlp(layer)
        shared = "_shexp" if router and self.architecture.names.shared else ""
        norms = "attn_norm.weight", f"{self.family.mlp_norm}.weight"
        biases = (f"{name}_exps.bias" for name in _MLP)
        for entry, name in (
            *zip(inventory.norms(layer), norms, strict=True),
            *((e, _ROUTER_VECTORS[key]) for key, e in inventory.router_vectors(layer).items()),
            *((e, _EXTRA_NORMS[key]) for key, e in inventory.extra_norms(layer).items()),
            *((entry, "ffn_gate_inp.weight") for entry in router[:1]),
            *((e, "ffn_gate_inp_shexp.weight") for e in [inventory.dense_gate(layer)] if e),
            *zip(inventory.expert_biases(layer), biases, strict=False),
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
        entries = self.inventory.mtp_parts(layer)
        entries.update(zip(("embed_tokens", "shared_head.head"), tables, strict=True))
        for short, entry in entries.items():
            name = f"blk.{layer}.nextn.{short.replace('.', '_')}.weight"
            if short == "shared_head.norm" and name not in self.left:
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
            offset = self.inventory.gain_offset(entry)
            yield entry, Place(tensor.element, Span(file, start, stop), factor, offset=offset)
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
