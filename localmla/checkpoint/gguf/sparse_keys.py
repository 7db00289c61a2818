"""As `keys.py`, for the architectures whose attention has an indexer."""

import math

from localmla.checkpoint.gguf.facts import Config, Facts
from localmla.checkpoint.gguf.keys import ROOT_SOFTPLUS, deepseek_experts, hybrid_moe, latent
from localmla.checkpoint.gguf.names import NGRAM_TABLE
from localmla.checkpoint.mixers.channel_delta import LINEAR
from localmla.checkpoint.ngrams import MAX_HEAD_ROWS, parse_ngrams
from localmla.checkpoint.settings import Settings
from localmla.sizes import round_up

_INDEXER = "head_count", "key_length", "top_k"
_DEEPSEEK_V4_SIZES = {
    "intermediate_size": "expert_feed_forward_length",  # to transformers, the same as the next
    "moe_intermediate_size": "expert_feed_forward_length",
    "n_routed_experts": "expert_count",
    "n_shared_experts": "expert_shared_count",
    "num_experts_per_tok": "expert_used_count",
    "o_groups": "attention.output_group_count",
    "o_lora_rank": "attention.output_lora_rank",
    "q_lora_rank": "attention.q_lora_rank",
    "qk_rope_head_dim": "rope.dimension_count",
    "sliding_window": "attention.sliding_window",
}
_GLM_5_2_CONTEXT = 2**20  # by which llama.cpp knows it, in a file that lists no indexers
_NGRAM_SEED, _NGRAM_SHARDS = 1234, 128  # as published. No file has them


def _indexer(facts: Facts, *keys: str) -> Config:
    sizes = (facts.whole(f"attention.indexer.{name}") for name in _INDEXER)
    return dict(zip(keys, sizes, strict=True))


def deepseek32(facts: Facts) -> Config:
    indexer = _indexer(facts, "index_n_heads", "index_head_dim", "index_topk")
    return latent(facts) | deepseek_experts(facts) | indexer


def glm_dsa(facts: Facts) -> Config:
    config = deepseek32(facts)
    if flags := facts.by_layer("attention.indexer.types"):
        config["indexer_types"] = ["full" if flag else "shared" for flag in flags]
    elif facts.whole("context_length") >= _GLM_5_2_CONTEXT:
        config |= {"index_topk_freq": 4, "index_skip_topk_offset": 3}
    return config


def deepseek4(facts: Facts) -> Config:
    if facts.count("expert_gating_func") != ROOT_SOFTPLUS:
        facts.refuse("expert_gating_func", f"{ROOT_SOFTPLUS} in this architecture")
    return {
        **{ours: facts.whole(key) for ours, key in _DEEPSEEK_V4_SIZES.items()},
        **_indexer(facts, "index_n_heads", "index_head_dim", "index_topk"),
        "num_key_value_heads": 1,
        "head_dim": facts.head_width,
        "compress_ratios": facts.by_layer("attention.compress_ratios"),
        "compress_rope_theta": facts.number("attention.compress_rope_freq_base"),
        "num_hash_layers": facts.count("hash_layer_count"),
        "norm_topk_prob": facts.flag("expert_weights_norm"),
        "routed_scaling_factor": facts.factor("expert_weights_scale"),
        **_sinkhorn_and_limit(facts),
    }


def glm5_next(facts: Facts) -> Config:
    config, attends = deepseek32(facts), facts.by_layer("attention.head_count_kv")
    if not all(facts.items("attention.indexer.types")):
        facts.refuse("attention.indexer.types", "an indexer in each layer that attends")
    if "kda.gate_lower_bound" not in facts:
        facts.refuse("kda.gate_lower_bound", "a decay with a lower bound")
    dense = facts.count("leading_dense_block_count")
    return {
        **config,
        **_sinkhorn_and_limit(facts),
        "layer_types": ["indexed_attention" if heads else LINEAR for heads in attends],
        "mlp_layer_types": ["dense" if n < dense else "sparse" for n in range(len(attends))],
        "linear_num_heads": config["num_key_value_heads"],
        "linear_head_dim": facts.whole("kda.head_dim"),
        "linear_conv_kernel_dim": facts.whole("ssm.conv_kernel"),
        "linear_lower_bound": facts.values["kda.gate_lower_bound"],
        "index_kpool": facts.whole("attention.indexer.kpool"),
        "index_kpool_always_select_tail": facts.flag("attention.indexer.kpool_select_tail", True),
    }


def _sinkhorn_and_limit(facts: Facts) -> Config:
    limit = facts.number("swiglu_clamp_exp")
    if facts.number("swiglu_clamp_shexp", limit) != limit:
        facts.refuse("swiglu_clamp_shexp", f"{limit:g}, as for the routed experts")
    return {
        "hc_mult": facts.whole("hyper_connection.count"),
        "hc_sinkhorn_iters": facts.whole("hyper_connection.sinkhorn_iterations"),
        "hc_eps": facts.number("hyper_connection.epsilon"),
        "swiglu_limit": limit,
    }


def qwen4(facts: Facts) -> Config:
    return {
        **hybrid_moe(facts),
        **_indexer(facts, "indexer_n_heads", "indexer_head_dim", "indexer_budget"),
        "indexer_kv_heads": 1,
        "indexer_compress_ratio": facts.size("attention.compress_ratios"),
        "hc_count": facts.whole("hyper_connection.count"),
        "hc_lowrank": facts.whole("hyper_connection.low_rank"),
        "output_gate_type": "sigmoid",
        **(_ngrams(facts) if facts.items("ple.layers") else {"ple_layer_ids": []}),
    }


def _ngrams(facts: Facts) -> Config:
    """A config gives the hash by rules, so the file's numbers must follow those."""
    sizes, table = facts.items("ple.head_vocab_sizes"), facts.tensors.get(NGRAM_TABLE)
    if not sizes or not all(type(size) is int and 0 < size <= MAX_HEAD_ROWS for size in sizes):
        facts.refuse("ple.head_vocab_sizes", f"a number up to {MAX_HEAD_ROWS} for each head")
    usual_rows = round_up(sum(sizes), _NGRAM_SHARDS)
    rows = table.shape[0] if table else usual_rows
    config = {
        "ple_layer_ids": [facts.whole("ple.layers", least=0) + 1],
        "ple_embed_dim": len(sizes) * facts.whole("embedding_length_per_layer_input"),
        "ple_conv_kernel_size": facts.whole("ple.conv_kernel"),
        "ngram_size": facts.whole("ple.ngram_size"),
        "heads_per_ngram": facts.whole("ple.heads_per_ngram"),
        "ngram_vocab_size_base": sizes[0],
        "make_ngram_vocab_size_divisible_by": _NGRAM_SHARDS if rows == usual_rows else rows,
        "split_ngram_parts": math.gcd(rows, _NGRAM_SHARDS),
        "seed": _NGRAM_SEED,
        "eos_token_id": facts.whole("ple.eos_token_id", least=0),
    }
    vocabulary, hidden = (
        facts.tensors["token_embd.weight"].shape[0],
        facts.whole("embedding_length"),
    )
    whole = Settings({**config, "vocab_size": vocabulary, "hidden_size": hidden}, facts.origin)
    [ngrams] = parse_ngrams(whole, facts.layers).values()
    for key, numbers in {
        "ple.layer_multipliers": ngrams.multipliers,
        "ple.head_vocab_sizes": ngrams.head_rows,
        "ple.head_offsets": ngrams.head_offsets,
    }.items():
        if tuple(facts.items(key)) != numbers:
            facts.refuse(key, "the numbers that the makers' rule gives")
    return config
