"""Finds each entry among a GGUF file's tensors, from the header alone."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from localmla.checkpoint.architecture import Architecture
from localmla.checkpoint.gguf.config import facts_of, family_of
from localmla.checkpoint.gguf.header import Header, TensorInfo
from localmla.checkpoint.gguf.names import (
    HALVES,
    MLP,
    PAIRS,
    Form,
    Named,
    blocks_of,
    expert_names,
    mixer_names,
    mtp_names,
    other_names,
    outer_names,
    table_names,
)
from localmla.checkpoint.gguf.rope import FACTOR_TENSORS
from localmla.checkpoint.inventory import Entry, Inventory
from localmla.checkpoint.mixers.channel_delta import ChannelDelta
from localmla.checkpoint.mixers.delta import GatedDelta
from localmla.checkpoint.mixers.gqa import GroupedAttention
from localmla.checkpoint.mixers.indexed_gqa import IndexedGroupedAttention
from localmla.checkpoint.mixers.mla import LatentAttention
from localmla.checkpoint.mixers.spec import MixerSpec, Shape
from localmla.checkpoint.shards import Span
from localmla.errors import ModelError
from localmla.formats.blocks import BLOCKS
from localmla.formats.format import WHOLE_ROW, Format

# The scales that other engines round activations and the cache with, and a bias for images.
_UNUSED = (".input_scale", ".k_scale", ".v_scale", ".exp_probs_b_vl.bias", *FACTOR_TENSORS)
_ADVICE = "The file is damaged, or of a variant that localmla does not run."
_ADVICE_ON_BASE = "Name the model that it was made from with --base, or leave that out."


class Place(NamedTuple):
    """An entry's bytes: a whole tensor, or a run of its rows."""

    element: str
    span: Span
    factor: Span | None = None  # of a float32 that multiplies every weight
    paired_width: int = 0  # of a head whose rows i and i + width / 2 lie side by side
    offset: float = 0.0  # that the converter has added to a norm's weights
    form: Form = "plain"

    def format(self, entry: Entry) -> Format:
        """The file's own, wherever the kernels take it."""
        is_quantized = self.element == "fp8" or self.element in BLOCKS
        if entry.role in ("vector", "router"):
            is_computed = is_quantized or self.factor or self.offset or self.form == "decay"
            return Format("float32" if is_computed or self.element == "int32" else self.element)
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
        if isinstance(mixer, IndexedGroupedAttention):
            return dataclasses.replace(mixer, split_index=True)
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
        places, layers = (
            dict(map(self._outer, outer_names(self.inventory))),
            self.architecture.layers,
        )
        for layer in range(len(layers) + 1) if self.architecture.mtp_apart else itertools.count():
            block = blocks_of(self.inventory, layer)[0]
            if layer >= len(layers):
                if f"{block}.nextn.eh_proj.weight" not in self.left:
                    break
                places.update(self._mtp_parts(layer, places[self.inventory.final_norm]))
            places.update(self._mixer(layer, block))
            others = other_names(self.inventory, layer, self.family.mlp_norm)
            places.update(self._each(others, block))
            places.update(self._experts(layer))
            for entries, name, shape in table_names(self.inventory, layer):
                places.update(self._rows(name, entries, shape))
        if surplus := sorted(name for name in self.left if not name.endswith(_UNUSED)):
            more = f" (and {len(surplus) - 1} more)" if len(surplus) > 1 else ""
            raise self._mismatch(f"{surplus[0]:.80}{more} has no place in this model")
        return places

    def _one(self, named: Named) -> tuple[Entry, Place]:
        [(entry, place)] = self._rows(named.name, [named.entry], named.shape)
        return entry, place._replace(form=named.form)

    def _each(self, names: Iterable[Named], block: str) -> Placed:
        by_name = {named.name: named for named in names}
        for pair in PAIRS.items():
            whole, *parts = (f"{block}.{name}.weight" for name in (pair[0], *pair[1]))
            if whole in self.left and parts[0] in by_name:
                yield from self._rows(whole, [by_name.pop(part).entry for part in parts])
        yield from map(self._one, by_name.values())

    def _outer(self, named: Named) -> tuple[Entry, Place]:
        entry = named.entry
        padding = entry._replace(shape=(named.shape[0] - entry.shape[0], *entry.shape[1:]))
        return next(self._rows(named.name, [entry, padding] if padding.shape[0] else [entry]))

    def _mixer(self, layer: int, block: str) -> Placed:
        spec, names = self.architecture.layer(layer).mixer, mixer_names(self.inventory, layer)
        if isinstance(spec, GroupedAttention):
            for tensor in ("weight", "bias") if spec.qkv_bias else ("weight",):
                shorts = [f"{short}.{tensor}".removesuffix(".weight") for short in spec.inputs]
                yield from self._qkv(f"{block}.attn_qkv.{tensor}", spec, [*map(names.pop, shorts)])
        if isinstance(spec, ChannelDelta) and (fused := f"{block}.attn_qkv.weight") in self.left:
            yield from self._rows(fused, [names.pop(short).entry for short in spec.inputs[:3]])
        yield from self._each(names.values(), block)
        if spec != spec.standalone:  # early files repeat the indexer whose choice a layer shares
            for name in [name for name in self.left if name.startswith(f"{block}.indexer.")]:
                del self.left[name]
        if "kv_b_proj" in names:  # some files have both forms
            for half in HALVES:
                self.left.pop(f"{block}.{half}.weight", None)

    def _qkv(self, fused: str, spec: GroupedAttention, parts: list[Named]) -> Placed:
        if fused in self.left:
            placed = list(self._rows(fused, [part.entry for part in parts]))
        else:
            placed = list(map(self._one, parts))
        for entry, place in placed[:2]:
            yield entry, place._replace(paired_width=spec.head_width * self.family.paired_rope)
        yield from placed[2:]

    def _experts(self, layer: int) -> Placed:
        if not (experts := self.inventory.experts(layer)):
            return
        block, names = blocks_of(self.inventory, layer)[1], MLP[-len(experts[0]) :]
        if f"{block}.ffn_down.0.weight" in self.left:  # as in the first files of Mixtral
            for number, expert in enumerate(experts):
                for name, entry in zip(names, expert, strict=True):
                    yield from self._rows(f"{block}.{name}.{number}.weight", [entry])
            return
        fused = f"{block}.ffn_gate_up_exps.weight" in self.left
        for entries, name, shape in expert_names(self.inventory, layer, fused):
            yield from self._rows(name, entries, shape, len(experts))

    def _mtp_parts(self, layer: int, final_norm: Place) -> Placed:
        tables = self.inventory.mtp_tables(layer)
        for short, (entry, name, *_) in mtp_names(self.inventory, layer).items():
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
