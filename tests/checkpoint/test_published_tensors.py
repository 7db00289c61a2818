"""The name, shape and type of each tensor that the families of 2026 are published with.

A line is a name, a shape and, unless it is bf16, a type. `{a,b}` and `{0..9}` stand for each of
those. The totals come from public reports, so they check the lines. Vision towers are left out.
"""

import math
import os
import re

import pytest

from localmla.checkpoint.reader import Checkpoint
from localmla.checkpoint.shards import DTYPES, Span, Stored
from tests.support.published import SHAPES
from tests.support.tiny import write_json


def layers(count, period, last):
    """The last of each period, or the others."""
    numbers = (n for n in range(count) if (n % period == period - 1) == last)
    return f"layers.{{{','.join(map(str, numbers))}}}"


def qwen_attention(layer, hidden, heads, kv_heads):
    return f"""
    {layer}.self_attn.q_proj.weight {512 * heads},{hidden}
    {layer}.self_attn.{{k,v}}_proj.weight {256 * kv_heads},{hidden}
    {layer}.self_attn.o_proj.weight {hidden},{256 * heads}
    {layer}.self_attn.{{q,k}}_norm.weight 256"""


def mlp(module, hidden, width):
    return f"""
    {module}.{{gate,up}}_proj.weight {width},{hidden}
    {module}.down_proj.weight {hidden},{width}"""


def qwen_dense():
    model, delta = "model.language_model", f"model.language_model.{layers(64, 4, False)}"
    every = f"{{{model}.layers.{{0..63}},mtp.layers.0}}"
    return f"""
    {{lm_head,{model}.embed_tokens}}.weight 248320,5120
    {{{model}.norm,mtp.norm,mtp.pre_fc_norm_{{embedding,hidden}}}}.weight 5120
    mtp.fc.weight 5120,10240
    {every}.{{input,post_attention}}_layernorm.weight 5120
    {mlp(f"{every}.mlp", 5120, 17408)}
    {qwen_attention(f"{{{model}.{layers(64, 4, True)},mtp.layers.0}}", 5120, 24, 4)}
    {delta}.linear_attn.{{A_log,dt_bias}} 48
    {delta}.linear_attn.conv1d.weight 10240,1,4
    {delta}.linear_attn.in_proj_{{a,b}}.weight 48,5120
    {delta}.linear_attn.in_proj_qkv.weight 10240,5120
    {delta}.linear_attn.in_proj_z.weight 6144,5120
    {delta}.linear_attn.norm.weight 128
    {delta}.linear_attn.out_proj.weight 5120,6144"""


def qwen_next():
    every, delta = "{model.layers.{0..47},mtp.layers.0}", f"model.{layers(48, 4, False)}"
    return f"""
    {{lm_head,model.embed_tokens}}.weight 151936,2048
    {{model.norm,mtp.norm,mtp.pre_fc_norm_{{embedding,hidden}}}}.weight 2048
    mtp.fc.weight 2048,4096
    {every}.{{input,post_attention}}_layernorm.weight 2048
    {every}.mlp.gate.weight 512,2048
    {every}.mlp.shared_expert_gate.weight 1,2048
    {mlp(every + ".mlp.{shared_expert,experts.{0..511}}", 2048, 512)}
    {qwen_attention(f"{{model.{layers(48, 4, True)},mtp.layers.0}}", 2048, 16, 2)}
    {delta}.linear_attn.{{A_log,dt_bias}} 32
    {delta}.linear_attn.conv1d.weight 8192,1,4
    {delta}.linear_attn.in_proj_ba.weight 64,2048
    {delta}.linear_attn.in_proj_qkvz.weight 12288,2048
    {delta}.linear_attn.norm.weight 128
    {delta}.linear_attn.out_proj.weight 2048,4096"""


