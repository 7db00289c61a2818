"""llama.cpp's architectures, each with the families that it stands for."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from localmla.checkpoint.gguf import keys, sparse_keys
from localmla.checkpoint.gguf.facts import Config, Facts
from localmla.checkpoint.gguf.rope import (
    Factors,
    no_rope,
    one_rope,
    rope_by_layer_type,
    unrounded_yarn,
)


@dataclass(frozen=True)
class GgufFamily:
    families: tuple[str, ...]  # ours, which llama.cpp files under this one name
    config: Callable[[Facts], Config]  # what they need beyond the keys that all have
    paired_rope: bool = False  # whether the converter reorders the rows of queries and keys
    mlp_norm: str = "ffn_norm"
    rope: Callable[[Facts, Factors], Config] = one_rope
    mtp_key: str = "num_nextn_predict_layers"
    tiled_values: bool = False  # see `GatedDelta`
    supported_keys: tuple[str, ...] = ()  # that other architectures are refused for


_POST = "post_attention_norm"
_CAPPED = ("final_logit_softcapping",)
_QWEN3_NEXT = GgufFamily(
    ("qwen3_next",), keys.hybrid_moe, mlp_norm=_POST, mtp_key="mtp_num_hidden_layers"
)
_QWEN3_5 = replace(_QWEN3_NEXT, families=("qwen3_5",), config=keys.hybrid, tiled_values=True)
_NEMOTRON = GgufFamily(
    ("nemotron_h",), keys.nemotron, paired_rope=True, mlp_norm=_POST, rope=no_rope
)
# By `general.architecture`. A config with no `model_type` is of the row's first family.
GGUF_FAMILIES = {
    "deepseek2": GgufFamily(
        ("deepseek_v2", "deepseek_v3", "kimi_k2", "glm4_moe_lite"), keys.deepseek2
    ),
    "deepseek32": GgufFamily(("deepseek_v32",), sparse_keys.deepseek32),
    "deepseek4": GgufFamily(
        ("deepseek_v4",), sparse_keys.deepseek4, supported_keys=("swiglu_clamp_exp",)
    ),
    "gemma4": GgufFamily(("gemma4",), keys.gemma4, rope=rope_by_layer_type, supported_keys=_CAPPED),
    "glm-dsa": GgufFamily(("glm_moe_dsa",), sparse_keys.glm_dsa),
    "glm5-next": GgufFamily(
        ("glm5_next",), sparse_keys.glm5_next, rope=no_rope, supported_keys=("swiglu_clamp_exp",)
    ),
    "glm4moe": GgufFamily(("glm4_moe",), keys.glm4_moe, mlp_norm=_POST),
    "gpt-oss": GgufFamily(("gpt_oss",), keys.gpt_oss, mlp_norm=_POST, rope=unrounded_yarn),
    "granitemoe": GgufFamily(("granitemoe",), keys.granite_moe, paired_rope=True),
    "inkling2_loop": GgufFamily(
        ("inkling2_loop",), keys.inkling, rope=no_rope, supported_keys=_CAPPED
    ),
    "llama": GgufFamily(("llama", "mixtral"), keys.llama, paired_rope=True),
    "minicpm3": GgufFamily(("minicpm3",), keys.minicpm3),
    "minimax-m2": GgufFamily(("minimax_m2",), keys.minimax_m2),
    "nemotron_h": _NEMOTRON,
    "nemotron_h_moe": _NEMOTRON,
    "qwen3": GgufFamily(("qwen3",), keys.grouped),
    "qwen35": _QWEN3_5,
    "qwen35moe": replace(_QWEN3_NEXT, families=("qwen3_5_moe",), tiled_values=True),
    "qwen3moe": GgufFamily(("qwen3_moe",), keys.qwen3_moe),
    "qwen3next": _QWEN3_NEXT,
    "qwen4exp": replace(
        _QWEN3_5,
        families=("qwen4_exp", "qwen4_moe"),
        config=sparse_keys.qwen4,
        mlp_norm="hc_ffn_norm",
        supported_keys=("embedding_length_per_layer_input",),
    ),
}
