"""`export --format gguf`: each family against llama.cpp's converter, and each format's values."""

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from localmla.checkpoint.gguf.names import PAIRS
from localmla.checkpoint.gguf.types import NUMBERS
from localmla.checkpoint.reader import Checkpoint
from localmla.errors import InputError, ModelError
from localmla.formats.format import FP8, INT2, INT3, NF4, W8A8, Format
from tests.support.compare import typical_error, worst_row_error
from tests.support.gguf_cases import CASES, FIXTURES, TOKENS, small
from tests.support.gguf_exports import (
    FLOAT16,
    INT4,
    INT8,
    as_int4,
    exact_logits,
    export,
    write_source,
)
from tests.support.gguf_files import Contents
from tests.support.llama_logits import LlamaCpp
from tests.support.llama_vocabulary import CHECKOUT, with_llama_cpp

MXFP4, NVFP4 = Format.of_blocks("mxfp4"), Format.of_blocks("nvfp4")
FAMILIES = {name: case.config for name, case in CASES.items() if case.packing in (None, "MXFP4")}
MIXTRAL = small("mixtral", hidden_size=64, intermediate_size=128, num_hidden_layers=1)
LINEAR_WIDTHS = ("linear_key_head_dim", "linear_value_head_dim")
# The converter's options fuse these, and llama.cpp takes either form.
FUSED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    **PAIRS,
}
# Keys that may differ, since llama.cpp does not use them in these architectures.
UNUSED = {
    "deepseek4": ("feed_forward_length",),
    "inkling2_loop": ("rope.freq_base",),
    "nemotron_h_moe": ("rope.freq_base", "rope.dimension_count"),
    **dict.fromkeys(("qwen35", "qwen35moe", "qwen3next", "qwen4exp"), ("full_attention_interval",)),
}


def settings_of(metadata):
    """A file's keys for its architecture, over what llama.cpp takes for those that it omits."""
    name = metadata["general.architecture"]
    keys = {k.removeprefix(f"{name}."): v for k, v in metadata.items() if k.startswith(f"{name}.")}
    keys = {k: v[0] if type(v) is list and len(set(v)) == 1 else v for k, v in keys.items()}
    usual_width = keys["embedding_length"] // keys["attention.head_count"]
    defaults = {
        **{f"attention.{part}_length": usual_width for part in ("key", "value")},
        **{"expert_group_count": 1, "expert_group_used_count": 1, "expert_gating_func": 1},
        **{"expert_weights_norm": False, "moe_latent_size": 0, "loop.varying": False},
        "nextn_predict_layers": 0,
        **{"rope.scaling.yarn_beta_fast": 32, "rope.scaling.yarn_beta_slow": 1},
        **{"rope.scaling.yarn_truncate": True, "rope.scaling.finetuned": False},
        "attention.sliding_window_pattern": [True, False],
        "expert_feed_forward_length": keys.get("feed_forward_length"),
        "rope.dimension_count": keys.get("attention.key_length", usual_width),
        "rope.freq_base": 1e4,
        "rope.scaling.original_context_length": keys["context_length"],
    }
    if name == "minicpm3":  # it has LongRoPE whatever the file says
        defaults["rope.scaling.type"] = "longrope"
    return name, {k: v for k, v in (defaults | keys).items() if k not in UNUSED.get(name, ())}


def values_of(raw):
    if raw.type == NUMBERS["int32"]:
        return np.frombuffer(raw.octets, np.int32).reshape(raw.shape)
    octets = np.frombuffer(raw.octets, np.uint8).reshape(*raw.shape[:-1], -1)
    return gguf.dequantize(octets, gguf.GGMLQuantizationType(raw.type))