def flash_next():
    model, delta = "model.language_model", f"model.language_model.{layers(48, 4, False)}"
    every = f"{{{model}.layers.{{0..47}},mtp.layers.0}}"
    full, ple = f"{{{model}.{layers(48, 4, True)},mtp.layers.0}}", f"{model}.layers.1.ple"
    joining = f"{every}.{{attn,mlp}}_hyper_connection"
    mixes = f"{{{joining},{{{model},mtp}}.hyper_connection_mixer}}"
    return f"""
    {{lm_head,{model}.embed_tokens}}.weight 248320,2560
    mtp.pre_fc_norm_embedding.weight 2560
    mtp.fc_{{embedding,hidden}}.weight 2560,2560
    {{mtp.pre_fc_norm_hidden,{mixes}.hc_norm,{ple}.norm_{{key,query,conv}}}}.weight 10240
    {mixes}.input_mix_weight_down.weight 320,10240
    {mixes}.input_mix_weight_up.weight 10240,320
    {joining}.block_inject_weight.weight 4,10240
    {every}.mlp.gate.weight 512,2560
    {every}.mlp.shared_expert_gate.weight 1,2560
    {every}.mlp.experts.gate_up_proj 512,1280,2560
    {every}.mlp.experts.down_proj 512,2560,640
    {mlp(f"{every}.mlp.shared_expert", 2560, 640)}
    {qwen_attention(full, 2560, 24, 2)}
    {full}.self_attn.indexer.index_qk_proj.weight 640,2560
    {full}.self_attn.indexer.{{q,k}}_layernorm.weight 128
    {delta}.linear_attn.{{A_log,dt_bias}} 48
    {delta}.linear_attn.conv1d.weight 10240,1,4
    {delta}.linear_attn.in_proj_{{a,b}}.weight 48,2560
    {delta}.linear_attn.in_proj_qkv.weight 10240,2560
    {delta}.linear_attn.in_proj_z.weight 6144,2560
    {delta}.linear_attn.norm.weight 128
    {delta}.linear_attn.out_proj.weight 2560,6144
    {ple}.key_proj.weight 10240,2560
    {ple}.value_proj.weight 2560,2560
    {ple}.conv1d.weight 10240,1,4
    {ple}.ple_embedding.ngram_embedding.shard_{{0..127}}.weight 2500012,160"""


def fp8(module, rows, columns):
    return f"""
    {module}.weight {rows},{columns} F8_E4M3
    {module}.weight_scale_inv {math.ceil(rows / 128)},{math.ceil(columns / 128)} F32"""


def fp8_mlps(model, last, hidden, dense_width, experts):
    """Three dense layers, and then mixtures up to the `last`, which is the MTP layer."""
    dense, sparse = f"{model}.layers.{{0..2}}.mlp", f"{model}.layers.{{3..{last}}}.mlp"
    routed = f"{sparse}.{{shared_experts,experts.{{0..{experts - 1}}}}}"
    return f"""
    {fp8(dense + ".{gate,up}_proj", dense_width, hidden)}
    {fp8(dense + ".down_proj", hidden, dense_width)}
    {fp8(routed + ".{gate,up}_proj", 2048, hidden)}
    {fp8(routed + ".down_proj", hidden, 2048)}
    {sparse}.gate.weight {experts},{hidden}
    {sparse}.gate.e_score_correction_bias {experts} F32
    {model}.layers.{last}.eh_proj.weight {hidden},{2 * hidden}"""


def token_indexed(last, indexed, sizes, norms="BF16"):
    hidden, vocabulary, dense_width, rank, queries, keys, index_heads = sizes
    every, indexer = f"model.layers.{{0..{last}}}", f"model.layers.{indexed}.self_attn.indexer"
    return f"""{fp8_mlps("model", last, hidden, dense_width, 256)}
    {{lm_head,model.embed_tokens}}.weight {vocabulary},{hidden}
    {{model.norm,{every}.{{input,post_attention}}_layernorm}}.weight {hidden} {norms}
    model.layers.{last}.{{enorm,hnorm,shared_head.norm}}.weight {hidden} {norms}
    {every}.self_attn.q_a_layernorm.weight {rank} {norms}
    {every}.self_attn.kv_a_layernorm.weight 512 {norms}
    {fp8(f"{every}.self_attn.q_a_proj", rank, hidden)}
    {fp8(f"{every}.self_attn.q_b_proj", queries, rank)}
    {fp8(f"{every}.self_attn.kv_a_proj_with_mqa", 576, hidden)}
    {fp8(f"{every}.self_attn.kv_b_proj", keys, 512)}
    {fp8(f"{every}.self_attn.o_proj", hidden, 16384)}
    {fp8(f"{indexer}.wq_b", 128 * index_heads, rank)}
    {fp8(f"{indexer}.wk", 128, hidden)}
    {indexer}.k_norm.{{weight,bias}} 128 {norms}
    {indexer}.weights_proj.weight {index_heads},{hidden}"""


def deepseek_v3_2():
    return f"""{token_indexed(61, "{0..61}", (7168, 129280, 18432, 1536, 24576, 32768, 64), "F32")}
    model.layers.61.{{embed_tokens,shared_head.head}}.weight 129280,7168"""


