"""The models of `tests/fixtures/gguf`, which llama.cpp has converted and run."""

import hashlib
import random
import re
from pathlib import Path
from typing import NamedTuple

import torch

from tests.support.published import SHAPES, with_layers
from tests.support.sources import micro, weights_of

FIXTURES = Path(__file__).parents[1] / "fixtures/gguf"
VOCABULARY = 24
TOKENS = random.Random(0).choices(range(VOCABULARY), k=40)
BLOCK_ROWS = (4, 512)  # what libggml has quantized to each type


class Case(NamedTuple):
    config: dict
    options: tuple[str, ...] = ("--outtype", "q8_0")  # of the converter
    packing: str | None = None  # of the original's matrices: ModelOpt's FP8 or NVFP4, or MXFP4


def exact_digest(weights):
    """Of a float32 array. Zero has no sign."""
    return hashlib.sha256((weights + 0).tobytes()).hexdigest()


def original_weights(entry):
    """What the converter was given. Memories are short and long, and small matrices centred."""
    weights = weights_of(entry)
    if entry.name.endswith(("self_attn.A_log", "self_attn.dt_bias")):  # a decay for each channel
        weights = weights - 1 if entry.name.endswith("A_log") else 10 * weights - 14
    elif entry.name.endswith("A_log"):
        weights += torch.linspace(-6, -1, len(weights))
    elif re.search("controllers|quer|sconv|rel_logits|_fn$|ape$", entry.name):
        weights = (weights - 1) * (
            5 if re.search("quer|ape$", entry.name) else 5 * weights.shape[-1] ** -0.5
        )
    return weights


def small(shape, **changes):
    """Large enough that heads, groups of heads and the router's rule all matter."""
    config = micro(shape, vocab_size=VOCABULARY, num_hidden_layers=2)
    if "kv_lora_rank" not in config:
        config.update(num_attention_heads=4, num_key_value_heads=2)
    for key in {"n_routed_experts", "num_experts", "num_local_experts"} & config.keys():
        config.update({key: 3, "num_experts_per_tok": 2})
    if "first_k_dense_replace" in config:
        config.update(first_k_dense_replace=1)
    return {"rms_norm_eps": 1e-6, "rope_theta": 1e4, **config, **changes}


def _yarn(**keys):
    return {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, **keys}


def _hybrid(shape, **changes):
    """Three value heads share a key head, so that no order of them is its own inverse."""
    rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.5}
    rope |= {} if "coder" in shape else {"mrope_interleaved": True, "mrope_section": [2, 1, 1]}
    config = small(shape, full_attention_interval=2, mtp_num_hidden_layers=1, rope_parameters=rope)
    return {key: value for key, value in config.items() if key != "rope_theta"} | changes


def _gemma(shape, **changes):
    types = ["sliding_attention", "full_attention"]
    config = small(shape, sliding_window=9, layer_types=types, **changes)
    return {key: value for key, value in config.items() if key not in ("rope_theta", "dtype")}


def _inkling():
    """Three passes over two blocks. About half of the queries and keys are shortened."""
    limits = {"qk_l2_clip_threshold": 3.0, "rel_l2_clip_threshold": 2.0, "log_scaling_n_floor": 16}
    heads = {"swa_num_attention_heads": 4, "swa_num_key_value_heads": 2}
    return with_layers(small("inkling-2-mini", **limits, **heads, final_logit_softcapping=3.0), 3)


def _nemotron(shape, pattern):
    config = small(shape, **_SIGMOID, n_group=1, n_shared_experts=1, rms_norm_eps=1e-5)
    return config | {"hybrid_override_pattern": pattern, "num_hidden_layers": len(pattern)}


_SIGMOID = {"scoring_func": "sigmoid", "norm_topk_prob": True}
_LLAMA3 = SHAPES["llama-3.1-8b"]["rope_scaling"]
_ROUNDED_YARN = {**SHAPES["gpt-oss-20b"]["rope_scaling"], "truncate": True}
_LONG_ROPE = {
    "type": "longrope",
    "short_factor": [1.1, 1.5, 2.0, 3.0],
    "long_factor": [2.0, 4.0, 8.0, 16.0],
    "original_max_position_embeddings": 32768,
}
_Q8 = Case._field_defaults["options"]