def types_of(file):
    elements = {number: element for element, number in NUMBERS.items()}
    return {name: elements[raw.type] for name, raw in Contents.read(file).tensors.items()}


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_is_written_as_by_the_converter(name, tmp_path):
    file, notices = export(write_source(tmp_path / "model", FAMILIES[name], lambda _: FLOAT16))
    ours, theirs = Contents.read(file), Contents.read(FIXTURES / f"{name}.gguf")
    assert settings_of(ours.metadata) == settings_of(theirs.metadata) and not notices
    left = {key: values_of(raw) for key, raw in ours.tensors.items()}
    for key, raw in theirs.tensors.items():
        keys, expected = [key], values_of(raw)
        if key not in left:
            whole = key.split(".")[2]
            keys = [key.replace(whole, part) for part in FUSED[whole]]
        parts = [left.pop(each) for each in keys if each in left]
        found = np.concatenate(parts, -min(2, parts[0].ndim))
        assert found.squeeze().shape == expected.squeeze().shape, key
        if name in ("gpt-oss", "deepseek-v4") and "_exps" in key:  # the fixture's are random
            continue
        kind = gguf.GGMLQuantizationType(raw.type)
        if found.dtype != np.int32:
            found = gguf.dequantize(gguf.quantize(found, kind), kind)
        # The converter adds 1 to a centred norm, and finds a decay, in the source's fp16.
        bound = 2**-11 if "norm" in key or key.endswith("ssm_a") else 1e-6
        np.testing.assert_allclose(found.reshape(expected.shape), expected, rtol=bound, err_msg=key)
    assert not left


@pytest.mark.parametrize("name", FAMILIES)
def test_a_quantized_family_keeps_its_logits(name, tmp_path):
    file, notices = export(source := write_source(tmp_path / "model", FAMILIES[name]))
    assert worst_row_error(exact_logits(file), exact_logits(source)) < 1e-4 and not notices
    assert Checkpoint(file).mtp_layers == Checkpoint(source).mtp_layers
    types = types_of(file)
    assert {types[key] for key in types if key.endswith("_exps.weight")} <= {"q4_0"}
    assert types["token_embd.weight"] == "q8_0"


def experts_in(format):
    return lambda entry: format if entry.role == "expert" else FLOAT16


@pytest.mark.parametrize(("format", "element"), [(INT3, "q8_0"), (INT2, "q4_0")])
def test_a_trellis_is_widened_to_the_same_values(format, element, tmp_path):
    file, notices = export(source := write_source(tmp_path / "model", MIXTRAL, experts_in(format)))
    assert types_of(file)["blk.0.ffn_down_exps.weight"] == element and "larger" in notices[0]
    assert_same_values(source, file)


def nvfp4_where_it_fits(entry):
    return FLOAT16 if entry.shape[1] % NVFP4.group else NVFP4


def by_expert(*formats):
    return lambda e: formats[int(e.name.split(".")[-2])] if e.role == "expert" else FLOAT16


def assert_same_values(source, file, bound=0.0):
    old, new = Checkpoint(source), Checkpoint(file)
    for entry in old.inventory:
        expected = old.matrix(entry).expand()
        assert (new.matrix(entry).expand() - expected).norm() <= bound * expected.norm(), entry


@pytest.mark.parametrize(
    ("format_of", "element"),
    [
        (experts_in(INT4._replace(group=128)), "q4_0"),
        (experts_in(Format("int4", 64, "float16", zeros=True)), "q5_0"),
        (experts_in(INT8._replace(group=64)), "q8_0"),
        (experts_in(MXFP4), "mxfp4"),
        (experts_in(NVFP4), "nvfp4"),
        (experts_in(Format("bfloat16")), "bfloat16"),
        (by_expert(INT4, INT4._replace(zeros=True), INT4), "q5_0"),
        (by_expert(INT4, INT8, INT4._replace(zeros=True)), "q8_0"),
        (by_expert(FLOAT16, Format("bfloat16"), FLOAT16), "float32"),
    ],
)
def test_values_that_fit_are_kept_to_the_bit(format_of, element, tmp_path, monkeypatch):
    monkeypatch.setattr("localmla.checkpoint.packings.recast._WEIGHTS_AT_A_TIME", 640)
    file, notices = export(source := write_source(tmp_path / "model", MIXTRAL, format_of))
    assert types_of(file)["blk.0.ffn_down_exps.weight"] == element and not notices
    assert_same_values(source, file)


def test_scales_that_fp16_rounds_get_a_notice(tmp_path):
    file, [notice] = export(source := write_source(tmp_path / "model", MIXTRAL, experts_in(W8A8)))
    assert "some were rounded, in 3 of 13 tensors. None moved by more than 0.0" in notice
    assert_same_values(source, file, 2**-11)


