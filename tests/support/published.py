"""The settings of published models, enough for `localmla bench --random-weights`."""

from typing import Any


def _latent(heads: int, query_rank: int | None, rank: int, *widths: int) -> dict[str, Any]:
    keys = ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
    return {
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "q_lora_rank": query_rank,
        "kv_lora_rank": rank,
        **dict(zip(keys, widths, strict=True)),
    }


def _grouped(heads: int, kv_heads: int, width: int) -> dict[str, Any]:
    return {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": width}


def _body(
    family: str, layers: int, hidden: int, mlp: int, vocabulary: int, context: int
) -> dict[str, Any]:
    return {
        "model_type": family,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "vocab_size": vocabulary,
        "max_position_embeddings": context,
    }


def _experts(count: int, top_k: int, width: int, shared: int, dense_layers: int) -> dict[str, Any]:
    return {
        "n_routed_experts": count,
        "num_experts_per_tok": top_k,
        "moe_intermediate_size": width,
        "n_shared_experts": shared,
        "first_k_dense_replace": dense_layers,
    }


def _yarn(mscale: float) -> dict[str, Any]:
    stretch = {"type": "yarn", "factor": 40.0, "original_max_position_embeddings": 4096}
    return {"rope_scaling": {**stretch, "mscale": mscale, "mscale_all_dim": mscale}}


def _hybrid(value_heads: int) -> dict[str, Any]:
    return {
        "full_attention_interval": 4,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
    }


def _qwen_experts(count: int, top_k: int, width: int = 512) -> dict[str, Any]:
    widths = {"moe_intermediate_size": width, "shared_expert_intermediate_size": width}
    return {"num_experts": count, "num_experts_per_tok": top_k, **widths}


def _token_indexer(heads: int) -> dict[str, Any]:
    indexer = {"index_n_heads": heads, "index_head_dim": 128, "index_topk": 2048}
    return {**indexer, "routed_scaling_factor": 2.5}


def _gemma(heads: int, kv_heads: int, full_kv_heads: int) -> dict[str, Any]:
    return {
        **_grouped(heads, kv_heads, 256),
        "global_head_dim": 512,
        "num_global_key_value_heads": full_kv_heads,
        "attention_k_eq_v": True,
        "sliding_window": 1024,
        "final_logit_softcapping": 30.0,
        "hidden_size_per_layer_input": 0,
        "num_kv_shared_layers": 0,
        "tie_word_embeddings": True,
        "dtype": "bfloat16",
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
            "full_attention": {
                "rope_type": "proportional",
                "partial_rotary_factor": 0.25,
                "rope_theta": 1e6,
            },
        },
    }


def _loop(start: int, end: int, rank: int) -> dict[str, Any]:
    sizes = {"core_start": start, "core_end": end, "num_passes": 3, "gate_rank": rank}
    return {**sizes, "is_varloop": False}


def _nemotron(mamba_heads: int, experts: int, top_k: int, width: int) -> dict[str, Any]:
    return {
        **_grouped(32, 2, 128),
        "mamba_num_heads": mamba_heads,
        "mamba_head_dim": 64,
        "ssm_state_size": 128,
        "n_groups": 8,
        "conv_kernel": 4,
        "layer_norm_epsilon": 1e-5,
        "n_routed_experts": experts,
        "num_experts_per_tok": top_k,
        "moe_intermediate_size": width,
        "moe_shared_expert_intermediate_size": 2 * width,
    }


_QWEN3_5_ROPE = {
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [11, 11, 10],
    }
}

KDA_RULES = {"short_conv_kernel_size": 4, "gate_lower_bound": -5.0}

