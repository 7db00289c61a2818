"""The names and the config section of the compressed-tensors format."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from localmla.checkpoint.formats import Format
from localmla.checkpoint.inventory import Entry
from localmla.checkpoint.matrix import Matrix


def tensors_of(entry: Entry, matrix: Matrix) -> dict[str, Tensor]:
    if matrix.scales is None:
        name = entry.name if entry.role == "vector" else f"{entry.name}.weight"
        return {name: matrix.codes.clone(memory_format=torch.contiguous_format)}
    return {
        f"{entry.name}.weight_packed": matrix.codes.contiguous(),
        f"{entry.name}.weight_scale": matrix.scales.contiguous(),
        f"{entry.name}.weight_shape": torch.tensor(entry.shape),
    }


def quantization_config(formats: Mapping[Entry, Format]) -> dict[str, Any]:
    targets: dict[Format, set[str]] = {}
    for entry, format in formats.items():
        if format.quantized:
            pattern = re.sub(r"(?<=\.)\d+(?=\\\.)", r"\\d+", re.escape(entry.name))
            targets.setdefault(format, set()).add(f"re:{pattern}$")
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "ignore": [],
        "config_groups": {
            f"group_{number}": {
                "format": "pack-quantized",
                "targets": sorted(patterns),
                "weights": {
                    "type": "int",
                    "num_bits": format.bits,
                    "strategy": "group",
                    "group_size": format.group,
                    "symmetric": True,
                    "dynamic": False,
                },
            }
            for number, (format, patterns) in enumerate(sorted(targets.items()))
        },
    }