CASES = {
    # llama.cpp takes queries that are not of low rank only in a model of 26 or 27 layers.
    "deepseek-v2": Case(
        small("v2-lite", q_lora_rank=32, routed_scaling_factor=1.5, n_shared_experts=2)
    ),
    "deepseek-v3": Case(
        small("v3", **_SIGMOID, n_routed_experts=9, n_group=3, topk_group=2, num_experts_per_tok=3),
        (*_Q8, "--fuse-gate-up-exps"),
    ),
    "kimi-k2": Case(
        small("v3", **_SIGMOID, routed_scaling_factor=2.827, rope_theta=5e4, q_lora_rank=64),
        ("--outtype", "bf16"),
    ),
    "deepseek-v3.2": Case(small("v3.2", **_SIGMOID, n_group=1, topk_group=1)),
    "deepseek-v4": Case(
        small("v4-flash", num_hidden_layers=3, num_hash_layers=1, rope_scaling=_yarn())
        | {"hc_mult": 4, "hc_eps": 1e-3, "hc_sinkhorn_iters": 5, "compress_rope_theta": 1.6e5}
        | {"n_shared_experts": 1, "routed_scaling_factor": 1.5, "norm_topk_prob": True}
        | {"num_key_value_heads": 1, "head_dim": 32}  # as wide as the indexer's, llama.cpp crashes
        | {"swiglu_limit": 10.0, "scoring_func": "sqrtsoftplus", "max_position_embeddings": 256},
        packing="MXFP4",
    ),
    "glm-5.2": Case(
        small("glm-5.2", **_SIGMOID, num_nextn_predict_layers=1, n_group=1, topk_group=1)
        | {"indexer_types": ["full", "shared"]}
    ),
    "glm-5.3": Case(
        small("glm-5.3-flash", **_SIGMOID, num_nextn_predict_layers=1, n_group=1, topk_group=1)
        | {"hc_mult": 4, "hc_eps": 1e-3, "hc_sinkhorn_iters": 5, "swiglu_limit": 10.0}
        | {"mla_use_nope": True},
        (*_Q8, "--fuse-qkv"),
    ),
    "glm-4.7-flash": Case(
        small("glm-4.7-flash", **_SIGMOID, num_nextn_predict_layers=1, n_group=1, topk_group=1)
    ),
    "glm-4.5": Case(
        small("glm-4.5-air", **_SIGMOID, num_nextn_predict_layers=1, use_qk_norm=True)
        | {"routed_scaling_factor": 2.5, "partial_rotary_factor": 0.5}
    ),
    "gemma-4-moe": Case(_gemma("gemma-4-26b-a4b", top_k_experts=2, final_logit_softcapping=3.0)),
    "gemma-4": Case(_gemma("gemma-4-31b"), (*_Q8, "--fuse-qkv")),
    # llama.cpp rounds the ends of YaRN's ramp, whatever the file says.
    "gpt-oss": Case(
        small("gpt-oss-20b", sliding_window=9, rope_theta=1.5e5, rope_scaling=_ROUNDED_YARN),
        packing="MXFP4",
    ),
    "granite": Case(small("granite", attention_multiplier=0.6)),
    "inkling": Case(_inkling()),
    "nemotron": Case(_nemotron("nemotron-3-nano", "MM*EME")),
    "nemotron-latent": Case(
        _nemotron("nemotron-3-super", "M*E")
        | {"num_nextn_predict_layers": 1, "mtp_hybrid_override_pattern": "*E"}
    ),
    "llama-3.1": Case(small("llama-3.1-8b", attention_bias=True), (*_Q8, "--fuse-qkv")),
    "llama-factors": Case(
        small("llama-3.1-8b", tie_word_embeddings=True)
        | {"rope_scaling": {**_LLAMA3, "original_max_position_embeddings": 64}},
        ("--outtype", "f16"),
    ),
    "minicpm3": Case(small("minicpm3", rope_scaling=_LONG_ROPE, rms_norm_eps=1e-5)),
    "minimax-m2": Case(small("minimax-m2", scoring_func="sigmoid", rope_theta=5e6)),
    "mixtral": Case(small("mixtral", rope_scaling={"type": "linear", "factor": 2.0})),
    "qwen3": Case(small("qwen3-8b", rope_scaling=_yarn(), max_position_embeddings=256)),
    "qwen3.5": Case(_hybrid("qwen3.8-27b")),
    "qwen3.5-moe": Case(_hybrid("qwen3.6-35b-a3b")),
    "qwen3-next": Case(_hybrid("qwen3-coder-next")),
    "qwen3-moe": Case(small("qwen3-30b-a3b"), (*_Q8, "--fuse-qkv")),
    "qwen3-moe-fp8": Case(small("qwen3-30b-a3b", num_hidden_layers=1), (), "FP8"),
    "qwen3-moe-nvfp4": Case(
        small("qwen3-30b-a3b", num_hidden_layers=1, hidden_size=64, moe_intermediate_size=64),
        ("--outtype", "bf16"),
        "NVFP4",
    ),
    # It comes last, since the converter keeps its names for an indexer's tensors from then on.
    "qwen4": Case(
        _hybrid("qwen3.8-flash-next", hc_count=3, ngram_size=3, split_ngram_parts=128)
        | {"layer_types": ["linear_attention", "full_attention"]}
    ),
}
