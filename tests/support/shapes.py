import functools
import re
from dataclasses import replace

from localmla.checkpoint.config import parse_architecture
from localmla.checkpoint.mixers.mla import LatentAttention
from localmla.checkpoint.settings import Settings
from localmla.formats.format import W8A8, Format
from localmla.quant.random_weights import RandomWeights
from localmla.quant.recipe import Recipe
from tests.support.published import cut

IMPORTED = {
    "awq": Format("int4", 128, "float16", zeros=True),
    "gptq": Format("int4", 128, "float16", zeros=True, ordered=True),
}
SCHEMES = ["w8a8", "fp8", "nf4", "int3", "int2", *IMPORTED]  # besides the default
# The type of most matrices, and the one for rows that 256 does not divide.
GGUF_MIXES = {
    "q4_k_m": ("q4_k", "q5_0"),
    "iq3_xxs": ("iq3_xxs", "iq4_nl"),
    "fp4": ("nvfp4", "mxfp4"),
}


def formats(architecture, scheme):
    """One of our schemes, or what a ready-quantized model holds."""
    if scheme == "mixed":
        return functools.partial(_mixed_format, architecture)
    if scheme in GGUF_MIXES:
        return functools.partial(_gguf_format, architecture, *GGUF_MIXES[scheme])
    if scheme not in IMPORTED:
        return functools.partial(Recipe(scheme).format, architecture)
    packed = ("attention", "mlp", "expert")
    return lambda entry: IMPORTED[scheme] if entry.role in packed else Format("float16")


def _mixed_format(architecture, entry):
    """Matrices that are multiplied as one differ: values from keys, up from gate, odd experts."""
    if re.search(r"(v_proj|kv_a_proj_with_mqa)$", entry.name):
        return W8A8
    if re.search(r"(shared_experts|experts\.\d*[13579])\.(up_proj|w3)$", entry.name):
        return IMPORTED["awq"]._replace(group=32)
    return Recipe().format(architecture, entry)


def _gguf_format(architecture, bulk, narrow, entry):
    """Like llama-quantize's mixes, which give more bits to the head and to some down matrices."""
    if entry.role in ("router", "vector"):
        return Format("float32")
    if entry.role == "head" or (bulk == "q4_k" and _is_favoured_down(architecture, entry)):
        bulk, narrow = "q6_k", "q8_0"
    return Format.of_blocks(narrow if entry.shape[1] % 256 else bulk)


def _is_favoured_down(architecture, entry):
    if not (found := re.search(r"layers\.(\d+)\..*(down_proj|w2)$", entry.name)):
        return False
    layer, layers = int(found[1]), len(architecture.layers)
    return not layers // 8 <= layer < 7 * layers // 8 or (layer - layers // 8) % 3 == 2


def as_in_gguf(architecture):
    """With MLA's up-projection in two halves."""

    def split(layer):
        if not isinstance(layer.mixer, LatentAttention):
            return layer
        return replace(layer, mixer=replace(layer.mixer, split_kv_up=True))

    return replace(architecture, layers=tuple(map(split, architecture.layers)))


def random_model(shape, layers=2, scheme="int4", **changes):
    config = cut(shape, layers)
    if "ple_layer_ids" in config and "vocab_size" in changes:  # its n-grams shrink with its tokens
        config.update(ngram_vocab_size_base=100_000, eos_token_id=7)
    architecture = parse_architecture(Settings(config | changes, shape))
    if scheme in GGUF_MIXES:
        architecture = as_in_gguf(architecture)
    return RandomWeights(architecture, formats(architecture, scheme))