def glm_5_2():
    indexed = f"{{0,1,{','.join(map(str, range(2, 79, 4)))}}}"
    return token_indexed(78, indexed, (6144, 154880, 12288, 2048, 16384, 28672, 32))


def glm_5_3():
    model = "model.language_model"
    kda = f"{model}.{layers(45, 4, False)}.self_attn"
    mla = f"{model}.{{{layers(45, 4, True)},layers.45}}.self_attn"
    return f"""{fp8_mlps(model, 45, 4096, 12288, 288)}
    {{lm_head,{model}.embed_tokens}}.weight 154880,4096
    {model}.{{norm,layers.{{0..45}}.{{input,post_attention}}_layernorm}}.weight 4096
    {model}.layers.45.{{enorm,hnorm,shared_head.norm}}.weight 4096
    {model}.layers.{{0..44}}.hc_{{attn,ffn}}_fn 24,16384
    {model}.layers.{{0..44}}.hc_{{attn,ffn}}_base 24 F32
    {model}.layers.{{0..44}}.hc_{{attn,ffn}}_scale 3 F32
    {kda}.{{q,k,v}}_proj.weight 8192,4096
    {kda}.{{q,k,v}}_conv1d.weight 8192,1,4
    {kda}.b_proj.weight 64,4096
    {kda}.{{f,g}}_a_proj.weight 128,4096
    {kda}.{{f,g}}_b_proj.weight 8192,128
    {kda}.A_log 64 F32
    {kda}.dt_bias 8192 F32
    {kda}.o_norm.weight 128
    {kda}.o_proj.weight 4096,8192
    {fp8(f"{mla}.q_a_proj", 1536, 4096)}
    {fp8(f"{mla}.q_b_proj", 16384, 1536)}
    {fp8(f"{mla}.kv_a_proj_with_mqa", 512, 4096)}
    {fp8(f"{mla}.o_proj", 4096, 16384)}
    {mla}.q_a_layernorm.weight 1536
    {mla}.kv_a_layernorm.weight 512
    {mla}.kv_b_proj.weight 32768,512
    {mla}.indexer.wq_b.weight 4096,1536
    {mla}.indexer.{{wk.weight,index_kpool_compress_gate}} 128,4096
    {mla}.indexer.k_norm.{{weight,bias}} 128
    {mla}.indexer.weights_proj.weight 32,4096
    {mla}.indexer.index_kpool_compress_ape 4,128"""


def gpt_oss(count, experts):
    every = f"model.layers.{{0..{count - 1}}}"
    stacks = (
        f"""
        {every}.mlp.experts.{name}_proj_bias {experts},{rows}
        {every}.mlp.experts.{name}_proj_blocks {experts},{rows},90,16 U8
        {every}.mlp.experts.{name}_proj_scales {experts},{rows},90 U8"""
        for name, rows in (("gate_up", 5760), ("down", 2880))
    )
    return f"""{"".join(stacks)}
    {{lm_head,model.embed_tokens}}.weight 201088,2880
    {{model.norm,{every}.{{input,post_attention}}_layernorm}}.weight 2880
    {every}.mlp.router.weight {experts},2880
    {every}.mlp.router.bias {experts}
    {every}.self_attn.q_proj.weight 4096,2880
    {every}.self_attn.q_proj.bias 4096
    {every}.self_attn.{{k,v}}_proj.weight 512,2880
    {every}.self_attn.{{k,v}}_proj.bias 512
    {every}.self_attn.o_proj.weight 2880,4096
    {every}.self_attn.o_proj.bias 2880
    {every}.self_attn.sinks 64"""


def gemma(count, hidden, width, heads, full_kv_heads):
    model = "model.language_model"
    every = f"{model}.layers.{{0..{count - 1}}}"
    near, full = (f"{model}.{layers(count, 6, last)}.self_attn" for last in (False, True))
    return f"""
    {model}.embed_tokens.weight 262144,{hidden}
    {model}.norm.weight {hidden}
    {every}.{{input,post_attention,pre_feedforward,post_feedforward}}_layernorm.weight {hidden}
    {every}.layer_scalar 1
    {mlp(f"{every}.mlp", hidden, width)}
    {near}.q_proj.weight {256 * heads},{hidden}
    {near}.{{k,v}}_proj.weight {128 * heads},{hidden}
    {near}.o_proj.weight {hidden},{256 * heads}
    {near}.{{q,k}}_norm.weight 256
    {full}.q_proj.weight {512 * heads},{hidden}
    {full}.k_proj.weight {512 * full_kv_heads},{hidden}
    {full}.o_proj.weight {hidden},{512 * heads}
    {full}.{{q,k}}_norm.weight 512"""


