"""What each supported family leaves unsaid in its config."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from localmla.checkpoint.architecture import MlpNames


@dataclass(frozen=True)
class Family:
    model_class: str  # names the family in a config that has no model_type
    defaults: Mapping[str, Any] = field(default_factory=dict)  # for keys the config omits
    latent: bool = False
    latent_eps: float | None = 1e-6  # None: follow rms_norm_eps
    head_norms: bool = False
    scales_normalized_weights: bool = True
    names: MlpNames = field(default_factory=MlpNames)


_SIGMOID_ROUTER = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "norm_topk_prob": True}
_DEEPSEEK_V3 = Family("DeepseekV3ForCausalLM", _SIGMOID_ROUTER, latent=True)

FAMILIES = {
    "deepseek_v2": Family("DeepseekV2ForCausalLM", latent=True, scales_normalized_weights=False),
    "deepseek_v3": _DEEPSEEK_V3,
    "kimi_k2": _DEEPSEEK_V3,
    "glm4_moe_lite": Family(
        "Glm4MoeLiteForCausalLM",
        {**_SIGMOID_ROUTER, "first_k_dense_replace": 1, "rms_norm_eps": 1e-5},
        latent=True,
        latent_eps=None,  # as its serving engines have it; transformers fixes 1e-6
    ),
    "minicpm3": Family(
        "MiniCPM3ForCausalLM",
        {
            "rope_interleave": False,
            "tie_word_embeddings": True,
            "rms_norm_eps": 1e-5,
            "scale_emb": 12,
            "scale_depth": 1.4,
            "dim_model_base": 256,
        },
        latent=True,
    ),
    "mixtral": Family(
        "MixtralForCausalLM",
        {"norm_topk_prob": True, "rope_theta": 1e6, "rms_norm_eps": 1e-5},
        names=MlpNames("block_sparse_moe", "gate", ("w1", "w3", "w2")),
    ),
    "granitemoe": Family(
        "GraniteMoeForCausalLM",
        {"norm_topk_prob": True, "attention_multiplier": 1.0},
        names=MlpNames("block_sparse_moe", "router.layer"),
    ),
    "qwen3_moe": Family("Qwen3MoeForCausalLM", {"use_sliding_window": False}, head_norms=True),
}
