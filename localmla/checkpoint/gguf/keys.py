"""How the metadata of each of llama.cpp's architectures becomes the keys of a config.

What a file leaves unsaid is taken as llama.cpp takes it, unless the maker's model is known.
"""

from localmla.checkpoint.gguf.facts import Config, Facts
from localmla.checkpoint.mixers.gqa import FULL, WINDOW

SOFTMAX, SIGMOID, ROOT_SOFTPLUS = 1, 2, 4
_KV_HEADS, _WINDOWS = "attention.head_count_kv", "attention.sliding_window_pattern"
_HEAD_SIZES = ("attention.key_length", "attention.value_length", "rope.dimension_count")
_SHARED_WIDTH = "expert_shared_feed_forward_length"
# Keys of Inkling's config, and those that a file has for them.
_LOOP_KEYS = {
    "core_start": "start",
    "core_end": "end",
    "num_passes": "count",
    "gate_rank": "gate_rank",
}
_INKLING_SIZES = {
    "d_rel": "attention.relative_length",
    "intermediate_size": "expert_feed_forward_length",
    "log_scaling_n_floor": "attention.log_scale_floor",
    "n_layers_per_attn_res_block": "attn_res.block_size",
    "rel_extent": "attention.relative_extent",
    "sconv_kernel_size": "shortconv.l_cache",
    "sliding_window_size": "attention.sliding_window",
    "unpadded_vocab_size": "vocab_size_unpadded",
}
_INKLING_LIMITS = {
    "mlp_gate_softcap": "activation.situ_beta",
    "mlp_up_softcap": "activation.situ_linear_beta",
    "qk_l2_clip_threshold": "attention.qk_clip",
    "rel_l2_clip_threshold": "attention.relative_clip",
}
_GLM_VOCABULARY = 154880
# Files from before late 2025 omit the groups. These are DeepSeek's, by layers and experts.
_PUBLISHED_GROUPS = {(60, 160): (8, 3), (61, 256): (8, 4)}


def grouped(facts: Facts, partial_rope: bool = False) -> Config:
    width = facts.head_width
    if facts.whole("attention.value_length", width) != width:
        facts.refuse("attention.value_length", f"{width}, as for the keys")
    rotated = facts.whole("rope.dimension_count", width, most=width)
    if rotated != width and not partial_rope:
        facts.refuse("rope.dimension_count", f"{width}, a whole head, in this architecture")
    return {
        "num_key_value_heads": facts.size(_KV_HEADS, facts.size("attention.head_count")),
        "head_dim": width,
        "attention_bias": facts.has("attn_q.bias", "attn_qkv.bias"),
        **({"partial_rotary_factor": rotated / width} if partial_rope else {}),
    }


def latent(facts: Facts) -> Config:
    """Where a file holds `kv_b_proj` in halves, the plain keys give the widths of the cache."""
    heads = facts.whole("attention.head_count")
    rotated = facts.whole("rope.dimension_count", least=0)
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
    usual = SIGMOID if usually else SOFTMAX
    if (gating := facts.count("expert_gating_func") or usual) not in (SOFTMAX, SIGMOID):
        facts.refuse("expert_gating_func", f"{SOFTMAX} (softmax) or {SIGMOID} (sigmoid)")
    return gating == SIGMOID


def deepseek_experts(facts: Facts) -> Config:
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


def deepseek2(facts: Facts) -> Config:
    config, tokenizer = latent(facts) | deepseek_experts(facts), "tokenizer.ggml.pre"
    if facts.values.get(tokenizer) == "glm4" or facts.count("vocab_size") == _GLM_VOCABULARY:
        family = "glm4_moe_lite"
    elif facts.values.get(tokenizer) == "kimi-k2":
        family = "kimi_k2"
    elif config.get("norm_topk_prob") or config.get("scoring_func") == "sigmoid":
        family = "deepseek_v3"
    else:
        family = "deepseek_v2"
    return {"model_type": family, **config}


