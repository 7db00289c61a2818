"""Nemotron's configs, which count each mixer and each MLP as a layer. localmla pairs them."""

import re

from localmla.checkpoint.mixers.gqa import GroupedParser
from localmla.checkpoint.mixers.mamba import parse_mamba
from localmla.checkpoint.mixers.spec import MixerSpec
from localmla.checkpoint.settings import Settings

MAX_HALVES = 256
_LISTS = ("layer_types", "layers_block_type")
_LETTERS = {
    **dict.fromkeys(("mamba", "linear_attention"), "M"),
    **dict.fromkeys(("attention", "full_attention"), "*"),
    "moe": "E",
    "mlp": "-",
}
_MLP_KINDS = {"E": "sparse", "-": "dense"}


def count_pairs(config: Settings) -> int:
    return len(_pairs(config))


def paired_mixers(config: Settings, layers: int) -> list[MixerSpec]:
    mixers = {"M": parse_mamba(config), "*": GroupedParser(has_rope=False).full(config)}
    return [mixers[pair[0]] for pair in _pairs(config)]


def paired_mlp_kinds(config: Settings, layers: int) -> list[str]:
    return [_MLP_KINDS.get(pair[1:], "none") for pair in _pairs(config)]


def _pairs(config: Settings) -> list[str]:
    """Each mixer's letter, and that of the MLP after it, if there is one."""
    key = next((key for key in _LISTS if key in config), "hybrid_override_pattern")
    pattern = config.values.get(key)
    if isinstance(pattern, list):
        pattern = "".join(_LETTERS.get(str(kind), "?") for kind in pattern)
    if not isinstance(pattern, str) or not 0 < len(pattern) <= MAX_HALVES:
        config.refuse(key, f"the types of 1 to {MAX_HALVES} layers")
    pairs = re.findall(r"[M*][E-]?", pattern)
    if "".join(pairs) != pattern:
        config.refuse(key, "Mamba-2 and attention, each followed by one MLP at most")
    return pairs
