import functools
import re

from localmla.checkpoint.config import parse_architecture
from localmla.checkpoint.settings import Settings
from localmla.formats.format import W8A8, Format
from localmla.quant.random_weights import RandomWeights
from localmla.quant.recipe import Recipe
from tests.support.published import cut

IMPORTED = {
    "awq": Format("int4", 128, "float16", zeros=True),
    "gptq": Format("int4", 128, "float16", zeros=True, ordered=True),
}
SCHEMES = ["w8a8", "fp8", "nf4", *IMPORTED]  # besides the default


def formats(architecture, scheme):
    """One of our schemes, or what a ready-quantized model holds."""
    if scheme == "mixed":
        return functools.partial(_mixed_format, architecture)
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


def random_model(shape, layers=2, scheme="int4", **changes):
    architecture = parse_architecture(Settings({**cut(shape, layers), **changes}, shape))
    return RandomWeights(architecture, formats(architecture, scheme))
