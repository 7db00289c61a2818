"""The formats of an export, and the `quantization_config` that declares them.

The bulk (routed experts, or the MLPs of a model with none) has one format, and the rest is floats.
That is how Kimi K2.5 is published, so it is the layout that the engines support best.
"""

import re
from collections.abc import Mapping
from typing import Any

from localmla.checkpoint.inventory import Entry
from localmla.formats.format import FP8, GROUP_SIZES, Format
from localmla.quant.compressed import config_group

_BFLOAT16 = Format("bfloat16")
_FINEST = min(GROUP_SIZES)  # splits best over GPUs, whose shares of a row must be whole groups
_INT8 = Format("int8", _FINEST)
_SHARED = re.compile(r"\.shared_experts?\.")
# What only some families have, and stays in floats.
_FURTHER = (
    *(r"\.linear_attn\..*", r"\.shared_expert\..*", r"\.shared_expert_gate$"),
    *(r"hyper_connection.*", r"\.ple\..*"),
    r"\.mixer\.(in|out|[qkvo]|fc[12]_latent)_proj$",
)
_DENSE_MLP = r"re:.*\.mlp\.(gate|up|gate_up|down)_proj$"  # engines join gate and up


def export_formats(stored: Mapping[Entry, Format], as_floats: bool = False) -> dict[Entry, Format]:
    role = _bulk_role(stored)
    bulk = _bulk_format({entry: format for entry, format in stored.items() if entry.role == role})
    formats = {entry: _BFLOAT16 if f.quantized else f for entry, f in stored.items()}
    if bulk is None or as_floats:
        return formats
    for entry in formats:
        # SGLang puts shared experts among routed ones in fp8, whatever the config says of them.
        if entry.role == role or (bulk == FP8 and _SHARED.search(entry.name)):
            formats[entry] = bulk
    return formats


def keeps_levels(stored: Format, format: Format) -> bool:
    """Whether the codes can be carried over, with no new rounding but that of the scales."""
    if stored.block:  # doubled, MXFP4's levels are whole numbers, and its scales fit bfloat16
        return stored.element == "mxfp4" and format == _INT8
    if format.integer:
        return stored.integer and not (stored.zeros or stored.ordered)
    return format == FP8 and stored._replace(scale=FP8.scale) == FP8


def _bulk_role(formats: Mapping[Entry, Format]) -> str:
    return "expert" if any(entry.role == "expert" for entry in formats) else "mlp"


def _bulk_format(stored: Mapping[Entry, Format]) -> Format | None:
    """Symmetric integers in groups, or for experts DeepSeek's fp8; either with no short group."""
    formats, shapes = set(stored.values()), {entry.shape for entry in stored}
    if not any(f.quantized for f in formats) or any(columns % _FINEST for _, columns in shapes):
        return None
    whole_blocks = all(side % FP8.group == 0 for shape in shapes for side in shape)
    if (
        _bulk_role(stored) == "expert"
        and whole_blocks
        and all(keeps_levels(format, FP8) for format in formats)
    ):
        return FP8
    if any(format.block or not keeps_levels(format, _INT8) for format in formats):
        return _INT8
    group = min(format.group for format in formats)
    if group not in GROUP_SIZES or any(columns % group for _, columns in shapes):
        group = _FINEST
    return Format(max(formats, key=lambda format: format.bits).element, group)


def quantization_config(formats: Mapping[Entry, Format]) -> dict[str, Any]:
    bulk = next((format for format in formats.values() if format.quantized), None)
    if bulk is None:
        return {}
    if bulk == FP8:
        floats = [e.name for e, f in formats.items() if not f.quantized and e.role != "vector"]
        return {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": [FP8.band, FP8.group],
            "modules_to_not_convert": floats,
        }
    ignored = ["lm_head", r"re:.*\.self_attn\..*"]
    ignored += (
        f"re:.*{each}" for each in _FURTHER if any(re.search(each, e.name) for e in formats)
    )
    dense = _DENSE_MLP
    if any(".mixer." in entry.name for entry in formats):
        dense = dense.replace("mlp", "mixer")
    target = dense  # vLLM leaves MiniCPM3's q_a_proj no name to be ignored by
    if _bulk_role(formats) == "expert":
        ignored += [r"re:.*\.gate$", r"re:.*\.shared_experts\..*", dense]
        target = "Linear"
    group = config_group(bulk, [target])
    return {
        "quant_method": "compressed-tensors",
        "format": group["format"],
        "quantization_status": "compressed",
        "ignore": ignored,
        "config_groups": {"group_0": group},
    }


def stored_name(name: str, format: Format) -> str:
    """DeepSeek's fp8 has a name of its own for the same scales."""
    return f"{name}_inv" if format == FP8 and name.endswith(".weight_scale") else name