def glm4_moe(facts: Facts) -> Config:
    config = grouped(facts, partial_rope=True) | deepseek_experts(facts)
    return config | {"use_qk_norm": facts.has("attn_q_norm.weight")}


def granite_moe(facts: Facts) -> Config:
    return {
        **grouped(facts),
        **_experts(facts, "num_local_experts"),
        "attention_multiplier": facts.factor("attention.scale", facts.head_width**-0.5),
        "embedding_multiplier": facts.factor("embedding_scale"),
        "residual_multiplier": facts.factor("residual_scale"),
        "logits_scaling": facts.number("logit_scale"),
    }


def llama(facts: Facts) -> Config:
    if not facts.count("expert_count"):
        return grouped(facts)
    window = facts.count("attention.sliding_window") or None
    experts = _experts(facts, "num_local_experts")
    return {"model_type": "mixtral", **grouped(facts), **experts, "sliding_window": window}


def minicpm3(facts: Facts) -> Config:
    """No file holds the three scales. llama.cpp has those of the one published model."""
    return latent(facts) | {"scale_emb": 12, "scale_depth": 1.4, "dim_model_base": 256}


def minimax_m2(facts: Facts) -> Config:
    config = grouped(facts, partial_rope=True) | _experts(facts, "num_local_experts")
    return config | {
        "rotary_dim": facts.whole("rope.dimension_count", facts.head_width),
        "scoring_func": "sigmoid" if _is_sigmoid(facts, usually=True) else "softmax",
    }


def qwen3_moe(facts: Facts) -> Config:
    usual_width = facts.whole("feed_forward_length") // facts.whole("expert_used_count")
    return {
        **grouped(facts),
        **_experts(facts, "num_experts"),
        "moe_intermediate_size": facts.count("expert_feed_forward_length") or usual_width,
        "norm_topk_prob": True,
    }


def _layer_types(facts: Facts, key: str, marked: str) -> Config:
    """From a flag for each layer. Some files give the length of the pattern instead, or nothing."""
    flags = facts.by_layer(key)
    if flags and type(flags[0]) is int and flags[0] > 1:
        flags = [(layer + 1) % flags[0] for layer in range(len(flags))]
    return {"layer_types": [marked if flag else FULL for flag in flags]} if flags else {}


def hybrid(facts: Facts) -> Config:
    """Ollama's files count the heads of keys by layer, with 0 where there is no attention."""
    if 0 in (counts := facts.items(_KV_HEADS)):
        facts = facts.with_values({"attention.recurrent_layers": [not count for count in counts]})
    value_heads = facts.whole("ssm.time_step_rank")
    return {
        **grouped(facts, partial_rope=True),
        **_layer_types(facts, "attention.recurrent_layers", "linear_attention"),
        "full_attention_interval": facts.whole("full_attention_interval", 4),
        "linear_conv_kernel_dim": facts.whole("ssm.conv_kernel"),
        "linear_key_head_dim": facts.whole("ssm.state_size"),
        "linear_num_key_heads": facts.whole("ssm.group_count"),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": facts.whole("ssm.inner_size") // value_heads,
    }


def hybrid_moe(facts: Facts) -> Config:
    shared = facts.count(_SHARED_WIDTH)
    return {
        **hybrid(facts),
        **_experts(facts, "num_experts"),
        "moe_intermediate_size": facts.whole("expert_feed_forward_length"),
        "shared_expert_intermediate_size": shared or facts.whole("feed_forward_length"),
        "norm_topk_prob": True,
    }


def gpt_oss(facts: Facts) -> Config:
    width = facts.count("expert_feed_forward_length") or facts.whole("feed_forward_length")
    return {
        **grouped(facts),
        **_experts(facts, "num_local_experts"),
        **_layer_types(facts, _WINDOWS, WINDOW),
        "intermediate_size": width,
        "sliding_window": facts.whole("attention.sliding_window"),
    }