def test_a_scale_that_is_next_to_nothing_gets_no_notice(tmp_path):
    source = write_source(tmp_path / "model", MIXTRAL)
    tensors = load_file(source / "model.safetensors")
    tensors["lm_head.weight_scale"] = tensors["lm_head.weight_scale"].index_fill(
        0, torch.tensor(3), 1e-22
    )
    save_file(tensors, source / "model.safetensors")
    file, notices = export(source)
    assert not notices
    assert_same_values(source, file, 1e-15)


@pytest.mark.parametrize(
    ("format_of", "named"),
    [
        (experts_in(NF4), "9 matrices in nf4"),
        (experts_in(FP8), "9 matrices in fp8 in 128 x 128 blocks"),
        (experts_in(INT4._replace(ordered=True)), "a column order"),
        (experts_in(INT8._replace(zeros=True)), "int8 in groups of 32 with zero points"),
        (by_expert(INT4, MXFP4, INT4), "3 matrices in mxfp4"),
        (lambda e: NVFP4 if e.role == "embedding" else INT4, "in nvfp4"),
    ],
)
def test_what_fits_no_type_is_rounded_again_only_on_request(format_of, named, tmp_path):
    source = write_source(tmp_path / "model", MIXTRAL, format_of)
    with pytest.raises(InputError, match=f"{named}.*--requantize"):
        export(source)
    file, notices = export(source, requantize=True)
    assert named in notices[0] and "rounded again, to Q8_0" in notices[0]
    assert_same_values(source, file, 0.01)


def test_only_matrices_whose_blocks_would_be_torn_become_floats(tmp_path):
    types = types_of(export(write_source(tmp_path / "latent", FAMILIES["deepseek-v3"]))[0])
    assert (types["blk.0.attn_k_b.weight"], types["blk.0.attn_v_b.weight"]) == ("float32", "q8_0")
    for width, element in {16: "float32", 32: "q8_0"}.items():
        config = FAMILIES["qwen3.5"] | dict.fromkeys(LINEAR_WIDTHS, width)
        source = write_source(tmp_path / str(width), config, lambda _: INT8._replace(group=64))
        file, _ = export(source)
        assert types_of(file)["blk.0.ssm_out.weight"] == element
        assert worst_row_error(exact_logits(file), exact_logits(source)) < 1e-4


def wide(name):
    """For NVFP4's blocks of 64."""
    keys = ("hidden_size", "intermediate_size", "moe_intermediate_size", *LINEAR_WIDTHS)
    sizes = dict.fromkeys((*keys, "shared_expert_intermediate_size"), 64) | {"v_head_dim": 32}
    config = (FAMILIES | VARIANTS)[name]
    return config | {key: size for key, size in sizes.items() if key in config}


