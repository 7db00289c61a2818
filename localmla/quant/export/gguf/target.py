"""A model as llama.cpp wants it: under which architecture, cut how, and in which tensors."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

from localmla.checkpoint.architecture import Architecture, LayerSpec
from localmla.checkpoint.gguf.families import GGUF_FAMILIES
from localmla.checkpoint.gguf.names import (
    Stack,
    expert_names,
    mixer_names,
    mtp_names,
    other_names,
    outer_names,
    table_names,
)
from localmla.checkpoint.inventory import Inventory
from localmla.checkpoint.mixers.compressed import CompressedAttention
from localmla.checkpoint.mixers.delta import GatedDelta
from localmla.checkpoint.mixers.gqa import GroupedAttention
from localmla.checkpoint.mixers.indexed_gqa import IndexedGroupedAttention
from localmla.checkpoint.mixers.mla import LatentAttention
from localmla.checkpoint.mixers.relative import RelativeAttention
from localmla.errors import ModelError

Attention = GroupedAttention | LatentAttention | RelativeAttention | CompressedAttention
_Mixer = TypeVar("_Mixer")

_NO_TIED_HEAD = ("deepseek4", "glm5-next", "gpt-oss", "inkling2_loop", "minimax-m2")


@dataclass(frozen=True)
class Target:
    name: str  # its `general.architecture`
    architecture: Architecture
    mtp_layers: int = 0

    @classmethod
    def of(cls, source: Architecture, mtp_layers: int = 0) -> "Target":
        names = [name for name, row in GGUF_FAMILIES.items() if source.family in row.families]
        name = names[-1] if source.mixture else names[0]  # Nemotron has one with experts
        architecture = replace(
            source,
            layers=tuple(_converted(layer, name) for layer in source.layers),
            tied_head=source.tied_head and name not in _NO_TIED_HEAD,
            padded_vocabulary=None,
        )
        # llama.cpp takes DeepSeek-V4's MTP layer only from a file of its own.
        return cls(name, architecture, 0 if name == "deepseek4" else mtp_layers)

    @cached_property
    def inventory(self) -> Inventory:
        return Inventory(self.architecture)

    @cached_property
    def attention(self) -> Attention:
        """A layer's that has no window, if there is one."""
        mixers = (layer.mixer for layer in self.architecture.layers)
        if not (attending := [mixer for mixer in mixers if isinstance(mixer, Attention)]):
            raise self.lacks("a model in which no layer attends")
        return min(attending, key=lambda mixer: bool(getattr(mixer, "window", None)))

    def mixer(self, kind: type[_Mixer]) -> _Mixer:
        for layer in self.architecture.layers:
            if isinstance(layer.mixer, kind):
                return layer.mixer
        raise self.lacks(f"a model with no {kind.__name__} layer")

    def tensors(self) -> list[Stack]:
        """All but rope's factors. An MTP layer's own tables are among them."""
        inventory, family = self.inventory, GGUF_FAMILIES[self.name]
        tensors = [Stack((each.entry,), each.name, each.shape) for each in outer_names(inventory)]
        for layer in range(len(self.architecture.layers) + self.mtp_layers):
            named = [
                *mixer_names(inventory, layer).values(),
                *other_names(inventory, layer, family.mlp_norm),
            ]
            if layer >= len(self.architecture.layers):
                named += mtp_names(inventory, layer).values()
            tensors += (Stack((each.entry,), each.name, each.shape) for each in named)
            tensors += expert_names(inventory, layer, fused=self.name == "inkling2_loop")
            tensors += table_names(inventory, layer)
        return tensors

    def lacks(self, what: str) -> ModelError:
        return ModelError(
            f"This model cannot be written as GGUF: llama.cpp's architecture {self.name} has no "
            f"place for {what}. Export it as a folder, for transformers, vLLM or SGLang."
        )


def _converted(layer: LayerSpec, name: str) -> LayerSpec:
    mixer, mlp = layer.mixer, layer.mlp
    if isinstance(mixer, LatentAttention):  # only with the halves does llama.cpp cache the latent
        mixer = replace(mixer, split_kv_up=name != "minicpm3")
    if isinstance(mixer, IndexedGroupedAttention):
        mixer = replace(mixer, split_index=True)
    if isinstance(mixer, GatedDelta):
        mixer = replace(mixer, fused_qkvz=False, tiled_values=GGUF_FAMILIES[name].tiled_values)
    if mlp.mixture and mlp.mixture.kept_groups == mlp.mixture.groups:  # llama.cpp must drop some
        mlp = replace(mlp, mixture=replace(mlp.mixture, groups=1, kept_groups=1))
    return replace(layer, mixer=mixer, mlp=mlp)
