"""`export`: transformers opens the folder, and computes what localmla does."""

import base64
import json
import os
import shutil

import pytest
import torch
import transformers
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from localmla.chat.encoder import Encoder
from localmla.checkpoint.reader import Checkpoint
from localmla.formats.format import FP8, W8A8, Format
from localmla.quant.export.formats import export_formats
from tests.support.cli import localmla_here
from tests.support.compare import error, typical_error
from tests.support.exporting import (
    FAMILIES,
    ONLY_AS_FLOATS,
    SCHEMES,
    TOKENS,
    exported,
    fp32_logits,
    quantized,
)
from tests.support.sources import inventory_of, micro
from tests.support.tiny import change_json, logits_of

INT4, INT8, BF16 = Format("int4", 32), Format("int8", 32), Format("bfloat16")
QUICK = [
    ("granite", "int4"),
    ("v3", "fp8"),
    ("minicpm3", "w8a8"),
    ("qwen3-30b-a3b", "nf4"),
    ("kimi", "int4-g64"),
    ("glm-4.5-air", "int4"),
    ("minimax-m2", "int4"),
    ("llama-3.1-8b", "int4"),
    ("qwen3-coder-next", "fp8"),
    ("gpt-oss-20b", "int4"),
    ("qwen3.8-flash-next", "none"),
    ("granite", "int3"),
    ("mixtral", "int2"),
]
ALL = [(f, scheme) for f in FAMILIES for scheme in (["none"] if f in ONLY_AS_FLOATS else SCHEMES)]


@pytest.mark.parametrize(
    ("family", "scheme"), ALL if os.environ.get("LOCALMLA_TEST_ALL_EXPORTS") else QUICK
)
def test_transformers_computes_the_same(family, scheme, tmp_path):
    model = quantized(tmp_path, family, scheme)
    out = exported(model)
    theirs, report = transformers.AutoModelForCausalLM.from_pretrained(
        out, output_loading_info=True
    )
    assert not any(report.values())
    ours = fp32_logits(model)
    assert typical_error(fp32_logits(out), ours) < 0.025
    assert typical_error(logits_of(theirs, TOKENS), ours) < 0.05  # it runs in bf16
    checkpoint = Checkpoint(out)
    bulk = "expert" if checkpoint.architecture.mixture else "mlp"
    packed = {checkpoint.format(e).element for e in checkpoint.inventory if e.role == bulk}
    wanted = {"w8a8": "int8", "nf4": "int8", "none": "bfloat16"}.get(scheme, scheme[:4])
    wanted = {"int3": "int8", "int2": "int4"}.get(scheme, wanted)
    if family in ("gpt-oss-20b", "gemma-4-26b-a4b", "inkling-2-mini"):
        wanted = "bfloat16"
    assert packed == {"int8" if (bulk, scheme) == ("mlp", "fp8") else wanted}


def test_int4_experts_keep_every_value(tiny_chat):
    model = tiny_chat.parent / "int4"
    localmla_here("quantize", tiny_chat, "--out", model, "--json").json()
    (model / "LICENSE").write_text("Terms")
    result = localmla_here("export", model, "--out", out := model.parent / "out", "--json")
    size = sum(path.stat().st_size for path in out.iterdir())
    assert result.json() == {"path": str(out), "size_bytes": size} and not result.err
    before, after = Checkpoint(model), Checkpoint(out)
    for entry in before.inventory:
        old, new = before.matrix(entry).expand(), after.matrix(entry).expand()
        assert error(new, old) <= (0.003 if entry.role in ("attention", "mlp", "head") else 0)
        assert after.format(entry).quantized == (entry.role == "expert")
    assert (out / "LICENSE").read_text() == "Terms"
    assert str(model.parent) not in "".join(p.read_text() for p in out.glob("*.json"))


@pytest.mark.parametrize(
    ("width", "first", "others", "wanted"),
    [
        (128, INT4, Format("int8", 64), INT8),
        (128, Format("int4", 128), Format("int4", 64, "float16"), Format("int4", 64)),
        (192, Format("int4", 128), Format("int4", 128), INT4),
        (128, W8A8, W8A8, INT8),
        (128, INT4._replace(zeros=True), INT4, INT8),
        (128, INT4._replace(ordered=True), INT4, INT8),
        (128, BF16, INT4, INT8),
        (128, FP8, FP8, FP8),
        (192, FP8, FP8, INT8),
        (128, FP8, INT4, INT8),
        (48, INT4, INT4, BF16),
    ],
)
def test_all_experts_get_one_format_that_engines_take(width, first, others, wanted):
    config = micro("mixtral", hidden_size=128, intermediate_size=width, num_hidden_layers=2)
    experts = [entry for entry in inventory_of(config) if entry.role == "expert"]
    stored = {entry: first if "layers.0." in entry.name else others for entry in experts}
    assert set(export_formats(stored).values()) == {wanted}