SHAPES: dict[str, dict[str, Any]] = {
    "v2-lite": {
        **_body("deepseek_v2", 27, 2048, 10944, 102400, 163840),
        **_latent(16, None, 512, 128, 64, 128),
        **_experts(64, 6, 1408, 2, 1),
        **_yarn(0.707),
    },
    "v3": {
        **_body("deepseek_v3", 61, 7168, 18432, 129280, 163840),
        **_latent(128, 1536, 512, 128, 64, 128),
        **_experts(256, 8, 2048, 1, 3),
        **_yarn(1.0),
        "n_group": 8,
        "topk_group": 4,
        "routed_scaling_factor": 2.5,
    },
    "v3.2": {
        **_body("deepseek_v32", 61, 7168, 18432, 129280, 163840),
        **_latent(128, 1536, 512, 128, 64, 128),
        **_experts(256, 8, 2048, 1, 3),
        **_yarn(1.0),
        **_token_indexer(64),
        "n_group": 8,
        "topk_group": 4,
    },
    "v4-flash": {
        "model_type": "deepseek_v4",
        "num_hidden_layers": 43,
        "hidden_size": 4096,
        "vocab_size": 129280,
        "max_position_embeddings": 2**20,
        **_grouped(64, 1, 512),
        "q_lora_rank": 1024,
        "qk_rope_head_dim": 64,
        "o_groups": 8,
        "o_lora_rank": 1024,
        "sliding_window": 128,
        "compress_ratios": [0, 0, *[4, 128] * 20, 4],
        "index_n_heads": 64,
        "index_head_dim": 128,
        "index_topk": 512,
        "n_routed_experts": 256,
        "num_experts_per_tok": 6,
        "moe_intermediate_size": 2048,
        "num_hash_layers": 3,
        "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 65536},
    },
    "glm-5.2": {
        **_body("glm_moe_dsa", 78, 6144, 12288, 154880, 1048576),
        **_latent(64, 2048, 512, 192, 64, 256),
        **_experts(256, 8, 2048, 1, 3),
        **_token_indexer(32),
        "index_topk_freq": 4,
        "index_skip_topk_offset": 3,
        "rms_norm_eps": 1e-5,
        "rope_theta": 8e6,
    },
    "glm-5.3-flash": {
        **_body("glm5_next_text", 45, 4096, 12288, 154880, 1048576),
        **_latent(64, 1536, 512, 256, 0, 256),
        **_experts(288, 8, 2048, 1, 3),
        **_token_indexer(32),
        "index_kpool": 4,
        "linear_attn_config": {"num_heads": 64, "head_dim": 128, **KDA_RULES},
        "rms_norm_eps": 1e-5,
    },
    "glm-4.7-flash": {
        **_body("glm4_moe_lite", 47, 2048, 10240, 154880, 202752),
        **_latent(20, 768, 512, 192, 64, 256),
        **_experts(64, 4, 1536, 1, 1),
        "rope_theta": 1e6,
        "routed_scaling_factor": 1.8,
    },
    "minicpm3": {
        **_body("minicpm3", 62, 2560, 6400, 73448, 32768),
        **_latent(40, 768, 256, 64, 32, 64),
    },
    "mixtral": {
        **_body("mixtral", 32, 4096, 14336, 32000, 32768),
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    },
    "qwen3-30b-a3b": {
        **_body("qwen3_moe", 48, 2048, 6144, 151936, 40960),
        **_grouped(32, 4, 128),
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
        "rope_theta": 1e6,
    },
    "glm-4.5-air": {
        **_body("glm4_moe", 46, 4096, 10944, 151552, 131072),
        **_grouped(96, 8, 128),
        **_experts(128, 8, 1408, 1, 1),
        "attention_bias": True,
        "rope_theta": 1e6,
    },
    "minimax-m2": {
        **_body("minimax_m2", 62, 3072, 1536, 200064, 204800),
        **_grouped(48, 8, 128),
        "num_local_experts": 256,
        "num_experts_per_tok": 8,
        "rotary_dim": 64,
    },
    "llama-3.1-8b": {
        **_body("llama", 32, 4096, 14336, 128256, 131072),
        **_grouped(32, 8, 128),
        "rms_norm_eps": 1e-5,
        "rope_theta": 5e5,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
    },
    "qwen3-8b": {
        **_body("qwen3", 36, 4096, 12288, 151936, 40960),
        **_grouped(32, 8, 128),
        "rope_theta": 1e6,
    },
    "granite": {
        **_body("granitemoe", 24, 1024, 512, 49155, 131072),
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "num_local_experts": 32,
        "num_experts_per_tok": 8,
        "attention_multiplier": 1 / 64,
        "embedding_multiplier": 12.0,
        "residual_multiplier": 0.22,
        "logits_scaling": 6.0,
        "rope_theta": 1.5e6,
        "tie_word_embeddings": True,
    },
    "qwen3.6-35b-a3b": {
        **_body("qwen3_5_moe_text", 40, 2048, 512, 248320, 262144),
        **_grouped(16, 2, 256),
        **_hybrid(32),
        **_qwen_experts(256, 8),
        **_QWEN3_5_ROPE,
    },
    "qwen3-coder-next": {
        **_body("qwen3_next", 48, 2048, 5120, 151936, 262144),
        **_grouped(16, 2, 256),
        **_hybrid(32),
        **_qwen_experts(512, 10),
        "rope_theta": 5e6,
    },
    "qwen3.8-27b": {
        **_body("qwen3_5_text", 64, 5120, 17408, 248320, 262144),
        **_grouped(24, 4, 256),
        **_hybrid(48),
        **_QWEN3_5_ROPE,
    },
    "qwen3.8-flash-next": {
        **_body("qwen4_exp_text", 48, 2560, 640, 248320, 262144),
        **_grouped(24, 2, 256),
        **_hybrid(48),
        **_qwen_experts(512, 10, 640),
        **_QWEN3_5_ROPE,
        "output_gate_type": "sigmoid",
        "hc_count": 4,
        "hc_lowrank": 320,
        "indexer_n_heads": 4,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 128,
        "indexer_budget": 2048,
        "indexer_compress_ratio": 4,
        "ple_layer_ids": [2],
        "heads_per_ngram": 8,
        "ngram_vocab_size_base": 20_000_000,
        "split_ngram_parts": 128,
        "eos_token_id": 248044,
    },
    "gpt-oss-20b": {
        **_body("gpt_oss", 24, 2880, 2880, 201088, 131072),
        **_grouped(64, 8, 64),
        "num_local_experts": 32,
        "num_experts_per_tok": 4,
        "sliding_window": 128,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150000,
        "rope_scaling": {
            "rope_type": "yarn",
            "factor": 32.0,
            "beta_fast": 32.0,
            "beta_slow": 1.0,
            "original_max_position_embeddings": 4096,
            "truncate": False,
        },
    },
    "gemma-4-26b-a4b": {
        **_body("gemma4_text", 30, 2816, 2112, 262144, 262144),
        **_gemma(16, 8, 2),
        "enable_moe_block": True,
        "num_experts": 128,
        "top_k_experts": 8,
        "moe_intermediate_size": 704,
    },
    "gemma-4-31b": {
        **_body("gemma4_text", 60, 5376, 21504, 262144, 262144),
        **_gemma(32, 16, 4),
    },
    "inkling-2-mini": {
        **_body("inkling2_loop_text", 24, 2304, 1152, 201024, 1048576),
        **_grouped(24, 8, 128),
        **{f"swa_{key}": size for key, size in _grouped(24, 8, 128).items()},
        "unpadded_vocab_size": 200058,
        "n_routed_experts": 128,
        "num_experts_per_tok": 8,
        "route_scale": 8.0,
        "d_rel": 16,
        "rel_extent": 1024,
        "sliding_window_size": 1024,
        "sconv_kernel_size": 4,
        "log_scaling_n_floor": 8192,
        "log_scaling_alpha": 0.1,
        "qk_l2_clip_threshold": 512**0.5,
        "rel_l2_clip_threshold": 8.0,
        "mlp_gate_softcap": 4.0,
        "mlp_up_softcap": 25.0,
        "final_logit_softcapping": 30.0,
        "n_layers_per_attn_res_block": 6,
        "loop_config": _loop(6, 18, 64),
    },
    "nemotron-3-nano": {
        **_body("nemotron_h", 52, 2688, 1856, 131072, 262144),
        **_nemotron(64, 128, 6, 1856),
        "hybrid_override_pattern": "MEMEM*E" * 5 + "MEMEMEM*EMEMEMEME",
        "routed_scaling_factor": 2.5,
    },
    "nemotron-3-super": {
        **_body("nemotron_h", 88, 4096, 2688, 131072, 262144),
        **_nemotron(128, 512, 22, 2688),
        "hybrid_override_pattern": "MEMEMEM*E" * 3 + "MEMEMEMEM*E" * 4 + "MEMEMEM*EMEMEMEME",
        "routed_scaling_factor": 5.0,
        "moe_latent_size": 1024,
    },
}


