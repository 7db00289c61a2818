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
}


def cut(shape: str, layers: int) -> dict[str, Any]:
    """The first layers, of which at most one is dense."""
    config = {**SHAPES[shape], "num_hidden_layers": layers}
    if "first_k_dense_replace" in config:
        config["first_k_dense_replace"] = 1
    return config
