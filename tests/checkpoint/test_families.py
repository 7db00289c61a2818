"""Every family's maths, against transformers."""

import random
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

import localmla
from localmla.checkpoint.reader import Checkpoint
from localmla.engine.options import Options
from localmla.engine.startup import start_engine
from localmla.reporting import Reporter
from tests.support.compare import error, worst_row_error
from tests.support.parity import TOKENS, check_parity
from tests.support.published import SHAPES, cut
from tests.support.tiny import change_json, logits_of, tiny, write_model

LONG_ROPE = {
    "type": "longrope",
    "short_factor": [1 + i / 2 for i in range(16)],
    "long_factor": [1.5 + i for i in range(16)],
}
LLAMA3 = {**SHAPES["llama-3.1-8b"]["rope_scaling"], "original_max_position_embeddings": 64}
V2_GROUPS = {"topk_method": "group_limited_greedy", "n_group": 3, "topk_group": 2}
VARIANTS = {
    "deepseek-v2-lite": tiny("v2-lite"),
    "deepseek-v2": tiny("v2-lite", q_lora_rank=32, routed_scaling_factor=16.0, **V2_GROUPS),
    "deepseek-v3": tiny("v3"),
    "moonlight": tiny("v3", q_lora_rank=None, rope_scaling=None, n_group=1, topk_group=1),
    "kimi-k2": tiny("v3", model_type="kimi_k2", n_group=1, topk_group=1),
    "v3 with rope in halves": tiny("v3", rope_interleave=False, norm_topk_prob=False),
    "glm-4.7-flash": tiny("glm-4.7-flash"),
    "glm with layer types": tiny("glm-4.7-flash", mlp_layer_types=["sparse", "dense", "sparse"]),
    "minicpm3": tiny(
        "minicpm3", rope_scaling={**LONG_ROPE, "original_max_position_embeddings": 32768}
    ),
    "minicpm3 past its first context": tiny(
        "minicpm3", rope_scaling={**LONG_ROPE, "original_max_position_embeddings": 64}
    ),
    "mixtral": tiny("mixtral"),
    "mixtral with a window and gelu": tiny("mixtral", sliding_window=20, hidden_act="gelu"),
    "granite": tiny("granite"),
    "granite with relu": tiny("granite", hidden_act="relu", tie_word_embeddings=False),
    "qwen3": tiny("qwen3-30b-a3b", sliding_window=8),
    "qwen3 with dense layers, yarn and a window": tiny(
        "qwen3-30b-a3b",
        mlp_only_layers=[1],
        norm_topk_prob=False,
        hidden_act="gelu_pytorch_tanh",
        use_sliding_window=True,
        sliding_window=70,
        rope_scaling={
            "rope_type": "yarn",
            "factor": 4.0,
            "original_max_position_embeddings": 10240,
        },
    ),
    "glm-4.5-air": tiny("glm-4.5-air"),
    "glm-4.7": tiny("glm-4.5-air", use_qk_norm=True, routed_scaling_factor=2.5),
    "minimax-m2": tiny("minimax-m2"),
    "llama 3.1": tiny("llama-3.1-8b"),
    "llama with every range of llama3 rope in use": tiny("llama-3.1-8b", rope_scaling=LLAMA3),
    "llama with biases, linear rope and a tied head": tiny(
        "llama-3.1-8b",
        attention_bias=True,
        rope_scaling={"type": "linear", "factor": 4.0},
        tie_word_embeddings=True,
    ),
    "llama with other families' keys left in": tiny(
        "llama-3.1-8b", scale_emb=12, scale_depth=1.4, logits_scaling=6.0, use_qk_norm=True
    ),
    "dense qwen3": tiny("qwen3-8b"),
    "dense qwen3 with windows after the first layer": tiny(
        "qwen3-8b", use_sliding_window=True, sliding_window=20, max_window_layers=1
    ),
    "dense qwen3 with layer types": tiny(
        "qwen3-8b",
        use_sliding_window=True,
        sliding_window=70,
        layer_types=["sliding_attention", "full_attention", "sliding_attention"],
    ),
    "qwen3.6": tiny("qwen3.6-35b-a3b"),
    "qwen3-next": tiny("qwen3-coder-next"),
    "qwen3-next with a dense layer, biases and two taps": tiny(
        "qwen3-coder-next",
        mlp_only_layers=[1],
        norm_topk_prob=False,
        attention_bias=True,
        linear_conv_kernel_dim=2,
        linear_num_value_heads=6,
    ),
    "dense qwen3.5 with layer types and a tied head": tiny(
        "qwen3.8-27b",
        layer_types=["linear_attention", "full_attention", "linear_attention"],
        tie_word_embeddings=True,
    ),
    "qwen3.8-flash-next": tiny("qwen3.8-flash-next", eos_token_id=[TOKENS[9], 258]),
    "qwen4 with three streams, blocks of two and no table": tiny(
        "qwen3.8-flash-next",
        model_type="qwen4_moe_text",
        layer_types=["indexed_attention", "linear_attention", "full_attention"],
        hc_count=3,
        indexer_compress_ratio=2,
        indexer_n_heads=3,
        output_gate_type=None,
        ple_layer_ids=[],
        attention_bias=True,
    ),
    "deepseek-v3.2": tiny("v3.2"),
    "glm-5.2": tiny("glm-5.2"),
    "deepseek-v4": tiny("v4-flash"),
    "deepseek-v4 with three streams, and groups of two pages": tiny(
        "v4-flash", hc_mult=3, hc_sinkhorn_iters=2, compress_rate_hca=128, sliding_window=128
    ),
    "glm-5.3-flash": tiny("glm-5.3-flash"),
    "gpt-oss": tiny("gpt-oss-20b"),
    "gpt-oss with square experts and a window over a page": tiny(
        "gpt-oss-20b", intermediate_size=64, sliding_window=70
    ),
    "gemma 4": tiny("gemma-4-26b-a4b", final_logit_softcapping=3.0),
    "dense gemma 4 with values of its own, and biases": tiny(
        "gemma-4-31b", attention_k_eq_v=False, attention_bias=True, sliding_window=70
    ),
    "inkling": tiny("inkling-2-mini", num_hidden_layers=8),
    "inkling with blocks of one layer, and other heads in its windows": tiny(
        "inkling-2-mini",
        swa_num_attention_heads=2,
        swa_num_key_value_heads=1,
        sliding_window_size=70,
    ),
    "nemotron": tiny("nemotron-3-nano"),
    "nemotron with latent experts and a dense MLP": tiny(
        "nemotron-3-super", hybrid_override_pattern="M-*EME", num_hidden_layers=6
    ),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_float32_logits_in_prefill_and_token_by_token(variant, tmp_path):
    check_parity(tmp_path, write_model(tmp_path, VARIANTS[variant]))


@pytest.mark.parametrize("variant", ["deepseek-v3", "mixtral", "granite", "minimax-m2"])
def test_tensors_under_their_in_memory_names(variant, tmp_path):
    check_parity(tmp_path, write_model(tmp_path, VARIANTS[variant], save_original_format=False))


def test_shards(tmp_path):
    reference = write_model(tmp_path, VARIANTS["qwen3"], max_shard_size="100KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    check_parity(tmp_path, reference)


def test_pickled_weights_with_the_leftovers_that_checkpoints_carry(tmp_path):
    reference = write_model(tmp_path, VARIANTS["minicpm3"])
    tensors = load_file(tmp_path / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(16)
    tensors["model.layers.0.self_attn.o_proj.bias"] = torch.zeros(64)
    torch.save(tensors, tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    check_parity(tmp_path, reference)


def test_block_fp8_with_ragged_edges(tmp_path):
    quantization = {"quant_method": "fp8", "weight_block_size": [40, 24]}
    write_model(tmp_path, VARIANTS["deepseek-v3"], torch.bfloat16)
    tensors, name = load_file(tmp_path / "model.safetensors"), "model.layers.0.mlp.up_proj.weight"
    codes, scales = torch.randn(96, 64).to(torch.float8_e4m3fn), torch.rand(3, 3)
    save_file({**tensors, name: codes, f"{name}_scale_inv": scales}, tmp_path / "model.safetensors")
    change_json(tmp_path / "config.json", quantization_config=quantization)
    checkpoint = Checkpoint(tmp_path)
    expected = codes.float() * scales.repeat_interleave(40, 0).repeat_interleave(24, 1)[:96, :64]
    actual = checkpoint.matrix(checkpoint.inventory.dense_mlp(0).up).codes
    assert torch.equal(actual, expected.bfloat16())


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float16, 1e-4), (torch.bfloat16, 0.02)])
def test_half_precision_folders_load_as_they_are(dtype, bound, tmp_path):
    expected = logits_of(write_model(tmp_path, VARIANTS["minicpm3"], dtype), TOKENS)
    with localmla.load(tmp_path, device="cpu") as model:
        assert model._engine.runner.model.decoder.head.codes.dtype == dtype
        logits = model.logits(torch.tensor(TOKENS))
    assert logits.dtype == torch.float32 and error(logits, expected) < bound


@pytest.mark.parametrize(
    ("shape", "length"),
    [
        ("qwen3.6-35b-a3b", 300),
        ("gpt-oss-20b", 300),
        ("gemma-4-26b-a4b", 1100),
        ("inkling-2-mini", 1100),
        ("nemotron-3-nano", 300),
    ],
)
def test_the_published_heads_past_the_published_window(shape, length, tmp_path):
    small, config = tiny(shape), cut(shape, 2)
    outside_mixers = "vocab|hidden_size|intermediate|expert|token_id"
    config |= {key: size for key, size in small.items() if re.search(outside_mixers, key)}
    tokens = random.Random(0).choices(range(261), k=length)
    expected = logits_of(write_model(tmp_path, config), tokens)
    engine = start_engine(Checkpoint(tmp_path), Options("cpu", 1, context=2048), Reporter())
    assert worst_row_error(engine.logits(tokens, prompt_tokens=length - 20), expected) < 1e-4
