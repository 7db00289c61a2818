"""No config key that changes the maths is dropped in silence. transformers is the reference."""

import inspect
import json
import re
import sys

import pytest
import torch
import transformers

from localmla.checkpoint.config import parse_architecture
from localmla.checkpoint.families import FAMILIES
from localmla.checkpoint.inventory import Inventory
from localmla.checkpoint.settings import Settings
from localmla.errors import ModelError
from tests.support.cli import localmla_here
from tests.support.compare import typical_error
from tests.support.exporting import TOKENS, exported
from tests.support.parity import check_parity
from tests.support.published import SHAPES
from tests.support.tiny import change_json, logits_of, tiny, write_model, write_tokenizer

# As Qwen3's model card has it.
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
SAVED_BY_TRANSFORMERS_5 = {
    "rope_theta": None,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
}
WAYS_TO_ADD_YARN = {
    "beside rope_theta": {"rope_scaling": YARN},
    "beside rope_parameters": {**SAVED_BY_TRANSFORMERS_5, "rope_scaling": YARN},
    "inside rope_parameters": {"rope_theta": None, "rope_parameters": {**YARN, "rope_theta": 1e6}},
}


def parse(shape, **changes):
    return parse_architecture(Settings({**SHAPES[shape], **changes}, "config.json"))


@pytest.mark.parametrize("way", WAYS_TO_ADD_YARN)
def test_yarn_gives_the_longer_context_and_keeps_theta(way, tmp_path):
    reference = write_model(tmp_path, tiny("qwen3-30b-a3b", rope_scaling=YARN))
    change_json(tmp_path / "config.json", **{"rope_scaling": None, **WAYS_TO_ADD_YARN[way]})
    check_parity(tmp_path, reference)
    plan = ("plan", tmp_path, "--device", "cpu", "--json", "--context")
    assert localmla_here(*plan, 131072).json()["context"] == 131072
    assert "131072" in localmla_here(*plan, 131073).refusal()


def test_an_export_keeps_the_theta_beside_a_yarn_block(tmp_path):
    source = tmp_path / "source"
    reference = write_model(source, tiny("qwen3-8b", rope_scaling=YARN), torch.bfloat16)
    write_tokenizer(source)
    change_json(source / "config.json", **SAVED_BY_TRANSFORMERS_5)
    out = tmp_path / "model"
    localmla_here("quantize", source, "--scheme", "none", "--out", out, "--json").json()
    theirs = transformers.AutoModelForCausalLM.from_pretrained(exported(out), dtype=torch.float32)
    assert typical_error(logits_of(theirs, TOKENS), logits_of(reference, TOKENS)) < 1e-4


@pytest.mark.parametrize(
    ("shape", "changes"),
    [
        ("qwen3-8b", {"rope_scaling": YARN, "original_max_position_embeddings": 64}),
        ("qwen3-8b", {"rope_scaling": {}, **SAVED_BY_TRANSFORMERS_5}),
        ("qwen3-8b", {"rope_scaling": {**YARN, "attention_factor": 0.7, "truncate": False}}),
        ("glm-4.5-air", {"rope_scaling": YARN}),
        ("glm-4.5-air", {"rope_parameters": {"partial_rotary_factor": 0.25, "rope_theta": 500}}),
        ("granite", {"sliding_window": 8}),  # which Granite's code does not read
    ],
    ids=str,
)
def test_keys_count_as_in_transformers(shape, changes, tmp_path):
    check_parity(tmp_path, write_model(tmp_path, tiny(shape, **changes)))