def gemma_with_experts():
    every = "model.language_model.layers.{0..29}"
    return f"""{gemma(30, 2816, 2112, 16, 2)}
    {every}.{{pre_feedforward_layernorm_2,post_feedforward_layernorm_{{1,2}}}}.weight 2816
    {every}.experts.gate_up_proj 128,1408,2816
    {every}.experts.down_proj 128,2816,704
    {every}.router.proj.weight 128,2816
    {every}.router.scale 2816
    {every}.router.per_expert_scale 128"""


def inkling():
    every, loop = "model.llm.layers.{0..23}", "model.llm.layers.{6..17}.controllers.{attn,k,v,mlp}"
    near, full = (f"model.llm.{layers(24, 6, last)}" for last in (False, True))
    fp4, fp8 = "model.llm.layers.{0..19}.mlp.experts", "model.llm.layers.{20..23}.mlp.experts"
    return f"""
    model.llm.{{embed,unembed}}.weight 201024,2304
    model.llm.{{embed_norm,norm}}.weight 2304
    model.llm.middle_cycle_cross_pass_{{queries,kv_queries}} 24,2304 F32
    model.llm.attn_res.{{output_query,mlp_queries.{{0..23}}}} 2304 F32
    model.llm.attn_res.attn_queries.{{{{0..3}},{{5..9}},{{11..15}},{{17..21}}}} 2304 F32
    model.llm.attn_res.attn_queries.{{4,10,16,22}} 3,2304 F32
    {every}.attn.{{wq_du,gate_attn}}.weight 3072,2304
    {every}.attn.{{wk_dv,wv_dv}}.weight 1024,2304
    {every}.attn.wo_ud.weight 2304,3072
    {every}.attn.wr_du.weight 384,2304
    {every}.attn.attn_sink_proj.weight 24,2304
    {every}.attn.rel_logits_proj.proj 16,1024
    {every}.attn.q_l2_clip.scale 24,128
    {every}.attn.rel_l2_clip.scale 24,16
    {every}.{{attn,mlp}}_sconv.weight 2304,1,4
    {every}.mlp.gate.weight 128,2304
    {every}.mlp.gate.bias 128 F32
    {{{every}.mlp,{near}.attn,{full}.{{q,k,v}}_input}}_norm.weight 2304
    {near}.attn.{{k,v}}_sconv.weight 1024,1,4
    {full}.attn.{{k,v}}_sconv.static_w 4,1024
    {full}.attn.{{k,v}}_sconv.weight_proj 32,2304
    {loop}.down_weight 64,4608
    {loop}.{{gain,forget}}_weight 2304,64
    {fp4}.w13_weight 128,2304,1152 U8
    {fp4}.w13_weight_scale 128,2304,144 F8_E4M3
    {fp4}.w2_weight 128,2304,576 U8
    {fp4}.w2_weight_scale 128,2304,72 F8_E4M3
    {fp4}.{{w13,w2}}_weight_amax 128 F32
    {fp4}.{{w13,w2}}_weight_outer_scale_denominator 1 F32
    {fp8}.w13_weight 128,2304,2304 F8_E4M3
    {fp8}.w13_weight_scale 128,2304,72 U8
    {fp8}.w2_weight 128,2304,1152 F8_E4M3
    {fp8}.w2_weight_scale 128,2304,36 U8"""


def nemotron_nano():
    pattern = SHAPES["nemotron-3-nano"]["hybrid_override_pattern"]
    places = (
        ",".join(str(found.start()) for found in re.finditer(f"[{k}]", pattern)) for k in "M*E"
    )
    mamba, attention, moe = (f"backbone.layers.{{{each}}}.mixer" for each in places)
    return f"""
    {{lm_head,backbone.embeddings}}.weight 131072,2688
    backbone.{{norm_f,layers.{{0..51}}.norm}}.weight 2688
    {mamba}.{{A_log,D,dt_bias}} 64
    {mamba}.conv1d.weight 6144,1,4
    {mamba}.conv1d.bias 6144
    {mamba}.in_proj.weight 10304,2688
    {mamba}.norm.weight 4096
    {mamba}.out_proj.weight 2688,4096
    {attention}.q_proj.weight 4096,2688
    {attention}.{{k,v}}_proj.weight 256,2688
    {attention}.o_proj.weight 2688,4096
    {moe}.gate.weight 128,2688
    {moe}.gate.e_score_correction_bias 128 F32
    {moe}.experts.{{0..127}}.up_proj.weight 1856,2688
    {moe}.experts.{{0..127}}.down_proj.weight 2688,1856
    {moe}.shared_experts.up_proj.weight 3712,2688
    {moe}.shared_experts.down_proj.weight 2688,3712"""


