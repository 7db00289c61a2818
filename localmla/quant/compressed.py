"""The stored form of every format: compressed-tensors' names and config, or bitsandbytes' nf4."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from localmla.checkpoint.inventory import Entry
from localmla.checkpoint.packings import bits, nf4
from localmla.checkpoint.packings.recast import recast
from localmla.formats.format import W8A8, WHOLE_ROW, Format
from localmla.formats.matrix import NF4_LEVELS, Matrix, unpack_codes


def tensors_of(entry: Entry, matrix: Matrix) -> dict[str, Tensor]:
    if matrix.scales is None:
        name = entry.name if entry.role == "vector" else f"{entry.name}.weight"
        return {name: matrix.codes.contiguous()}
    parts = _nf4_parts(matrix) if matrix.format.element == "nf4" else _compressed_parts(matrix)
    return {f"{entry.name}.{name}": bits.row_major(tensor) for name, tensor in parts.items()}


def _compressed_parts(matrix: Matrix) -> dict[str, Tensor]:
    rows, columns, format = matrix.layout
    assert matrix.scales is not None
    codes, parts = matrix.codes, {"weight_scale": matrix.scales}
    if matrix.order is not None:  # the file has the inputs' order, and each column's group
        places = matrix.order.argsort()
        codes = bits.pack(unpack_codes(codes, format).index_select(1, places), format)
        parts["weight_g_idx"] = (places // format.group).int()
    if matrix.zeros is not None:
        parts["weight_zero_point"] = bits.pack(matrix.zeros.T, format).T
    if _storage(format) == "float-quantized":
        return {"weight": codes.view(torch.float8_e4m3fn), **parts}
    if _storage(format) == "int-quantized":
        return {"weight": (codes.view(torch.uint8) ^ 128).view(torch.int8), **parts}
    return {"weight_packed": codes, **parts, "weight_shape": torch.tensor([rows, columns])}


def _nf4_parts(matrix: Matrix) -> dict[str, Tensor]:
    rows, columns, format = matrix.layout
    block = math.gcd(format.group, columns, max(nf4.BLOCK_SIZES))  # blocks run on past a row's end
    scales = recast(matrix, format._replace(group=block, scale="float32")).scales
    assert scales is not None
    state = {"quant_type": "nf4", "blocksize": block, "dtype": "bfloat16", "shape": [rows, columns]}
    return {
        "weight": matrix.codes.contiguous().view(torch.uint8).view(-1, 1),
        "weight.absmax": scales.flatten(),
        "weight.quant_map": torch.tensor(NF4_LEVELS),
        nf4.STATE: torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8),
    }


def _storage(format: Format) -> str:
    if format.element == "fp8":
        return "float-quantized"
    by_channel = format.element == "int8" and format.group == WHOLE_ROW and not format.zeros
    return "int-quantized" if by_channel else "pack-quantized"


def quantization_config(formats: Mapping[Entry, Format]) -> dict[str, Any]:
    """Empty for a model of floats that needs none.

    Where transformers would load wrong weights and go on, the config makes it stop.
    """
    elements = {format.element for format in formats.values() if format.quantized}
    misread = _granite_is_misread(formats)
    if elements <= {"nf4"} and not misread:
        return _bitsandbytes_config(formats) if elements else {}
    groups = [config_group(format, targets) for format, targets in _targets(formats).items()]
    storages = {group["format"] for group in groups} or {"pack-quantized"}
    expert_formats = {format for entry, format in formats.items() if entry.role == "expert"}
    # It unpacks all experts by the first group, and with no group it does not check the status.
    if len(expert_formats) > 1 or not groups:
        groups.insert(0, config_group(W8A8, ["re:^no module: stops a misreading of experts$"]))
    return {
        "quant_method": "compressed-tensors",
        "format": storages.pop() if len(storages) == 1 else "mixed-precision",
        "quantization_status": "experts stored singly: run with localmla"
        if misread
        else "compressed",
        "ignore": [],
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
    }


def _granite_is_misread(formats: Mapping[Entry, Format]) -> bool:
    """transformers knows its experts only as stacks, and makes up random ones in their place.

    A packed embedding stops it before that.
    """
    granite = any(entry.name.endswith(".router.layer") for entry in formats)
    embeddings = (format for entry, format in formats.items() if entry.role == "embedding")
    return granite and not any(f.integer and _storage(f) == "pack-quantized" for f in embeddings)


def _targets(formats: Mapping[Entry, Format]) -> dict[Format, list[str]]:
    """One pattern serves all layers if they agree, and otherwise lists its layers."""
    layers: dict[str, dict[Format, set[int]]] = {}
    for entry, format in formats.items():
        pattern = re.sub(r"(?<=\.)\d+(?=\\\.)", r"\\d+", re.escape(entry.name))
        numbers = map(int, re.findall(r"layers\.(\d+)", entry.name))
        layers.setdefault(pattern, {}).setdefault(format, set()).update(numbers)
    targets: dict[Format, list[str]] = {}
    for pattern, by_format in sorted(layers.items()):
        for format, some in by_format.items():
            if format.quantized and format.element != "nf4":
                which = r"\d+" if len(by_format) == 1 else f"({'|'.join(map(str, sorted(some)))})"
                target = pattern.replace(r"\d+", which, 1)
                targets.setdefault(format, []).append(f"re:{target}$")
    # transformers reads all routed experts by the first group that mentions experts, even shared.
    routed = {format for entry, format in formats.items() if entry.role == "expert"}
    return {f: targets[f] for f in sorted(targets, key=lambda f: (f not in routed, f))}


def config_group(format: Format, targets: list[str]) -> dict[str, Any]:
    kind = {"type": "int" if format.integer else "float", "num_bits": format.bits}
    span: dict[str, Any] = {"strategy": "group", "group_size": format.group}
    if format.band > 1:
        span = {"strategy": "block", "block_structure": [format.band, format.group]}
    elif format.group == WHOLE_ROW:
        span = {"strategy": "channel"}
    weights = {**kind, **span, "symmetric": not format.zeros, "dynamic": False}
    if format.ordered:
        weights["actorder"] = "group"
    group = {"format": _storage(format), "targets": targets, "weights": weights}
    if _storage(format) == "pack-quantized":
        return group
    span = {"strategy": "token"}
    if format.band > 1:
        span = {"strategy": "group", "group_size": format.group}
    return {**group, "input_activations": {**kind, **span, "symmetric": True, "dynamic": True}}


def _bitsandbytes_config(formats: Mapping[Entry, Format]) -> dict[str, Any]:
    floats = {e.name for e, f in formats.items() if not f.quantized and e.role != "vector"}
    if all(entry.role != "head" for entry in formats):
        floats.add("lm_head")  # a tied head is no matrix of its own
    return {
        "quant_method": "bitsandbytes",
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_compute_dtype": "bfloat16",
        "bnb_4bit_use_double_quant": False,
        "llm_int8_skip_modules": sorted(floats),
    }
