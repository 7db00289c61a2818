"""fp4 and MXFP8, as compressed-tensors packs and expands them."""

import hashlib
from typing import NamedTuple

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

from tests.support.sources import (
    FP4_CASES,
    PACKED_MODEL,
    fixture_tensors,
    inventory_of,
    weights_of,
    write_folder,
)
from tests.support.tiny import write_tokenizer

STORAGES = {
    "NVFP4": "nvfp4-pack-quantized",
    "MXFP4": "mxfp4-pack-quantized",
    "MXFP8": "mxfp8-quantized",
}


class Module(NamedTuple):
    group: dict  # of the config
    tensors: dict
    weights: torch.Tensor


def compressed_module(entry, preset):
    """NVFP4's factor comes from the matrix's own largest weight, so no two have the same."""
    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.format = STORAGES[preset]
    weights = weights_of(entry).bfloat16()
    state, factor = {"weight": weights}, None
    if preset == "NVFP4":
        factor = generate_gparam(*weights.float().aminmax())
        state |= {"weight_global_scale": factor, "input_global_scale": torch.ones(1)}
    lows, highs = weights.unflatten(1, (-1, scheme.weights.group_size)).aminmax(dim=2)
    state["weight_scale"], _ = calculate_qparams(lows, highs, scheme.weights, factor)
    compressor = BaseCompressor.get_value_from_registry(scheme.format)
    state = compressor.compress(state, scheme)
    tensors = {f"{entry.name}.{name}": tensor for name, tensor in state.items()}
    expanded = compressor.decompress(state, scheme)["weight"]
    return Module(scheme.model_dump(mode="json"), tensors, expanded)


def compressed(presets):
    """The config, tensors and weights of some entries."""
    modules = {entry: compressed_module(entry, preset) for entry, preset in presets.items()}
    groups = {presets[entry]: module for entry, module in modules.items()}
    config = {
        "quant_method": "compressed-tensors",
        "format": "mixed-precision",
        "config_groups": {f"group_{n}": m.group for n, m in enumerate(groups.values())},
    }
    tensors = {name: tensor for m in modules.values() for name, tensor in m.tensors.items()}
    return config, tensors, {entry: module.weights for entry, module in modules.items()}


def exact_digest(weights):
    """Zero has no sign."""
    return hashlib.sha256((weights.float() + 0).contiguous().numpy()).hexdigest()[:16]


def write_case(folder, case, tensors=None):
    config = {**PACKED_MODEL, "quantization_config": FP4_CASES[case]["config"]}
    return write_folder(folder, config, tensors or fixture_tensors(case))


def write_compressed(folder, config, preset_of):
    """A whole model. `preset_of` is asked about attention, MLPs and experts."""
    entries = [e for e in inventory_of(config) if e.role in ("attention", "mlp", "expert")]
    quantization, tensors, _ = compressed({e: preset_of(e) for e in entries if preset_of(e)})
    write_folder(folder, {**config, "quantization_config": quantization}, tensors)
    write_tokenizer(folder)
    return folder
