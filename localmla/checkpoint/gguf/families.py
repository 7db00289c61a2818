"""llama.cpp's architectures: how each one's metadata becomes the config of one of our families.

What a file leaves unsaid is taken as llama.cpp takes it, unless the maker's model is known.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from localmla.checkpoint.gguf.header import TensorInfo
from localmla.checkpoint.settings import Settings

Config = dict[str, Any]

_SOFTMAX, _SIGMOID = 1, 2
_GLM_VOCABULARY = 154880
# Files from before late 2025 omit the groups. These are DeepSeek's, by layers and experts.
_PUBLISHED_GROUPS = {(60, 160): (8, 3), (61, 256): (8, 4)}


class Facts(Settings):
    """A file's metadata. Keys of its architecture are asked for without that prefix."""

    def __init__(self, metadata: Settings, prefix: str, tensors: Mapping[str, TensorInfo]) -> None:
        values = {key.removeprefix(prefix): _common(v) for key, v in metadata.values.items()}
        super().__init__(values, metadata.origin)
        self.tensors = tensors

    def has(self, *names: str) -> bool:
        """Whether any layer has a tensor of one of these names."""
        return any(name.split(".", 2)[-1] in names for name in self.tensors)

    def count(self, key: str) -> int:
        """0 if it is missing."""
        return self.whole(key, 0, least=0)

    def factor(self, key: str, default: float = 1.0) -> float:
        """To llama.cpp, a factor of 0 is none."""
        return self.number(key, 0, zero=True) or default

    @property
    def layers(self) -> int:
        return self.whole("block_count") - self.count("nextn_predict_layers")

    @property
    def head_width(self) -> int:
        usual = self.whole("embedding_length") // self.whole("attention.head_count")
        return self.whole("attention.key_length", usual)


def _common(value: Any) -> Any:
    """Some writers repeat a size for each layer."""
    is_repeated = isinstance(value, list) and value and value.count(value[0]) == len(value)
    return value[0] if is_repeated else value


@dataclass(frozen=True)
class GgufFamily:
    families: tuple[str, ...]  # ours, which llama.cpp files under this one name
    config: Callable[[Facts], Config]  # what they need beyond the keys that all have
    paired_rope: bool = False  # whether the converter reorders the rows of queries and keys
    mlp_norm: str = "ffn_norm"


def _grouped(facts: Facts, partial_rope: bool = False) -> Config:
    width = facts.head_width
    if facts.whole("attention.value_length", width) != width:
        facts.refuse("attention.value_length", f"{width}, as for the keys")
    rotated = facts.whole("rope.dimension_count", width, most=width)
    if rotated != width and not partial_rope:
        facts.refuse("rope.dimension_count", f"{width}, a whole head, in this architecture")
    return {
        "num_key_value_heads": facts.whole(
            "attention.head_count_kv", facts.whole("attention.head_count")
        ),
        "head_dim": width,
        "attention_bias": facts.has("attn_q.bias", "attn_qkv.bias"),
        **({"partial_rotary_factor": rotated / width} if partial_rope else {}),
    }


