"""Reads the mixers of families in which a layer's type decides more than its window."""

import dataclasses
from dataclasses import dataclass

from localmla.checkpoint.mixers.delta import parse_delta
from localmla.checkpoint.mixers.gqa import (
    FULL,
    WINDOW,
    GroupedAttention,
    GroupedParser,
    layer_types,
)
from localmla.checkpoint.mixers.spec import MixerSpec
from localmla.checkpoint.settings import Settings

_LINEAR = "linear_attention"
_GATED = GroupedParser(
    qk_norm="each head", biased="qkv and output", partial_rope=True, multi_axis_rope=True
)
_NORMED = GroupedParser(qk_norm="each head", biased="qkv and output", proportional_rope=True)
_SHAPE_KEYS = ("head_dim", "num_key_value_heads")


@dataclass(frozen=True)
class HybridParser:
    """Qwen's: the gated delta rule, and in some layers GQA with an output gate."""

    fused: bool = False  # see `GatedDelta.fused_qkvz`
    gates: tuple[str, ...] = ("silu", "swish")  # the values of `output_gate_type` that it heeds

    def __call__(self, config: Settings, layers: int) -> list[MixerSpec]:
        if not config.flag("attn_output_gate", True):
            config.refuse("attn_output_gate", "true in this family")
        mixers = {
            _LINEAR: parse_delta(config, self.fused, self.gates),
            FULL: dataclasses.replace(_GATED.full(config), output_gate=True),
        }
        period = config.whole("full_attention_interval", 4)
        return [mixers[kind] for kind in layer_types(config, layers, _LINEAR, period)]


def two_head_shapes(config: Settings, layers: int) -> list[GroupedAttention]:
    """Gemma's: layers with a window and those without differ in their heads and their rope."""
    if config.values.get("use_bidirectional_attention") not in (None, "vision"):
        config.refuse("use_bidirectional_attention", "text whose tokens see only earlier ones")
    kinds = [*layer_types(config, layers, WINDOW, 6)[:-1], FULL]  # as transformers forces it
    ropes, mixers = config.section("rope_parameters"), []
    for kind, shape in zip(kinds, _head_shapes(config, kinds), strict=True):
        if kind not in ropes:
            ropes.refuse(kind, "a rope for each type of layer")
        values = {**config.values, **shape, "rope_parameters": ropes.section(kind).values}
        mixer = dataclasses.replace(
            _NORMED.full(Settings(values, config.origin)),
            scale=1.0,
            window=config.whole("sliding_window") if kind == WINDOW else None,
            value_norm=True,
            keys_as_values=kind == FULL and config.flag("attention_k_eq_v"),
        )
        mixers.append(mixer)
    return mixers


def _head_shapes(config: Settings, kinds: list[str]) -> list[dict[str, int]]:
    """What each layer has in place of the config's own keys. transformers saves it by layer."""
    if "per_layer_config" not in config:
        full = {"head_dim": config.whole("global_head_dim", 512)}
        if config.flag("attention_k_eq_v") and "num_global_key_value_heads" in config:
            full["num_key_value_heads"] = config.whole("num_global_key_value_heads")
        return [full if kind == FULL else {} for kind in kinds]
    shapes: dict[str, dict[str, int]] = {str(number): {} for number in range(len(kinds))}
    by_layer = config.section("per_layer_config")
    for name in by_layer.values:
        if (number := name.lstrip("0") or "0") not in shapes:
            by_layer.refuse(name, f"only the numbers of its {len(kinds)} layers there")
        for key in (layer := by_layer.section(name)).values:
            if key not in _SHAPE_KEYS:
                layer.refuse(key, f"layers that differ only in {' and '.join(_SHAPE_KEYS)}")
            shapes[number][key] = layer.whole(key)
    return list(shapes.values())