def test_rounding_again_is_announced(tiny_chat):
    model = tiny_chat.parent / "nf4"
    localmla_here("quantize", tiny_chat, "--out", model, "--scheme", "nf4", "--json").json()
    assert "rounded to int8" in localmla_here("export", model, "--out", model.parent / "out").err


def test_the_tokenizer_needs_no_code_and_every_end_of_turn_stops(tiny_chat):
    code = {"AutoTokenizer": ["tokenization_minicpm.MiniCPMTokenizer", None]}
    change_json(tiny_chat / "tokenizer_config.json", auto_map=code, tokenizer_class="Theirs")
    change_json(tiny_chat / "config.json", eos_token_id=7)
    out, ours = exported(tiny_chat), Encoder(tiny_chat)
    messages = [{"role": "user", "content": "Grüße,  漢字!"}]
    theirs = transformers.AutoTokenizer.from_pretrained(out)
    tokens = theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert tokens == ours.encode(ours.render(messages))
    assert transformers.GenerationConfig.from_pretrained(out).eos_token_id == [7, 258]


def test_a_tiktoken_vocabulary_becomes_a_tokenizer_json(tiny_chat):
    longer = ["ab", "  ", "bA", "12", "aba", "123", "'s", " a", "\n\n", "abab", "漢", " ab", "bba"]
    pieces = [bytes([n]) for n in range(256)] + [b"\xe6\xbc"] + [p.encode() for p in longer]
    lines = (f"{base64.b64encode(piece).decode()} {rank}\n" for rank, piece in enumerate(pieces))
    (tiny_chat / "tiktoken.model").write_text("".join(lines))
    (tiny_chat / "tokenizer.json").unlink()
    names = {"270": {"content": "<s>"}, "272": {"content": "<|im_end|>"}}
    change_json(tiny_chat / "tokenizer_config.json", added_tokens_decoder=names)
    ours = Encoder(tiny_chat).tokenizer
    theirs = transformers.AutoTokenizer.from_pretrained(exported(tiny_chat))

    @settings(phases=[Phase.generate], suppress_health_check=[HealthCheck.too_slow])
    @given(st.lists(st.sampled_from([*longer, *"abA 1é字\n.", "'S", "<|im_end|>"])).map("".join))
    def agree(text):
        assert theirs.encode(text, add_special_tokens=False) == ours.encode(text)
        assert theirs.decode(ours.encode(text)) == text

    agree()


def test_a_refusal_leaves_nothing_behind(tiny_chat, monkeypatch):
    def refusal():
        message = localmla_here("export", tiny_chat, "--out", tiny_chat.parent / "out").refusal()
        assert list(tiny_chat.parent.iterdir()) == [tiny_chat]
        return message

    assert "not an empty folder" in localmla_here("export", tiny_chat, "--out", tiny_chat).refusal()
    tensors = load_file(tiny_chat / "model.safetensors")
    tensors["model.layers.2.self_attn.o_proj.weight"][3, 4] = torch.nan
    save_file(tensors, tiny_chat / "new")
    (tiny_chat / "new").replace(tiny_chat / "model.safetensors")
    assert "layers.2.self_attn.o_proj holds a NaN" in refusal()
    (tiny_chat / "tokenizer.json").unlink()
    assert "has no tokenizer.json" in refusal()
    usage = shutil.disk_usage(tiny_chat)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert "Free some space" in refusal()


def test_the_config_spells_out_what_engines_would_guess(tmp_path):
    model = quantized(tmp_path, "glm-4.7-flash", "none")
    change_json(model / "config.json", num_nextn_predict_layers=1)
    config = json.loads((exported(model) / "config.json").read_text())
    assert (config["scoring_func"], config["topk_method"]) == ("sigmoid", "noaux_tc")
    assert config["moe_layer_freq"] == 1
    assert config["architectures"] == ["Glm4MoeLiteForCausalLM"]
    assert config["num_nextn_predict_layers"] == 0 and "quantization_config" not in config


def test_a_nan_is_refused_in_weights_that_take_granites_multipliers(tmp_path):
    model = quantized(tmp_path, "granite", "none")
    [shard] = model.glob("*.safetensors")
    tensors = load_file(shard)
    tensors["model.embed_tokens.weight"][3, 4] = torch.nan
    save_file(tensors, model / "new")
    (model / "new").replace(shard)
    refusal = localmla_here("export", model, "--out", tmp_path / "out").refusal()
    assert "embed_tokens holds a NaN" in refusal
