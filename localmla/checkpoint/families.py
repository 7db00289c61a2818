"""The supported families: each one's mixer, and what its config leaves unsaid."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from localmla.checkpoint.architecture import SWIGLU_ALPHA, SWIGLU_LIMIT, MlpNames, MlpSpec
from localmla.checkpoint.mixers.gqa import GroupedParser
from localmla.checkpoint.mixers.layer_types import HybridParser, two_head_shapes
from localmla.checkpoint.mixers.mla import LatentParser
from localmla.checkpoint.mixers.spec import MixerSpec
from localmla.checkpoint.settings import Settings


def _each_once(config: Settings, layers: int) -> Sequence[int]:
    return range(layers)


def _as_parsed(config: Settings, moe: MlpSpec) -> MlpSpec:
    return moe


def _with_gated_shared_expert(config: Settings, moe: MlpSpec) -> MlpSpec:
    width = config.whole("shared_expert_intermediate_size")
    return replace(moe, dense_width=width, dense_gate=True)


def _clamped_and_affine(config: Settings, moe: MlpSpec) -> MlpSpec:
    for key, value in (("swiglu_limit", SWIGLU_LIMIT), ("swiglu_alpha", SWIGLU_ALPHA)):
        if config.number(key, value) != value:
            config.refuse(key, str(value))
    assert moe.mixture
    return MlpSpec("clamped_swiglu", 0, replace(moe.mixture, affine=True))


def _beside_a_dense_mlp(config: Settings, moe: MlpSpec) -> MlpSpec:
    assert moe.mixture
    mixture = replace(moe.mixture, learned_scales=True) if config.flag("enable_moe_block") else None
    return MlpSpec(moe.activation, config.whole("intermediate_size"), mixture)


@dataclass(frozen=True)
class Family:
    model_class: str  # as in the config's `architectures`
    mixers: Callable[[Settings, int], Sequence[MixerSpec]]  # from the config and the layer count
    defaults: Mapping[str, Any] = field(default_factory=dict)  # for keys that the config omits
    # Config keys that count only in the families that list them. Conversions between families
    # leave such keys behind, with their effect already folded into the weights.
    special_keys: tuple[str, ...] = ()
    has_experts: bool = True
    needs_experts: bool = False
    scales_normalized_weights: bool = True
    names: MlpNames = field(default_factory=MlpNames)
    visits: Callable[[Settings, int], Sequence[int]] = _each_once
    moe: Callable[[Settings, MlpSpec], MlpSpec] = _as_parsed  # adds what only this family has
    supported_keys: tuple[str, ...] = ()  # that other families are refused for
    spellings: Mapping[str, str] = field(default_factory=dict)  # its own keys, by the usual ones
    post_norms: bool = False
    centred_norms: bool = False
    mtp_apart: bool = False
    scales_embedding: bool = False  # by the root of its width

    def key(self, usual: str) -> str:
        return self.spellings.get(usual, usual)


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
_QWEN3_5 = Family(
    "Qwen3_5ForCausalLM",
    HybridParser(),
    {
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
    },
    has_experts=False,
    centred_norms=True,
    mtp_apart=True,
)
_QWEN3_5_MOE = replace(
    _QWEN3_5,
    model_class="Qwen3_5MoeForCausalLM",
    defaults={**_QWEN3_5.defaults, "norm_topk_prob": True},
    has_experts=True,
    names=MlpNames(shared="shared_expert"),
    moe=_with_gated_shared_expert,
    supported_keys=("shared_expert_intermediate_size",),
)
_GEMMA4 = Family(
    "Gemma4ForCausalLM",
    two_head_shapes,
    {
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "hidden_size_per_layer_input": 256,
        "norm_topk_prob": True,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
            "full_attention": {
                "rope_type": "proportional",
                "partial_rotary_factor": 0.25,
                "rope_theta": 1e6,
            },
        },
        "sliding_window": 512,
        "tie_word_embeddings": True,
    },
    special_keys=("sliding_window",),
    names=MlpNames(router="router.proj", shared=None),
    moe=_beside_a_dense_mlp,
    supported_keys=("final_logit_softcapping", "per_layer_config"),
    spellings={"hidden_act": "hidden_activation", "num_experts_per_tok": "top_k_experts"},
    post_norms=True,
    scales_embedding=True,
)
_GPT_OSS = Family(
    "GptOssForCausalLM",
    GroupedParser(biased="qkv and output", sinks=True, full_period=2),
    {
        "attention_bias": True,
        "head_dim": 64,
        "norm_topk_prob": True,
        "rms_norm_eps": 1e-5,
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 32.0,
            "original_max_position_embeddings": 4096,
            "truncate": False,
        },
        "rope_theta": 150000,
        "sliding_window": 128,
    },
    special_keys=("sliding_window",),
    needs_experts=True,
    names=MlpNames(router="router", interleaved=True),
    moe=_clamped_and_affine,
    supported_keys=("swiglu_limit",),
)

FAMILIES = {
    "deepseek_v2": Family("DeepseekV2ForCausalLM", LatentParser(), scales_normalized_weights=False),
    "deepseek_v3": _DEEPSEEK_V3,
    "kimi_k2": _DEEPSEEK_V3,
    "gemma4": _GEMMA4,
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
    "gpt_oss": _GPT_OSS,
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
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5_MOE,
    "qwen3_moe": Family(
        "Qwen3MoeForCausalLM",
        _QWEN3_ATTENTION,
        _QWEN3,
        special_keys=("sliding_window", "use_sliding_window"),
    ),
    "qwen3_next": replace(
        _QWEN3_5_MOE, model_class="Qwen3NextForCausalLM", mixers=HybridParser(fused=True)
    ),
}