def cut(shape: str, layers: int) -> dict[str, Any]:
    """The first layers, of which at most one is dense, and at least one attends."""
    config = with_layers(SHAPES[shape], layers)
    if "first_k_dense_replace" in config:
        config["first_k_dense_replace"] = 1
    return config


def with_layers(config: dict[str, Any], layers: int) -> dict[str, Any]:
    """A shorter model that keeps each kind of layer, as far as so few can. A loop needs two."""
    if layers == config["num_hidden_layers"]:
        return dict(config)
    config = {**config, "num_hidden_layers": layers}
    if "full_attention_interval" in config:
        config["full_attention_interval"] = min(config["full_attention_interval"], layers)
    if "ple_layer_ids" in config:
        config["ple_layer_ids"] = [min(2, layers - 1)][: layers - 1]
    if "compress_ratios" in config and layers < 43:  # each kind of layer, as soon as possible
        config |= {"compress_ratios": [4, 128, 0, *[4, 128] * 20][:layers], "num_hash_layers": 1}
    if "index_kpool" in config:
        attends = (n % 4 == 3 or n == layers - 1 for n in range(layers))
        config["layer_types"] = ["indexed_attention" if a else "linear_attention" for a in attends]
        config["mlp_layer_types"] = ["dense"] * (layers > 1) + ["sparse"] * max(1, layers - 1)
    if "index_skip_topk_offset" in config:
        config["index_skip_topk_offset"] = 1
    if config["model_type"] == "nemotron_h":
        pairs = ["*E", "M" if layers > 2 else "ME", *["ME"] * layers][:layers]
        config["hybrid_override_pattern"] = pattern = "".join(reversed(pairs))
        config["num_hidden_layers"] = len(pattern)
        config.pop("layers_block_type", None)
    if "loop_config" in config:
        config["num_hidden_layers"] = layers = max(layers, 2)
        block = max(1, layers // 4)
        kinds = ["hybrid_sliding" if (n + 1) % max(2, block) else "hybrid" for n in range(layers)]
        config.update(n_layers_per_attn_res_block=block, layer_types=kinds)
        end = min(3, layers) * block
        config["loop_config"] = _loop(block, end, config["loop_config"]["gate_rank"])
        config.pop("local_layer_ids", None)
    return config
