"""What is refused, and that the refusal names the cause."""

import json
import os

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from localmla.checkpoint.config import parse_architecture
from localmla.checkpoint.manifest import FORMAT_VERSION
from localmla.checkpoint.reader import Checkpoint
from localmla.checkpoint.settings import Settings
from localmla.checkpoint.sources import read_architecture
from localmla.errors import ModelError
from tests.support.published import SHAPES
from tests.support.sources import ANY_JSON
from tests.support.tiny import change_json, write_json

NAME = "model.layers.1.mlp.experts.2.up_proj.weight"


def parse(shape, **changes):
    return parse_architecture(Settings({**SHAPES[shape], **changes}, "config.json"))


@pytest.mark.parametrize(("shape", "scale"), [("v2-lite", 0.114721), ("v3", 0.135234)])
def test_yarn_changes_the_softmax_scale(shape, scale):
    assert parse(shape).layers[0].mixer.scale == pytest.approx(scale, abs=1e-6)


def test_glm_routes_by_sigmoid_without_saying_so():
    assert parse("glm-4.7-flash").mixture.sigmoid


def test_v2_normalises_or_scales_but_not_both():
    mixture = parse("v2-lite", norm_topk_prob=True, routed_scaling_factor=16.0).mixture
    assert (mixture.normalize, mixture.scale) == (True, 1.0)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "gpt2"}, "gpt2"),
        ({"architectures": ["DeepseekV41ForCausalLM"]}, "DeepseekV41"),
        ({"rope_scaling": {"type": "dynamic"}}, "dynamic"),
        ({"rope_scaling": {"factor": 40}}, "type is missing"),
        ({"topk_method": "sinkhorn"}, "sinkhorn"),
        ({"scoring_func": "tanh"}, "tanh"),
        ({"hidden_act": "mish"}, "mish"),
        ({"attention_bias": True}, "attention_bias"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"num_hidden_layers": 10**6}, "1 to 256"),
        ({"num_experts_per_tok": 65}, "num_experts_per_tok"),
        ({"quantization_config": {"quant_method": "hqq"}}, "hqq"),
        ({"quantization_config": {"quant_method": "fp8"}}, "weight_block_size"),
        (
            {"quantization_config": {"quant_method": "compressed-tensors", "format": "dense"}},
            "dense",
        ),
    ],
)
def test_unsupported_configs(changes, named):
    with pytest.raises(ModelError, match=named):
        parse("v2-lite", **changes)


@given(st.sampled_from(sorted(SHAPES)), st.data(), ANY_JSON)
def test_any_value_of_any_key_parses_or_is_refused(shape, data, value):
    key = data.draw(st.sampled_from(sorted(SHAPES[shape])))
    try:
        assert parse(shape, **{key: value}).layers
    except ModelError as refusal:
        assert "config.json" in str(refusal)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_windows_saves_it(tiny_chat, encoding):
    path, clean = tiny_chat / "config.json", read_architecture(tiny_chat)
    path.write_text("\n" + path.read_text() + "\n\n", encoding, newline="\r\n")
    assert read_architecture(tiny_chat) == clean


@pytest.mark.parametrize("text", ["", "{", "[]", "[" * 10**5])
def test_a_config_that_is_no_object(tiny_chat, text):
    (tiny_chat / "config.json").write_text(text)
    with pytest.raises(ModelError, match=r"config\.json"):
        Checkpoint(tiny_chat)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda tensors: tensors.pop(NAME), f"{NAME} is missing"),
        (
            lambda tensors: tensors.update({NAME: torch.zeros(3, 4)}),
            rf"{NAME} has the shape \[3, 4\]",
        ),
        (lambda tensors: tensors.update({NAME: tensors[NAME].long()}), f"{NAME} is int64"),
        (lambda tensors: tensors.update({"vision.weight": torch.ones(2)}), "vision.weight has no"),
        (lambda tensors: tensors.update({"lm_head.bias": torch.ones(261)}), "lm_head.bias has no"),
    ],
)
def test_tensors_that_do_not_fit_the_config(tiny_chat, change, named):
    tensors = load_file(tiny_chat / "model.safetensors")
    change(tensors)
    save_file(tensors, tiny_chat / "new")
    (tiny_chat / "new").replace(tiny_chat / "model.safetensors")
    with pytest.raises(ModelError, match=named):
        Checkpoint(tiny_chat)


def test_a_file_that_was_cut_short(tiny_chat):
    os.truncate(tiny_chat / "model.safetensors", 50_000)
    with pytest.raises(ModelError, match="damaged"):
        Checkpoint(tiny_chat)


def test_an_index_cannot_point_out_of_its_folder(tiny_chat):
    (tiny_chat / "model.safetensors").rename(tiny_chat.parent / "outside")
    write_json(tiny_chat / "model.safetensors.index.json", {"weight_map": {NAME: "../outside"}})
    with pytest.raises(ModelError, match="weight_map"):
        Checkpoint(tiny_chat)


def test_code_in_a_checkpoint_is_never_run(tiny_chat):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tiny_chat / "sprung"),)

    (tiny_chat / "model.safetensors").unlink()
    torch.save({"weight": Trap()}, tiny_chat / "pytorch_model.bin")
    with pytest.raises(ModelError, match="runs no code"):
        Checkpoint(tiny_chat)
    assert not (tiny_chat / "sprung").exists()


def test_a_newer_format_asks_for_an_upgrade(tiny_chat):
    (tiny_chat / "localmla.json").write_text(json.dumps({}))
    change_json(tiny_chat / "localmla.json", format_version=FORMAT_VERSION + 1)
    with pytest.raises(ModelError, match="Upgrade"):
        Checkpoint(tiny_chat)