MXFP4 = {"quantization_config": {"quant_method": "mxfp4"}}
FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
IN_ELEMENTS = "DeepSeek-V3.2", "GLM-5.2-FP8"  # whose second total counts those, and not bytes
OSS_120B = {**MXFP4, "num_hidden_layers": 36, "num_local_experts": 128}
# The shape, changes to its config, its lines, and the totals of tensors and bytes. Each total that
# is a difference is the checkpoint's less its vision tower's.
CHECKPOINTS = {
    "Qwen 27B": ("qwen3.8-27b", {}, qwen_dense(), 1199 - 333, 55_562_855_904 - 921_460_192),
    "Qwen3-Next-80B": ("qwen3-coder-next", {}, qwen_next(), 75_944, 162_649_725_440),
    "Qwen3.8-Flash-Next": (  # less the three tensors of its hash, too, which are read to be checked
        *("qwen3.8-flash-next", {}, flash_next()),
        *(1658 - 333 - 3, 359_999_963_128 - 897_862_112 - 35 * 8),
    ),
    "DeepSeek-V3.2": ("v3.2", FP8, deepseek_v3_2(), 92_425, 685_396_921_376),
    "GLM-5.2-FP8": ("glm-5.2", FP8, glm_5_2(), 118_629, 753_375_793_584),
    "GLM-5.3-Flash": (
        *("glm-5.3-flash", FP8, glm_5_3()),
        *(76_108 - 347, 328_326_771_576 - 1_127_254_016),
    ),
    "gpt-oss-20b": ("gpt-oss-20b", MXFP4, gpt_oss(24, 32), 459, 13_761_264_768),
    "gpt-oss-120b": ("gpt-oss-20b", OSS_120B, gpt_oss(36, 128), 687, 65_248_815_744),
    "Gemma 4 31B": (
        *("gemma-4-31b", {}, gemma(60, 5376, 21504, 32, 4)),
        *(1188 - 356, 62_546_177_752 - 1_151_487_072),
    ),
    "Gemma 4 26B": (
        *("gemma-4-26b-a4b", {}, gemma_with_experts()),
        *(1013 - 356, 51_611_872_412 - 1_145_588_832),
    ),
    "Inkling-2-Mini": ("inkling-2-mini", {}, inkling(), 822, 18_889_358_496),
    "Nemotron 3 Nano": ("nemotron-3-nano", {}, nemotron_nano(), 6243, 63_155_886_464),
}


def spelled_out(pattern):
    if not (found := re.search(r"\{([^{}]*)\}", pattern)):
        return {pattern}
    first, dots, last = found[1].partition("..")
    words = range(int(first), int(last) + 1) if dots else found[1].split(",")
    before, after = pattern[: found.start()], pattern[found.end() :]
    return set().union(*(spelled_out(f"{before}{word}{after}") for word in words))


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_every_tensor_is_accounted_for(name, tmp_path):
    """Opening a checkpoint fails on a tensor that is missing, surplus or misshapen."""
    shape, changes, lines, *totals = CHECKPOINTS[name]
    if totals[0] > 90_000 and not os.environ.get("LOCALMLA_TEST_MODELS"):
        pytest.skip("it takes 6 s, so it runs with the other checks of published files")
    tensors, nbytes = {}, 0
    for pattern, sides, *kind in filter(None, map(str.split, lines.splitlines())):
        dtype, size = DTYPES[kind[0] if kind else "BF16"]
        stored = Stored(tuple(map(int, sides.split(","))), dtype, None, Span("model.safetensors"))
        tensors |= dict.fromkeys(names := spelled_out(pattern), stored)
        nbytes += len(names) * (1 if name in IN_ELEMENTS else size) * math.prod(stored.shape)
    write_json(tmp_path / "config.json", {**SHAPES[shape], **changes})
    has_mtp = name.startswith(("Qwen", "DeepSeek", "GLM"))
    assert len(Checkpoint(tmp_path, tensors).mtp_layers) == has_mtp
    assert [len(tensors), nbytes] == totals
