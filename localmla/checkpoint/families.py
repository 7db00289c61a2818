"""The supported families: each one's mixer, and what its config leaves unsaid."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from localmla.checkpoint.architecture import MlpNames
from localmla.checkpoint.mixers.gqa import GroupedParser
from localmla.checkpoint.mixers.mla import LatentParser
from localmla.checkpoint.mixers.spec import MixerSpec
from localmla.checkpoint.settings import Settings


def _each_once(config: Settings, layers: int) -> Sequence[int]:
    return range(layers)


@dataclass(frozen=True)
class Family:
    model_class: str  # as in the config's `architectures`
    mixers: Callable[[Settings, int], Sequence[MixerSpec]]  # from the config and the layer count
    defaults: Mapping[str, Any] = field(default_factory=dict)  # for keys that the config omits
    # Config keys that count only in the families that list them. Conversions between families
    # leave such keys behind, with their effect already folded into the weights.
    special_keys: tuple[str, ...] = ()
    has_experts: bool = True
    scales_normalized_weights: bool = True
    names: MlpNames = field(default_factory=MlpNames)
    visits: Callable[[Settings, int], Sequence[int]] = _each_once


_SIGMOID_ROUTER = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "norm_topk_prob": True}
_GLM = {**_SIGMOID_ROUTER, "first_k_dense_replace": 1, "n_shared_experts": 1, "rms_norm_eps": 1e-5}
_QWEN3 = {"use_sliding_window": False, "sliding_window": 4096}
_QWEN3_ATTENTION = GroupedParser(qk_norm="each head", biased="qkv and output")
_MIXTRAL_MLP = ("w1", "w3", "w2")
_DEEPSEEK_V3 = Family(
    "DeepseekV3ForCausalLM",
    LatentParser(),
    {**_SIGMOID_ROUTER, "routed_scaling_factor": 2.5, "n_group": 8, "topk_group": 4},
)

FAMILIES = {
    "deepseek_v2": Family("DeepseekV2ForCausalLM", LatentParser(), scales_normalized_weights=False),
    "deepseek_v3": _DEEPSEEK_V3,
    "kimi_k2": _DEEPSEEK_V3,
    "glm4_moe": Family(
        "Glm4MoeForCausalLM",
        GroupedParser(qk_norm="each head", biased="qkv", partial_rope=True),
        {**_GLM, "partial_rotary_factor": 0.5, "use_qk_norm": False},
        special_keys=("use_qk_norm",),
    ),
    "glm4_moe_lite": Family(
        "Glm4MoeLiteForCausalLM",
        LatentParser(latent_eps=None),  # as its serving engines have it; transformers fixes 1e-6
        {**_GLM, "routed_scaling_factor": 1.8},
    ),
    "granitemoe": Family(
        "GraniteMoeForCausalLM",
        GroupedParser(),
        {"norm_topk_prob": True, "attention_multiplier": 1.0},
        special_keys=(
            "attention_multiplier",
            "embedding_multiplier",
            "logits_scaling",
            "residual_multiplier",
        ),
        names=MlpNames("block_sparse_moe", "router.layer"),
    ),
    "llama": Family("LlamaForCausalLM", GroupedParser(biased="qkv and output"), has_experts=False),
    "minicpm3": Family(
        "MiniCPM3ForCausalLM",
        LatentParser(),
        {
            "rope_interleave": False,
            "tie_word_embeddings": True,
            "rms_norm_eps": 1e-5,
            "scale_emb": 12,
            "scale_depth": 1.4,
            "dim_model_base": 256,
        },
        special_keys=("scale_emb", "scale_depth", "dim_model_base"),
        has_experts=False,
    ),
    "minimax_m2": Family(
        "MiniMaxM2ForCausalLM",
        GroupedParser(qk_norm="all heads", partial_rope=True),
        {**_SIGMOID_ROUTER, "rope_theta": 5e6, "head_dim": 128},
        special_keys=("rotary_dim",),
        names=MlpNames("block_sparse_moe", "gate", _MIXTRAL_MLP, "e_score_correction_bias"),
    ),
    "mixtral": Family(
        "MixtralForCausalLM",
        GroupedParser(),
        {"norm_topk_prob": True, "rope_theta": 1e6, "rms_norm_eps": 1e-5},
        special_keys=("sliding_window",),
        names=MlpNames("block_sparse_moe", "gate", _MIXTRAL_MLP),
    ),
    "qwen3": Family(
        "Qwen3ForCausalLM",
        _QWEN3_ATTENTION,
        {**_QWEN3, "head_dim": 128, "max_window_layers": 28},
        special_keys=("sliding_window", "use_sliding_window", "max_window_layers"),
        has_experts=False,
    ),
    "qwen3_moe": Family(
        "Qwen3MoeForCausalLM",
        _QWEN3_ATTENTION,
        _QWEN3,
        special_keys=("sliding_window", "use_sliding_window"),
    ),
}
