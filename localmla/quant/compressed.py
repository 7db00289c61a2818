"""Writes matrices and their config in compressed-tensors' layout, or nf4 in bitsandbytes'.

int3 and int2 have a layout of their own. Like nf4's, their tensors describe themselves.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from localmla.checkpoint.inventory import Entry
from localmla.checkpoint.packings import bits, fp4, nf4, trellis
from localmla.formats.format import W8A8, WHOLE_ROW, Format, unsupported
from localmla.formats.matrix import Matrix

# The elements that compressed-tensors has.
_TYPES = {"int4": "int", "int8": "int", "fp8": "float", "mxfp4": "float", "nvfp4": "float"}
# By these, Granite, Gemma, gpt-oss and Inkling are known.
_MARKS_OF_STACKS = (".router.layer", ".router.proj", ".router", ".attn.wq_du")
_FP4_SCALES = {
    "mxfp4": {"strategy": "group", "scale_dtype": "torch.uint8"},
    "nvfp4": {"strategy": "tensor_group", "scale_dtype": "torch.float8_e4m3fn"},
}


def tensors_of(entry: Entry, matrix: Matrix) -> dict[str, Tensor]:
    if matrix.scales is None:
        name = entry.name if entry.role == "vector" else f"{entry.name}.weight"
        return {name: matrix.codes.contiguous()}
    writers = {
        **dict.fromkeys(_TYPES, _compressed_parts),
        **dict.fromkeys(fp4.GROUPS, fp4.tensors_of),
        "nf4": nf4.tensors_of,
        **dict.fromkeys(("int3", "int2"), trellis.tensors_of),
    }
    if (element := matrix.format.element) not in writers:
        raise unsupported(element, "the writer of model folders")
    parts = writers[element](matrix)
    return {f"{entry.name}.{name}": bits.row_major(tensor) for name, tensor in parts.items()}


def _compressed_parts(matrix: Matrix) -> dict[str, Tensor]:
    rows, columns, format = matrix.layout
    assert matrix.scales is not None
    codes, parts = matrix.codes, {"weight_scale": matrix.scales}
    if matrix.order is not None:  # the file has the inputs' order, and each column's group
        places = matrix.order.argsort()
        codes = bits.permuted(codes, places, format)
        parts["weight_g_idx"] = (places // format.group).int()
    if matrix.zeros is not None:
        parts["weight_zero_point"] = bits.pack(matrix.zeros.T, format).T
    if _storage(format) == "float-quantized":
        return {"weight": codes.view(torch.float8_e4m3fn), **parts}
    if _storage(format) == "int-quantized":
        return {"weight": (codes.view(torch.uint8) ^ 128).view(torch.int8), **parts}
    return {"weight_packed": codes, **parts, "weight_shape": torch.tensor([rows, columns])}


def _storage(format: Format) -> str:
    if format.element in fp4.GROUPS:
        return f"{format.element}-pack-quantized"
    if format.element == "fp8":
        return "float-quantized"
    by_channel = format.element == "int8" and format.group == WHOLE_ROW and not format.zeros
    return "int-quantized" if by_channel else "pack-quantized"


def quantization_config(formats: Mapping[Entry, Format]) -> dict[str, Any]:
    """Empty for a model of floats that needs none.

    Where transformers would load wrong weights and go on, the config makes it stop.
    """
    elements = {format.element for format in formats.values() if format.quantized}
    stop = "experts stored singly" if _experts_are_misread(formats) else None
    if any(format.has_trellis for format in formats.values()):
        stop = "trellis-coded"
    if elements <= {"nf4"} and not stop:
        return nf4.quantization_config(formats) if elements else {}
    groups = [config_group(format, targets) for format, targets in _targets(formats).items()]
    storages = {group["format"] for group in groups} or {"pack-quantized"}
    expert_formats = _expert_formats(formats)
    # transformers unpacks all experts by the first group, leaves out their NVFP4 factors, and
    # checks the status only if there is a group. One that names no module makes it stop each time.
    if len(expert_formats) > 1 or Format.of_blocks("nvfp4") in expert_formats or not groups:
        groups.insert(0, config_group(W8A8, ["re:^no module: stops a misreading of experts$"]))
    return {
        "quant_method": "compressed-tensors",
        "format": storages.pop() if len(storages) == 1 else "mixed-precision",
        "quantization_status": f"{stop}: run with localmla" if stop else "compressed",
        "ignore": [],
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
    }


def _experts_are_misread(formats: Mapping[Entry, Format]) -> bool:
    """transformers knows some families' experts only as stacks, and makes up random ones otherwise.

    A packed embedding makes it fail before it gets there.
    """
    stacked = any(entry.name.endswith(_MARKS_OF_STACKS) for entry in formats)
    embeddings = (format for entry, format in formats.items() if entry.role == "embedding")
    return stacked and not any(f.integer and _storage(f) == "pack-quantized" for f in embeddings)


def _expert_formats(formats: Mapping[Entry, Format]) -> set[Format]:
    """Of those that transformers loads."""
    return {f for e, f in formats.items() if e.role == "expert" and not e.name.startswith("mtp.")}


def _targets(formats: Mapping[Entry, Format]) -> dict[Format, list[str]]:
    """One pattern serves all layers if they agree, and otherwise lists its layers.

    The experts of a layer are named one by one if they differ.
    """
    patterns: dict[str, dict[int, dict[str, Format]]] = {}  # by pattern, layer and name
    for entry, format in formats.items():
        pattern = re.sub(r"(?<=\.)\d+(?=\\\.)", r"\\d+", re.escape(entry.name))
        layer = int(match[1]) if (match := re.search(r"layers\.(\d+)", entry.name)) else 0
        patterns.setdefault(pattern, {}).setdefault(layer, {})[entry.name] = format
    targets: dict[Format, list[str]] = {}
    for pattern, layers in sorted(patterns.items()):
        for target, format in _pattern_targets(pattern, layers):
            if format.element in _TYPES:
                targets.setdefault(format, []).append(f"re:{target}$")
    # transformers reads all routed experts by the first group that mentions experts, even shared.
    routed = _expert_formats(formats)
    return {f: targets[f] for f in sorted(targets, key=lambda f: (f not in routed, f))}


def _pattern_targets(
    pattern: str, layers: Mapping[int, Mapping[str, Format]]
) -> Iterator[tuple[str, Format]]:
    layers_of: dict[Format, list[int]] = {}
    for layer, formats in sorted(layers.items()):
        first, *others = set(formats.values())
        if others:
            yield from ((re.escape(name), format) for name, format in formats.items())
        else:
            layers_of.setdefault(first, []).append(layer)
    for format, some in layers_of.items():
        which = r"\d+" if len(some) == len(layers) else f"({'|'.join(map(str, some))})"
        yield pattern.replace(r"\d+", which, 1), format


def config_group(format: Format, targets: list[str]) -> dict[str, Any]:
    kind = {"type": _TYPES[format.element], "num_bits": format.bits}
    span: dict[str, Any] = {"strategy": "group", "group_size": format.group}
    if format.element in fp4.GROUPS:
        span = {**_FP4_SCALES[format.element], "group_size": fp4.GROUPS[format.element]}
    elif format.band > 1:
        span = {"strategy": "block", "block_structure": [format.band, format.group]}
    elif format.group == WHOLE_ROW:
        span = {"strategy": "channel"}
    weights = {**kind, **span, "symmetric": not format.zeros, "dynamic": False}
    if format.ordered:
        weights["actorder"] = "group"
    group = {"format": _storage(format), "targets": targets, "weights": weights}
    if _storage(format).endswith("pack-quantized"):
        return group
    span = {"strategy": "token"}
    if format.band > 1:
        span = {"strategy": "group", "group_size": format.group}
    return {**group, "input_activations": {**kind, **span, "symmetric": True, "dynamic": True}}