def gemma4(facts: Facts) -> Config:
    """The plain keys are about the layers with no window."""
    if not (types := _layer_types(facts, _WINDOWS, WINDOW)) or types["layer_types"][-1] != FULL:
        facts.refuse(_WINDOWS, "a flag for each layer, and no window in the last")
    kv_heads = dict(zip(types["layer_types"], facts.by_layer(_KV_HEADS), strict=False))
    full = facts.with_values({_KV_HEADS: kv_heads.get(FULL)})
    own = {key: facts.values.get(f"{key}_swa") for key in _HEAD_SIZES}
    config = grouped(full.with_values({**own, _KV_HEADS: kv_heads.get(WINDOW)}))
    last = f"blk.{facts.layers - 1}"
    has_values = any(f"{last}.attn_{name}.weight" in facts.tensors for name in ("v", "qkv"))
    config |= {
        **types,
        "attention_k_eq_v": not has_values,
        "final_logit_softcapping": facts.factor("final_logit_softcapping", 30.0),
        "global_head_dim": grouped(full)["head_dim"],
        "hidden_size_per_layer_input": 0,
        "num_global_key_value_heads": grouped(full)["num_key_value_heads"],
        "sliding_window": facts.whole("attention.sliding_window"),
    }
    if not facts.count("expert_count"):
        return config
    return config | {
        "enable_moe_block": True,
        "moe_intermediate_size": facts.whole("expert_feed_forward_length"),
        "num_experts": facts.whole("expert_count"),
        "top_k_experts": facts.whole("expert_used_count"),
    }


def inkling(facts: Facts) -> Config:
    heads = grouped(facts.with_values({"rope.dimension_count": None}))
    windows = facts.by_layer(_WINDOWS) or facts.refuse(_WINDOWS, "a flag for each layer")
    loop = {key: facts.whole(f"loop.{theirs}") for key, theirs in _LOOP_KEYS.items()}
    return {
        **{key: heads[key] for key in ("head_dim", "num_key_value_heads")},
        **_experts(facts, "n_routed_experts"),
        **{key: facts.whole(theirs) for key, theirs in _INKLING_SIZES.items()},
        **{key: facts.number(theirs) for key, theirs in _INKLING_LIMITS.items()},
        "layer_types": ["hybrid_sliding" if flag else "hybrid" for flag in windows],
        "log_scaling_alpha": facts.number("attention.log_scale_alpha", zero=True),
        "loop_config": {**loop, "is_varloop": facts.flag("loop.varying")},
        "final_logit_softcapping": facts.factor("final_logit_softcapping", 0) or None,
        "route_scale": facts.factor("expert_weights_scale"),
        "swa_head_dim": facts.whole("attention.key_length_swa", heads["head_dim"]),
        "swa_num_attention_heads": facts.size("attention.head_count"),
        "swa_num_key_value_heads": heads["num_key_value_heads"],
    }


def nemotron(facts: Facts) -> Config:
    """A layer with neither heads of keys nor an MLP is Mamba-2's."""
    config, heads = deepseek_experts(facts), facts.whole("ssm.time_step_rank")
    if config:
        config["moe_shared_expert_intermediate_size"] = facts.whole(_SHARED_WIDTH)
        latents = (t.shape[0] for name, t in facts.tensors.items() if "ffn_latent_down.w" in name)
        config["moe_latent_size"] = next(latents, None)
    sizes = zip(facts.by_layer(_KV_HEADS), facts.by_layer("feed_forward_length"), strict=False)
    mlp = "E" if config else "-"
    return {
        **config,
        **grouped(facts.with_values({"rope.dimension_count": None})),
        "hybrid_override_pattern": "".join(mlp if ff else "*" if kv else "M" for kv, ff in sizes),
        "layer_norm_epsilon": facts.norm_eps,
        "conv_kernel": facts.whole("ssm.conv_kernel"),
        "mamba_head_dim": facts.whole("ssm.inner_size") // heads,
        "mamba_num_heads": heads,
        "n_groups": facts.whole("ssm.group_count"),
        "ssm_state_size": facts.whole("ssm.state_size"),
    }
