"""The supported families: the readers of each one's layers, and what its config leaves unsaid."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from localmla.checkpoint import mlp_rules, split_layers
from localmla.checkpoint.architecture import Activation, MlpSpec, Names
from localmla.checkpoint.mixers.channel_delta import pooled_hybrid
from localmla.checkpoint.mixers.compressed import parse_compressed, parse_windowed
from localmla.checkpoint.mixers.gqa import GroupedParser
from localmla.checkpoint.mixers.indexed_gqa import indexed_hybrid
from localmla.checkpoint.mixers.indexed_mla import IndexedLatentParser
from localmla.checkpoint.mixers.layer_types import HybridParser, two_head_shapes
from localmla.checkpoint.mixers.mla import LatentParser
from localmla.checkpoint.mixers.relative import parse_relative
from localmla.checkpoint.mixers.spec import MixerSpec
from localmla.checkpoint.ngrams import Ngrams, parse_ngrams
from localmla.checkpoint.settings import Settings
from localmla.checkpoint.streams import StreamSpec, parse_gated_streams, parse_sinkhorn_streams
from localmla.checkpoint.summing import Summing, looped_visits, parse_summing

MAX_LAYERS = 256


def _each_once(config: Settings, layers: int) -> Sequence[int]:
    return range(layers)


def _stated_count(config: Settings) -> int:
    return config.whole("num_hidden_layers", most=MAX_LAYERS)


@dataclass(frozen=True)
class Family:
    model_class: str  # as in the config's `architectures`
    mixers: Callable[[Settings, int], Sequence[MixerSpec]]  # from the config and the layer count
    defaults: Mapping[str, Any] = field(default_factory=dict)  # for keys that the config omits
    # Config keys that count only in the families that list them. Conversions between families
    # leave such keys behind, with their effect already folded into the weights.
    special_keys: tuple[str, ...] = ()
    has_experts: bool = True
    needs_experts: bool = False  # it has no dense form
    scales_normalized_weights: bool = True
    names: Names = field(default_factory=Names)
    visits: Callable[[Settings, int], Sequence[int]] = _each_once
    moe: Callable[[Settings, MlpSpec], MlpSpec] = mlp_rules.as_parsed
    count: Callable[[Settings], int] = _stated_count  # of its layers
    # Each layer's "dense", "sparse", "hashed" or "none", if the usual keys do not say.
    mlp_kinds: Callable[[Settings, int], Sequence[str]] | None = None
    summing: Callable[[Settings, int], Sequence[Summing]] | None = None
    streams: Callable[[Settings], StreamSpec] | None = None
    ngrams: Callable[[Settings, int], Mapping[int, Ngrams]] | None = None  # by layer
    gated_mlps: bool = True
    activation: Callable[[Settings], Activation] | None = None  # if `hidden_act` does not say all
    scorings: tuple[str, ...] = ("softmax", "sigmoid")  # of its routers. The first is the default
    supported_keys: tuple[str, ...] = ()  # that other families are refused for
    spellings: Mapping[str, str] = field(default_factory=dict)  # its own keys, by the usual ones
    post_norms: bool = False
    centred_norms: bool = False
    mtp_apart: bool = False
    mtp_mixer: Callable[[Settings], MixerSpec] | None = None
    scales_embedding: bool = False  # by the root of its width

    def key(self, config: Settings, usual: str) -> str:
        own = self.spellings.get(usual, usual)
        return usual if usual in config and own not in config else own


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
    names=Names(shared="shared_expert"),
    moe=mlp_rules.with_gated_shared_expert,
    supported_keys=("shared_expert_intermediate_size",),
)
_QWEN4_EXP = replace(
    _QWEN3_5_MOE,
    model_class="Qwen4ExpForCausalLM",
    mixers=indexed_hybrid,
    defaults={
        **_QWEN3_5_MOE.defaults,
        "partial_rotary_factor": 1.0,
        "hc_count": 4,
        "hc_lowrank": 320,
        "heads_per_ngram": 8,
        "make_ngram_vocab_size_divisible_by": 128,
        "ngram_size": 3,
        "ngram_vocab_size_base": 20_000_000,
        "ple_conv_kernel_size": 4,
        "seed": 1234,
        "split_ngram_parts": 512,
    },
    needs_experts=True,
    names=Names(
        shared="shared_expert",
        norms=("attn_hyper_connection.hc_norm", "mlp_hyper_connection.hc_norm"),
        final_norm="model.hyper_connection_mixer.hc_norm",
        mtp=("fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "hyper_connection_mixer.hc_norm"),
    ),
    streams=parse_gated_streams,
    ngrams=parse_ngrams,
)
_QWEN4_INDEXER = {
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 256,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
}
_TOKEN_INDEXER = {
    "first_k_dense_replace": 3,
    "index_head_dim": 128,
    "index_topk": 2048,
    "n_shared_experts": 1,
    "routed_scaling_factor": 2.5,
}
_DEEPSEEK_V4 = Family(
    "DeepseekV4ForCausalLM",
    parse_compressed,
    {
        "compress_rope_theta": 160000,
        "head_dim": 512,
        "index_head_dim": 128,
        "index_n_heads": 64,
        "index_topk": 512,
        "n_shared_experts": 1,
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.5,
        "sliding_window": 128,
        "topk_method": "noaux_tc",
    },
    special_keys=("sliding_window",),
    needs_experts=True,
    names=Names("ffn", "gate", _MIXTRAL_MLP, "gate.bias", norms=("attn_norm", "ffn_norm")),
    moe=mlp_rules.ungrouped,
    mlp_kinds=mlp_rules.hashed_first,
    streams=parse_sinkhorn_streams,
    activation=mlp_rules.limited,
    scorings=("sqrtsoftplus",),
    mtp_mixer=parse_windowed,
    supported_keys=("index_topk", "swiglu_limit"),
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
    names=Names(
        router="router.proj", shared=None, norms=("input_layernorm", "pre_feedforward_layernorm")
    ),
    moe=mlp_rules.beside_a_dense_mlp,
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
    names=Names(router="router", interleaved=True, transposed=True),
    moe=mlp_rules.clamped_and_affine,
    supported_keys=("swiglu_limit",),
)
_INKLING = Family(
    "Inkling2LoopForCausalLM",
    parse_relative,
    {
        **_SIGMOID_ROUTER,
        "final_logit_softcapping": 30.0,
        "num_experts_per_tok": 8,
        "max_position_embeddings": 2**20,
        "route_scale": 8.0,
        "unpadded_vocab_size": 200058,
    },
    special_keys=("unpadded_vocab_size",),
    needs_experts=True,
    names=Names(router_bias="gate.bias", interleaved=True, norms=("attn_norm", "mlp_norm")),
    visits=looped_visits,
    moe=mlp_rules.softcapped,
    summing=parse_summing,
    supported_keys=("final_logit_softcapping",),
    spellings={
        "max_position_embeddings": "model_max_length",
        "routed_scaling_factor": "route_scale",
        "num_local_experts": "n_routed_experts",
    },
)
_NEMOTRON = Family(
    "NemotronHForCausalLM",
    split_layers.paired_mixers,
    {**_SIGMOID_ROUTER, "head_dim": 128, "layer_norm_epsilon": 1e-5},
    names=Names(
        block="mixer",
        mixer="mixer",
        norms=("norm", "norm"),
        embedding="model.embeddings",
        final_norm="model.norm_f",
        split_layers=True,
        mtp=("layers.0.eh_proj", "layers.0.enorm", "layers.0.hnorm", "layers.1.final_layernorm"),
    ),
    moe=mlp_rules.perhaps_latent,
    count=split_layers.count_pairs,
    mlp_kinds=split_layers.paired_mlp_kinds,
    gated_mlps=False,
    spellings={"rms_norm_eps": "layer_norm_epsilon"},
    mtp_apart=True,
)

FAMILIES = {
    "deepseek_v2": Family("DeepseekV2ForCausalLM", LatentParser(), scales_normalized_weights=False),
    "deepseek_v3": _DEEPSEEK_V3,
    "deepseek_v32": Family(
        "DeepseekV32ForCausalLM",
        IndexedLatentParser(LatentParser(), interleaved=False),
        {**_DEEPSEEK_V3.defaults, **_TOKEN_INDEXER, "index_n_heads": 64},
        supported_keys=("index_topk",),
    ),
    "deepseek_v4": _DEEPSEEK_V4,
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
    "glm5_next": Family(
        "Glm5NextForConditionalGeneration",
        pooled_hybrid,
        {**_GLM, **_TOKEN_INDEXER, "index_n_heads": 32, "index_kpool": 16},
        needs_experts=True,
        mlp_kinds=mlp_rules.three_dense,
        streams=partial(parse_sinkhorn_streams, learned_end=False),
        activation=mlp_rules.limited,
        supported_keys=("index_topk", "swiglu_limit"),
    ),
    "glm_moe_dsa": Family(
        "GlmMoeDsaForCausalLM",
        IndexedLatentParser(LatentParser(latent_eps=None), interleaved=True, shares=True),
        {**_GLM, **_TOKEN_INDEXER, "index_n_heads": 32},
        supported_keys=("index_topk",),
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
        names=Names("block_sparse_moe", "router.layer"),
    ),
    "inkling2_loop": _INKLING,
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
        names=Names("block_sparse_moe", "gate", _MIXTRAL_MLP, "e_score_correction_bias"),
    ),
    "mixtral": Family(
        "MixtralForCausalLM",
        GroupedParser(),
        {"norm_topk_prob": True, "rope_theta": 1e6, "rms_norm_eps": 1e-5},
        special_keys=("sliding_window",),
        names=Names("block_sparse_moe", "gate", _MIXTRAL_MLP),
    ),
    "nemotron_h": _NEMOTRON,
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
    "qwen4_exp": _QWEN4_EXP,
    "qwen4_moe": replace(
        _QWEN4_EXP,
        model_class="Qwen4MoeForCausalLM",
        defaults={**_QWEN4_EXP.defaults, **_QWEN4_INDEXER},
    ),
}
