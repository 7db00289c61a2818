"""`quantize` and `export` of a GGUF file, which has no config or tokenizer beside it."""

import numpy as np
import pytest
import torch
import transformers

import localmla
from localmla.chat.encoder import Encoder
from localmla.checkpoint.manifest import read_manifest
from localmla.checkpoint.reader import Checkpoint
from tests.support.cli import localmla_here
from tests.support.compare import error, typical_error
from tests.support.exporting import exported
from tests.support.gguf_files import Contents, Raw, byte_tokenizer, random_model
from tests.support.sources import FIXTURES
from tests.support.tiny import change_json, logits_of

TOKENS = [1, 5, 2, 7, 3, 3, 6, 0, 4]
MESSAGES = [{"role": "user", "content": "Grüße!"}]
EXPERTS = {"ffn_gate_exps": "q4_0", "ffn_up_exps": "nvfp4", "ffn_down_exps": "mxfp4"}


def kept_types(name):
    return EXPERTS.get(name.rpartition(".")[2], "q8_0")


def quantize(file, *flags):
    result = localmla_here("quantize", file, "--out", out := file.with_name("out"), *flags)
    assert result.status == 0, result.err
    return out, result.err


def our_logits(path):
    with localmla.load(path, device="cpu", context=256) as model:
        return model.logits(TOKENS)


def test_the_types_that_a_folder_has_keep_their_values(tmp_path):
    factors = {"blk.1.ffn_up_exps.scale": Raw.of(np.array([0.9, 1.7, 0.3, 1.1]))}
    contents = random_model(kept_types, width=64).changed({"general.license": "mit"}, factors)
    (tmp_path / "LICENSE").write_text("Of another model in the same folder")
    out, notices = quantize(file := contents.write(tmp_path / "model.gguf"))
    before, after = Checkpoint(file), Checkpoint(out)
    for entry in before.inventory:
        assert torch.equal(after.matrix(entry).expand(), before.matrix(entry).expand())
    elements = [after.format(entry).element for entry in after.inventory.expert(1, 2)]
    assert elements == ["int4", "nvfp4", "mxfp4"] and "again" not in notices
    ours, theirs = Encoder(out), Encoder(file)
    assert ours.encode(ours.render(MESSAGES)) == theirs.encode(theirs.render(MESSAGES))
    assert ours.end_tokens == theirs.end_tokens
    assert read_manifest(out).licence == "mit" and not (out / "LICENSE").exists()


@pytest.mark.parametrize(
    ("flags", "element", "bound"),
    [
        ((), "int4", 0.12),
        (("--scheme", "w8a8"), "int8", 0.02),
        (("--scheme", "none"), "bfloat16", 0.003),
    ],
)
def test_other_types_are_expanded_with_a_notice(flags, element, bound, tmp_path):
    file = random_model(lambda _: "q5_1", width=64).write(tmp_path / "model.gguf")
    out, notices = quantize(file, *flags)
    before, after = Checkpoint(file), Checkpoint(out)
    errors = (error(after.matrix(e).expand(), before.matrix(e).expand()) for e in before.inventory)
    assert max(errors) < bound and "Q5_1 weights" in notices
    assert after.format(after.inventory.expert(0, 0).up).element == element


def test_a_base_brings_its_own_template(tmp_path):
    file = random_model(width=64).write(tmp_path / "model.gguf")
    base = quantize(file)[0].rename(tmp_path / "base")
    change_json(base / "tokenizer_config.json", chat_template="{{ messages[0].content }}?")
    assert Encoder(quantize(file, "--base", base)[0]).render(MESSAGES) == "Grüße!?"
    name = localmla_here("pull", file, "--base", base, "--json").json()["name"]
    localmla_here("export", name, "--out", tmp_path / "export", "--json").json()
    assert Encoder(tmp_path / "export").render(MESSAGES) == "Grüße!?"


@pytest.mark.parametrize("command", ["quantize", "export"])
def test_an_unknown_tokenizer_is_refused_before_any_work(command, tmp_path):
    contents = random_model(width=64).changed({"tokenizer.ggml.pre": "never-seen"})
    file = contents.write(tmp_path / "model.gguf")
    result = localmla_here(command, file, "--out", tmp_path / "out")
    assert "never-seen" in result.refusal() and list(tmp_path.iterdir()) == [file]


@pytest.mark.parametrize("name", ["qwen3-moe-nvfp4", "deepseek-v2"])
def test_transformers_runs_the_export(name, tmp_path):
    """These files have no vocabulary, and borrow one."""
    contents = Contents.read(FIXTURES.parent / f"gguf/{name}.gguf").changed(byte_tokenizer())
    file = contents.write(tmp_path / "model.gguf")
    out, ours = exported(file), Encoder(file)
    model, report = transformers.AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert not any(report.values())
    assert typical_error(logits_of(model, TOKENS), our_logits(file)) < 0.05
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    tokens = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    assert tokens == ours.encode(ours.render(MESSAGES))
