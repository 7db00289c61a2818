"""What a config says about how its weights are packed. It needs no torch."""

import re
from pathlib import Path
from typing import Literal, NamedTuple

from localmla.checkpoint.settings import Settings
from localmla.formats.format import WHOLE_ROW

Method = Literal["none", "fp8", "compressed-tensors", "awq", "gptq", "bitsandbytes"]
# Where AWQ's and GPTQ's tools put their settings before config.json had a place for them.
PACKING_FILES = {"quant_config.json": "awq", "quantize_config.json": "gptq"}

_UNROTATED = "weights that take their inputs unrotated"
_COMPRESSED_FORMATS = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "mxfp4-pack-quantized",
    "nvfp4-pack-quantized",
    "mxfp8-quantized",
    "mixed-precision",
)


class Scheme(NamedTuple):
    """One way of rounding. A checkpoint may mix several."""

    bits: int
    group: int
    band: int = 1
    symmetric: bool = True
    integer: bool = True


class Quantization(NamedTuple):
    method: Method = "none"
    schemes: tuple[Scheme, ...] = ()
    variant: str = ""  # AWQ's gemm or gemv; GPTQ's gptq or gptq_v2
    reordered: bool = False  # whether g_idx may reorder columns


def read_quantization(folder: Path, config: Settings) -> Quantization:
    if "quantization_config" in config:
        return parse_quantization(config.section("quantization_config"))
    for name, method in PACKING_FILES.items():
        if (folder / name).is_file():
            return parse_quantization(Settings.read(folder / name).over({"quant_method": method}))
    return Quantization()


def parse_quantization(settings: Settings) -> Quantization:
    parsers = {
        "fp8": _block_fp8,
        "compressed-tensors": _compressed_tensors,
        "awq": _awq,
        "gptq": _gptq,
        "bitsandbytes": _bitsandbytes,
        **dict.fromkeys(("mxfp4", "mxfp8", "modelopt"), _told_by_tensors),
    }
    implied = "modelopt" if "quant_algo" in settings else None
    return parsers[settings.choice("quant_method", tuple(parsers), implied)](settings)


def _told_by_tensors(settings: Settings) -> Quantization:
    """These mix formats by module, and config.json may say little or nothing of that."""
    if re.search("AWQ|SVD|_SQ|INT|W8A16", str(settings.values.get("quant_algo")).upper()):
        settings.refuse("quant_algo", "NVFP4, MXFP4, MXFP8 or FP8, with no smoothing")
    return Quantization()


def _block_fp8(settings: Settings) -> Quantization:
    band, group = _block(settings, "weight_block_size")
    return Quantization("fp8", (Scheme(8, group, band, integer=False),))


def _compressed_tensors(settings: Settings) -> Quantization:
    settings.choice("format", _COMPRESSED_FORMATS)
    if settings.section("transform_config").values:
        settings.refuse("transform_config", _UNROTATED)
    groups = settings.section("config_groups")
    cases = [groups.section(name).section("weights") for name in groups.values]
    cases = [case for case in cases if case.values and not _is_fp4(case)]
    schemes = dict.fromkeys(map(_compressed_scheme, cases))
    reordered = any(case.values.get("actorder") in (True, "group", "dynamic") for case in cases)
    return Quantization("compressed-tensors", tuple(schemes), reordered=reordered)


def _is_fp4(weights: Settings) -> bool:
    """Its tensors tell the rest."""
    return (weights.values.get("type"), weights.values.get("num_bits")) == ("float", 4)


def _compressed_scheme(weights: Settings) -> Scheme:
    integer = weights.choice("type", ("int", "float"), "int") == "int"
    bits = weights.whole("num_bits", 8, least=2 if integer else 8, most=8)
    symmetric = weights.flag("symmetric", True)
    if not (integer or symmetric):
        weights.refuse("symmetric", "true for fp8")
    group = _group(weights, "group_size", -1)
    implied = "group" if group < WHOLE_ROW else "channel" if "group_size" in weights else "tensor"
    strategy = weights.choice("strategy", ("group", "channel", "tensor", "block"), implied)
    band = WHOLE_ROW if strategy == "tensor" else 1
    if strategy == "block":
        band, group = _block(weights, "block_structure")
    return Scheme(bits, group, band, symmetric, integer)


def _awq(settings: Settings) -> Quantization:
    settings.whole("w_bit" if "w_bit" in settings else "bits", 4, least=4, most=4)
    if settings.values.get("backend") == "llm-awq":
        settings.refuse("backend", "AutoAWQ's packing")
    group = _group(settings, "q_group_size" if "q_group_size" in settings else "group_size", 128)
    keys = ("version", "checkpoint_format", "format")
    key = next((key for key in keys if key in settings), "version")
    variant = settings.choice(key, ("gemm", "gemv"), "gemm")
    return Quantization("awq", (Scheme(4, group, symmetric=False),), variant)


def _gptq(settings: Settings) -> Quantization:
    if settings.flag("is_marlin_format"):
        settings.refuse("is_marlin_format", "GPTQ's own packing")
    if "rotation" in settings:
        settings.refuse("rotation", _UNROTATED)
    key = "checkpoint_format" if "checkpoint_format" in settings else "format"
    variant = settings.choice(key, ("gptq", "gptq_v2"), "gptq")
    dynamic = settings.section("dynamic")  # GPTQModel's exceptions for some modules
    exceptions = [name for name in dynamic.values if not name.startswith("-:")]
    cases = [settings, *(dynamic.section(name).over(settings.values) for name in exceptions)]
    reordered = any(case.flag("desc_act", True) for case in cases)
    return Quantization("gptq", tuple(dict.fromkeys(map(_gptq_scheme, cases))), variant, reordered)


def _gptq_scheme(settings: Settings) -> Scheme:
    if (bits := settings.whole("bits")) not in (2, 3, 4, 8):
        settings.refuse("bits", "2, 3, 4 or 8")
    return Scheme(bits, _group(settings, "group_size", -1), symmetric=settings.flag("sym"))


def _bitsandbytes(settings: Settings) -> Quantization:
    if settings.flag("load_in_8bit"):
        settings.refuse("load_in_8bit", "nf4, or the unquantized model")
    settings.choice("bnb_4bit_quant_type", ("nf4",))
    return Quantization("bitsandbytes")


def _group(settings: Settings, key: str, default: int) -> int:
    group = settings.whole(key, default, least=-1)
    return group if group > 0 else WHOLE_ROW


def _block(settings: Settings, key: str) -> tuple[int, int]:
    sides = settings.numbers(key, 2)
    if any(type(side) is not int or side > WHOLE_ROW for side in sides):
        settings.refuse(key, "two whole numbers")
    return int(sides[0]), int(sides[1])