def _latent(facts: Facts) -> Config:
    """Where a file holds `kv_b_proj` in halves, the plain keys give the widths of the cache."""
    heads, rotated = facts.whole("attention.head_count"), facts.whole("rope.dimension_count")
    values = facts.whole("attention.value_length", facts.whole("embedding_length") // heads)
    has_low_rank = facts.has("attn_q_a.weight")
    return {
        "num_key_value_heads": heads,
        "q_lora_rank": facts.whole("attention.q_lora_rank") if has_low_rank else None,
        "kv_lora_rank": facts.whole("attention.kv_lora_rank"),
        "qk_nope_head_dim": (facts.count("attention.key_length_mla") or facts.head_width) - rotated,
        "qk_rope_head_dim": rotated,
        "v_head_dim": facts.count("attention.value_length_mla") or values,
    }


def _experts(facts: Facts, count_key: str) -> Config:
    return {
        count_key: facts.whole("expert_count"),
        "num_experts_per_tok": facts.whole("expert_used_count"),
    }


def _is_sigmoid(facts: Facts, usually: bool) -> bool:
    usual = _SIGMOID if usually else _SOFTMAX
    if (gating := facts.count("expert_gating_func") or usual) not in (_SOFTMAX, _SIGMOID):
        facts.refuse("expert_gating_func", f"{_SOFTMAX} (softmax) or {_SIGMOID} (sigmoid)")
    return gating == _SIGMOID


def _deepseek_experts(facts: Facts) -> Config:
    """A router with a bias is a sigmoid's, which the first files of GLM-4.7-Flash do not say."""
    if not (experts := facts.count("expert_count")):
        return {}
    is_biased = facts.has("exp_probs_b.bias")
    groups = facts.count("expert_group_count"), facts.count("expert_group_used_count")
    if not groups[0]:
        groups = _PUBLISHED_GROUPS.get((facts.layers, experts), (1, 1))
    unbiased = "group_limited_greedy" if groups[0] > 1 else "greedy"
    return {
        **_experts(facts, "n_routed_experts"),
        "moe_intermediate_size": facts.whole("expert_feed_forward_length"),
        "n_shared_experts": facts.count("expert_shared_count"),
        "first_k_dense_replace": facts.count("leading_dense_block_count"),
        "scoring_func": "sigmoid" if _is_sigmoid(facts, usually=is_biased) else "softmax",
        "topk_method": "noaux_tc" if is_biased else unbiased,
        "n_group": groups[0],
        "topk_group": max(1, groups[1]),
        "norm_topk_prob": facts.flag("expert_weights_norm"),
        "routed_scaling_factor": facts.factor("expert_weights_scale"),
    }


def _deepseek2(facts: Facts) -> Config:
    config, tokenizer = _latent(facts) | _deepseek_experts(facts), "tokenizer.ggml.pre"
    if facts.values.get(tokenizer) == "glm4" or facts.count("vocab_size") == _GLM_VOCABULARY:
        family = "glm4_moe_lite"
    elif facts.values.get(tokenizer) == "kimi-k2":
        family = "kimi_k2"
    elif config.get("norm_topk_prob") or config.get("scoring_func") == "sigmoid":
        family = "deepseek_v3"
    else:
        family = "deepseek_v2"
    return {"model_type": family, **config}


def _glm4_moe(facts: Facts) -> Config:
    config = _grouped(facts, partial_rope=True) | _deepseek_experts(facts)
    return config | {"use_qk_norm": facts.has("attn_q_norm.weight")}


def _granite_moe(facts: Facts) -> Config:
    return {
        **_grouped(facts),
        **_experts(facts, "num_local_experts"),
        "attention_multiplier": facts.factor("attention.scale", facts.head_width**-0.5),
        "embedding_multiplier": facts.factor("embedding_scale"),
        "residual_multiplier": facts.factor("residual_scale"),
        "logits_scaling": facts.number("logit_scale"),
    }


def _llama(facts: Facts) -> Config:
    if not facts.count("expert_count"):
        return _grouped(facts)
    window = facts.count("attention.sliding_window") or None
    experts = _experts(facts, "num_local_experts")
    return {"model_type": "mixtral", **_grouped(facts), **experts, "sliding_window": window}


def _minicpm3(facts: Facts) -> Config:
    """No file holds the three scales. llama.cpp has those of the one published model."""
    return _latent(facts) | {"scale_emb": 12, "scale_depth": 1.4, "dim_model_base": 256}


def _minimax_m2(facts: Facts) -> Config:
    config = _grouped(facts, partial_rope=True) | _experts(facts, "num_local_experts")
    return config | {
        "rotary_dim": facts.whole("rope.dimension_count", facts.head_width),
        "scoring_func": "sigmoid" if _is_sigmoid(facts, usually=True) else "softmax",
    }


def _qwen3_moe(facts: Facts) -> Config:
    usual_width = facts.whole("feed_forward_length") // facts.whole("expert_used_count")
    return {
        **_grouped(facts),
        **_experts(facts, "num_experts"),
        "moe_intermediate_size": facts.count("expert_feed_forward_length") or usual_width,
        "norm_topk_prob": True,
    }


# By `general.architecture`. A config with no `model_type` is of the row's first family.
GGUF_FAMILIES = {
    "deepseek2": GgufFamily(("deepseek_v2", "deepseek_v3", "kimi_k2", "glm4_moe_lite"), _deepseek2),
    "glm4moe": GgufFamily(("glm4_moe",), _glm4_moe, mlp_norm="post_attention_norm"),
    "granitemoe": GgufFamily(("granitemoe",), _granite_moe, paired_rope=True),
    "llama": GgufFamily(("llama", "mixtral"), _llama, paired_rope=True),
    "minicpm3": GgufFamily(("minicpm3",), _minicpm3),
    "minimax-m2": GgufFamily(("minimax_m2",), _minimax_m2),
    "qwen3": GgufFamily(("qwen3",), _grouped),
    "qwen3moe": GgufFamily(("qwen3_moe",), _qwen3_moe),
}
