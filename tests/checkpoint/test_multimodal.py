"""The text model inside a multimodal checkpoint."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import localmla
from localmla.checkpoint.reader import Checkpoint
from localmla.checkpoint.sources import read_architecture, read_config
from localmla.errors import ModelError
from tests.support.cli import localmla_here
from tests.support.compare import error
from tests.support.hub import REPOSITORY, Hub
from tests.support.parity import TOKENS, check_parity
from tests.support.tiny import change_json, logits_of, randomize, tiny, write_json, write_tokenizer

TEXT = tiny("v3", model_type="kimi_k2", n_group=1, topk_group=1)
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
CONFIG = {
    "architectures": ["KimiK25ForConditionalGeneration"],
    "model_type": "kimi_k25",
    "text_config": {**TEXT, "architectures": ["DeepseekV3ForCausalLM"]},
    "vision_config": {**VISION, "num_hidden_layers": 1},
    "projection_hidden_size": 16,
    "tie_word_embeddings": False,
    "eos_token_id": 260,
}


def write_kimi(folder, **saving):
    settings = json.loads(json.dumps(CONFIG))
    config = transformers.AutoConfig.for_model(settings.pop("model_type"), **settings)
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    for tensor in model.state_dict().values():
        noise = torch.randn(tensor.shape)
        tensor.copy_(noise * tensor.shape[-1] ** -0.5 if tensor.ndim > 1 else 1 + noise / 5)
    model.save_pretrained(folder, **saving)
    write_json(folder / "config.json", CONFIG)
    (folder / "generation_config.json").unlink()
    write_tokenizer(folder)
    return model.eval()


@pytest.mark.parametrize(
    "prefix",
    ["language_model.model.layers", "language_model.model.blocks", "model.language_model.layers"],
)
def test_float32_logits(prefix, tmp_path):
    """As published, as transformers saves it again, and as transformers has it in memory."""
    reference = write_kimi(tmp_path, save_original_format=prefix.startswith("language_model"))
    saved = load_file(path := tmp_path / "model.safetensors")
    tensors = {n.replace("language_model.model.blocks", prefix): t for n, t in saved.items()}
    assert f"{prefix}.0.input_layernorm.weight" in tensors and "vision_tower" in str(list(tensors))
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, path)
    check_parity(tmp_path, reference)


@pytest.mark.parametrize(
    ("shape", "vision"),
    [
        ("qwen3.6-35b-a3b", {"depth": 1, "num_heads": 2, "out_hidden_size": 64}),
        ("qwen3.8-27b", {"depth": 1, "num_heads": 2, "out_hidden_size": 64}),
        ("gemma-4-26b-a4b", {"num_hidden_layers": 1, "position_embedding_size": 4}),
        (
            "inkling-2-mini",
            {**VISION, "num_hidden_layers": 1, "text_hidden_size": 64, "projection_hidden_dim": 16},
        ),
    ],
)
def test_a_whole_model_as_transformers_saves_it(shape, vision, tmp_path):
    """With its own config too, which gives Gemma's head shapes layer by layer."""
    text = tiny(shape, pad_token_id=0)
    family = text["model_type"].removesuffix("_text")
    towers = {"vision_config": {"hidden_size": 16, "intermediate_size": 16, **vision}}
    config = transformers.AutoConfig.for_model(family, text_config=text, **towers)
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    randomize(model, family)
    model.save_pretrained(tmp_path)
    check_parity(tmp_path, model.eval())


def test_a_pull_leaves_the_vision_shard_on_the_hub(tmp_path, home, monkeypatch):
    reference = write_kimi(folder := tmp_path / "kimi")
    tensors = load_file(folder / "model.safetensors")
    shard_of = {n: f"{'text' if 'language_model' in n else 'vision'}.safetensors" for n in tensors}
    for shard in set(shard_of.values()):
        save_file({n: t for n, t in tensors.items() if shard_of[n] == shard}, folder / shard)
    write_json(folder / "model.safetensors.index.json", {"weight_map": shard_of})
    (folder / "model.safetensors").unlink()
    with Hub(folder, tmp_path / "hf") as hub:
        hub.serve_this_process(monkeypatch)
        localmla_here("pull", REPOSITORY, "--scheme", "none", "--json").json()
    assert {name for name, _ in hub.downloads if name.endswith("tensors")} == {"text.safetensors"}
    [installed] = home.glob("models/*/none")
    config = json.loads((installed / "config.json").read_text())
    assert config["model_type"] == "kimi_k2" and config["eos_token_id"] == [258, 260]
    with localmla.load(installed, device="cpu", threads=1) as model:
        assert error(model.logits(TOKENS), logits_of(reference, TOKENS)) < 1e-4


def test_only_the_known_towers_are_left_alone(tmp_path):
    write_kimi(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    save_file({**tensors, "audio_tower.weight": torch.ones(2)}, tmp_path / "model.safetensors")
    with pytest.raises(ModelError, match=r"audio_tower\.weight has no"):
        Checkpoint(tmp_path)


def test_either_config_may_say_how_the_weights_are_packed(tmp_path):
    packing = {"quantization_config": {"quant_method": "awq"}}
    for changes in (packing, {"text_config": {**TEXT, **packing}}):
        write_json(tmp_path / "config.json", {**CONFIG, **changes})
        assert read_config(tmp_path).section("quantization_config").values["quant_method"] == "awq"


@pytest.mark.parametrize(
    ("text", "named"),
    [
        (None, "text_config is missing"),
        ({**TEXT, "model_type": "gemma3_text"}, "in text_config: model_type"),
        ({"model_type": "kimi_k25", "text_config": CONFIG}, "in text_config"),
    ],
)
def test_a_text_config_that_cannot_run(text, named, tmp_path):
    write_json(tmp_path / "config.json", CONFIG)
    change_json(tmp_path / "config.json", text_config=text)
    with pytest.raises(ModelError, match=named):
        read_architecture(tmp_path)