@pytest.mark.parametrize(
    ("shape", "changes", "named"),
    [
        ("qwen3-8b", {"rope_parameters": {"full_attention": YARN}}, "full_attention"),
        ("qwen3-8b", {"rope_parameters": {**YARN, "rope_type": "default"}}, "factor"),
        ("qwen3-8b", {"rope_parameters": {"rope_type": "default", "type": "yarn"}}, "type"),
        ("qwen3-8b", {"rope_scaling": {**YARN, "llama_4_scaling_beta": 0.1}}, "llama_4"),
        ("qwen3-8b", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("qwen3-8b", {"layer_types": ["linear_attention"] * 36}, "layer_types"),
        ("qwen3-8b", {"layer_types": ["sliding_attention"] * 36}, "layer_types"),
        ("qwen3-8b", {"is_causal": False}, "is_causal"),
        ("llama-3.1-8b", {"mlp_bias": True}, "mlp_bias"),
        ("llama-3.1-8b", {"final_logit_softcapping": 30.0}, "softcapping"),
        ("llama-3.1-8b", {"per_layer_config": {"3": {"hidden_act": "relu"}}}, "per_layer"),
        ("minimax-m2", {"attn_type_list": [0, 1] * 31}, "attn_type_list"),
        ("minimax-m2", {"rotary_dim": 130}, "rotary_dim"),
        ("mixtral", {"attention_bias": True}, "attention_bias"),
        ("v3", {"index_topk": 2048}, "indexer"),
        ("v3", {"layer_types": ["sliding_attention"] * 61}, "layer_types"),
        ("qwen3-8b", {"rope_parameters": {"mrope_section": [1, 1, 2]}}, "mrope_section"),
        ("qwen3-8b", {"rope_parameters": {"rope_type": "proportional"}}, "proportional"),
        ("qwen3-30b-a3b", {"shared_expert_intermediate_size": 64}, "shared_expert"),
        ("qwen3.8-27b", {"attn_output_gate": False}, "attn_output_gate"),
        ("qwen3.8-27b", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("qwen3.8-27b", {"hidden_act": "gelu"}, "hidden_act"),
        ("qwen3.8-27b", {"linear_num_value_heads": 40}, "multiple of the 16"),
        ("qwen3.8-27b", {"linear_key_head_dim": 256}, "linear_key_head_dim"),
        ("qwen3.8-27b", {"layer_types": ["sliding_attention"] * 64}, "layer_types"),
        ("gpt-oss-20b", {"swiglu_limit": 10.0}, "swiglu_limit"),
        ("gpt-oss-20b", {"swiglu_alpha": 1.0}, "swiglu_alpha"),
        ("gpt-oss-20b", {"num_local_experts": None}, "num_local_experts"),
        ("gemma-4-31b", {"hidden_size_per_layer_input": 256}, "embedding for each layer"),
        ("gemma-4-31b", {"num_kv_shared_layers": 20}, "num_kv_shared_layers"),
        ("gemma-4-31b", {"use_bidirectional_attention": "all"}, "use_bidirectional"),
        ("gemma-4-31b", {"per_layer_config": {"05": {"hidden_act": "relu"}}}, "hidden_act"),
        ("gemma-4-31b", {"per_layer_config": {"60": {"head_dim": 64}}}, "60 layers"),
        ("gemma-4-31b", {"rope_parameters": {"rope_theta": 1e4}}, "sliding_attention"),
        ("inkling-2-mini", {"mlp_up_softcap": 10.0}, "mlp_up_softcap"),
        ("inkling-2-mini", {"n_shared_experts": 1}, "n_shared_experts"),
        ("inkling-2-mini", {"q_bias": True}, "q_bias"),
        ("inkling-2-mini", {"attn_res_normalize_values": False}, "attn_res_normalize_values"),
        ("inkling-2-mini", {"loop_config": {"core_start": 4}}, "core_start"),
        ("inkling-2-mini", {"loop_config": {"core_end": 30}}, "core_end"),
        ("inkling-2-mini", {"loop_config": {"num_passes": 100}}, "num_passes"),
        ("inkling-2-mini", {"n_layers_per_attn_res_block": 2}, "at most 7 blocks"),
        ("nemotron-3-nano", {"hybrid_override_pattern": "MEE"}, "one MLP at most"),
        ("nemotron-3-nano", {"layers_block_type": ["mamba", "retention"]}, "layers_block_type"),
        ("nemotron-3-nano", {"mlp_hidden_act": "silu"}, "mlp_hidden_act"),
        ("nemotron-3-nano", {"time_step_limit": [0.0, 1.0]}, "time_step_limit"),
        ("nemotron-3-nano", {"use_bias": True}, "use_bias"),
        ("nemotron-3-nano", {"n_groups": 7}, "n_groups"),
        ("v3.2", {"index_topk": 4096}, "index_topk"),
        ("v3.2", {"indexer_rope_interleave": True}, "indexer_rope_interleave"),
        ("glm-5.2", {"index_topk_pattern": "SF" * 39}, "an indexer in the first layer"),
        ("qwen3.8-flash-next", {"indexer_kv_heads": 2}, "indexer_kv_heads"),
        ("qwen3.8-flash-next", {"indexer_compress_ratio": 3}, "indexer_compress_ratio"),
        ("qwen3.8-flash-next", {"ple_layer_ids": [2, 3]}, "ple_layer_ids"),
    ],
)
def test_maths_that_localmla_lacks_is_refused_by_name(shape, changes, named):
    with pytest.raises(ModelError, match=f"config.json.*{named}"):
        parse(shape, **changes)


def test_gemmas_embedding_scale_is_rounded_as_its_weights_are():
    assert parse("gemma-4-26b-a4b").embedding_scale == torch.tensor(2816**0.5).bfloat16().item()
    assert parse("gemma-4-31b").embedding_scale == torch.tensor(5376**0.5).bfloat16().item()
    assert parse("gemma-4-31b", dtype="float32").embedding_scale == 5376**0.5


def their_config(values):
    values = json.loads(json.dumps(values))
    return transformers.AutoConfig.for_model(values.pop("model_type"), **values)


def test_every_family_has_a_shape():
    assert {parse(shape).family for shape in SHAPES} == FAMILIES.keys() - {"kimi_k2", "qwen4_moe"}


@pytest.mark.parametrize("shape", SHAPES)
def test_every_key_that_transformers_reads_is_read(shape, monkeypatch):
    config, asked = their_config(SHAPES[shape]), set()
    model_class = getattr(transformers, FAMILIES[parse(shape).family].model_class)
    parts = re.split(r"\n(?=class |def )", inspect.getsource(sys.modules[model_class.__module__]))
    towers = (
        r"class \w+(Vision|Audio|Multimodal|Clippable|Conditional|(3_5|Moe|4|Loop|Exp|5Next)Model)"
    )
    code = "".join(part for part in parts if not re.match(towers, part))
    theirs = set(re.findall(r'(?:config\.|getattr\((?:self\.)?config, ")([a-z]\w*)', code))
    contains = Settings.__contains__
    monkeypatch.setattr(Settings, "__contains__", lambda s, k: asked.add(k) or contains(s, k))
    in_groups = {"topk_method": "noaux_tc", "n_group": 2, "topk_group": 2}
    architecture = parse_architecture(Settings({**config.to_dict(), **in_groups}, "config.json"))
    for_training = {"attention_dropout", "initializer_range", "pad_token_id"}
    for_training |= {"router_aux_loss_coef", "router_jitter_noise", "rescale_prenorm_residual"}
    for_training |= {"time_step_min", "time_step_max", "time_step_floor"}
    for_speed = {"chunk_size", "use_mamba_kernels", "num_logits_to_keep", "use_cache"}
    aliases = {"num_experts", "num_local_experts"}  # only the first that a config has is read
    if "loop_config" in SHAPES[shape]:  # which, like `sconv_kernel_size`, outranks these
        aliases |= {"loop_layer_index_start", "loop_layer_index_end", "loop_num_passes"}
        aliases |= {"loop_gate_rank", "conv_kernel_size", "total_num_hidden_layers"}
    if "linear_attn_config" in SHAPES[shape]:  # likewise
        aliases |= {key for key in theirs if key.startswith("linear_")}
    if "kv_lora_rank" in theirs:  # MLA's config derives these from others
        aliases |= {"head_dim", "num_key_value_heads"}
    unused = {"get_text_config", "kv_sharing_modes", "standardize"}  # methods, and a key of vision
    if architecture.names.split_layers:  # the list of their types gives their number
        unused.add("num_hidden_layers")
    if all(layer.mlp.mixture or not layer.mlp.exists for layer in architecture.layers):
        unused.add("intermediate_size")
    if not architecture.mixture:
        unused |= {"enable_moe_block", "moe_intermediate_size", "top_k_experts"}
    # These are refused, or count only beside one that is.
    refused = {"mlp_bias", "use_bidirectional_attention", "hidden_size_per_layer_input"}
    refused |= {"num_kv_shared_layers", "use_double_wide_mlp", "vocab_size_per_layer_input"}
    assert len(theirs) > 10
    assert not sorted(theirs - asked - for_training - for_speed - aliases - unused - refused)


@pytest.mark.parametrize("shape", SHAPES)
def test_an_omitted_key_has_the_default_of_transformers(shape):
    """Or else it is refused, or it changes a tensor's shape, which is refused at load."""
    short = {**SHAPES[shape], "num_hidden_layers": 18 if "loop_config" in SHAPES[shape] else 4}
    spelt_out, compared = their_config(SHAPES[shape]).to_dict(), 0
    for key in spelt_out.keys() - {"model_type", "num_hidden_layers"}:
        rest = {k: v for k, v in short.items() if k != key}
        try:
            ours = parse_architecture(Settings(rest, "config.json"))
        except ModelError:
            continue
        theirs = parse_architecture(Settings(their_config(rest).to_dict(), "config.json"))
        if ours == theirs or list(Inventory(ours)) == list(Inventory(theirs)):
            assert ours == theirs, key
            compared += 1
    assert compared > 10