_LONG_ROPE = FAMILIES["minicpm3"]["rope_scaling"] | {"original_max_position_embeddings": 512}
_LONG_ROPE |= {key: _LONG_ROPE[key] * 2 for key in ("short_factor", "long_factor")}
_YARN = FAMILIES["qwen3"]["rope_scaling"]
VARIANTS = {
    "a tied head that needs a copy": FAMILIES["gpt-oss"] | {"tie_word_embeddings": True},
    "a padded vocabulary": FAMILIES["inkling"] | {"unpadded_vocab_size": 24, "vocab_size": 32},
    "all groups kept": FAMILIES["deepseek-v3"] | {"topk_group": 3},
    "MLA without experts": FAMILIES["deepseek-v2"] | {"n_routed_experts": None},
    "queries of full rank": FAMILIES["deepseek-v2"] | {"q_lora_rank": None},
    "Nemotron without experts": FAMILIES["nemotron"]
    | {"hybrid_override_pattern": "MM*-M-", "n_routed_experts": None},
    "LongRoPE with a gain": FAMILIES["llama-3.1"] | {"rope_scaling": _LONG_ROPE},
    "YaRN with a gain": FAMILIES["qwen3"] | {"rope_scaling": _YARN | {"attention_factor": 1.5}},
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_keeps_its_logits(name, tmp_path):
    file, _ = export(source := write_source(tmp_path / "model", VARIANTS[name]))
    assert worst_row_error(exact_logits(file), exact_logits(source)) < 1e-4


@pytest.mark.parametrize("name", ["gemma-4-moe", "inkling"])
def test_factors_that_share_a_tensor(name, tmp_path):
    """With the router's scales for the experts, or between gate and up."""
    file, _ = export(source := write_source(tmp_path / "model", wide(name), experts_in(NVFP4)))
    assert worst_row_error(exact_logits(file), exact_logits(source)) < 1e-4


def test_no_factor_is_written_where_llama_cpp_takes_none(tmp_path):
    source = write_source(tmp_path / "model", wide("glm-4.7-flash"), nvfp4_where_it_fits)
    types = types_of(export(source, requantize=True)[0])
    assert types["blk.1.ffn_up_exps.weight"] == "nvfp4" and "blk.1.ffn_up_exps.scale" in types
    for name in ("token_embd", "output", "blk.1.attn_q_a", "blk.2.ffn_up_exps"):
        assert types[f"{name}.weight"] == "q8_0" and f"{name}.scale" not in types


def test_a_gate_and_an_up_with_two_factors_are_refused(tmp_path):
    source = write_source(tmp_path / "model", wide("inkling"), experts_in(NVFP4), len)
    with pytest.raises(ModelError, match="room for one factor"):
        export(source)


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("llama-3.1", {"hidden_act": "gelu"}, "mlp.activation = gelu, which would become silu"),
        ("minicpm3", {"scale_emb": 6}, "embedding_scale = 6"),
        ("qwen3-moe", {"norm_topk_prob": False}, "normalize = False"),
        ("qwen3-moe", {"mlp_only_layers": [0]}, r"layers\[0\].mlp"),
        ("qwen3", {"use_sliding_window": True, "max_window_layers": 0, "sliding_window": 9}, "= 9"),
        ("qwen3", {"attention_bias": True}, "attn_output.bias"),
        ("qwen3", {"rope_scaling": FAMILIES["llama-3.1"]["rope_scaling"]}, "rope_freqs"),
        ("qwen3.5", {"full_attention_interval": 3, "mtp_num_hidden_layers": 0}, "no layer attends"),
        ("qwen3.5", {"linear_value_head_dim": 32}, "differ in width"),
        ("minicpm3", {"q_lora_rank": None}, "queries of full rank"),
        ("deepseek-v2", {"num_hidden_layers": 26}, "low rank in a model of 26 layers"),
        ("deepseek-v3", {"n_shared_experts": 0}, "without shared ones"),
        ("deepseek-v3", {"rope_scaling": _YARN}, "a gain on the rotated"),
    ],
)
def test_a_model_that_the_file_would_change_is_refused(name, changes, cause, tmp_path):
    source = write_source(tmp_path / "model", FAMILIES[name] | changes, lambda _: FLOAT16)
    with pytest.raises(ModelError, match=f"cannot be written as GGUF.*{cause}"):
        export(source)
    assert list(tmp_path.iterdir()) == [source]


@pytest.fixture(scope="module")
def llama_cpp(tmp_path_factory):
    return LlamaCpp(CHECKOUT, CHECKOUT / "build/bin", tmp_path_factory.mktemp("llama"))


@with_llama_cpp
@pytest.mark.parametrize("name", FAMILIES | VARIANTS)
def test_llama_cpp_gives_the_same_logits(name, llama_cpp, tmp_path):
    source = write_source(tmp_path / "model", (FAMILIES | VARIANTS)[name], as_int4)
    file, expected = export(source)[0], exact_logits(source)
    exact, own = (
        torch.from_numpy(run(file, TOKENS)) for run in (llama_cpp.exact_logits, llama_cpp.logits)
    )
    assert worst_row_error(exact, expected) < 1e-4 and typical_error(own, expected) < 0.1


@with_llama_cpp
@pytest.mark.parametrize("name", [*FAMILIES, "queries of full rank", "Nemotron without experts"])
def test_llama_cpp_applies_each_factor(name, llama_cpp, tmp_path):
    file, _ = export(
        write_source(tmp_path / "model", wide(name), nvfp4_where_it_fits), requantize=True
    )
    found = torch.from_numpy(llama_cpp.exact_logits(file, TOKENS))
    assert worst_row_error(found, exact_logits(file)) < 1e-4
