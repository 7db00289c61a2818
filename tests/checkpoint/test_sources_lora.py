"""Adapters that PEFT saved, against the model that PEFT runs."""

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from localmla.checkpoint.lora import BALANCED_MARK
from localmla.checkpoint.opening import open_source
from localmla.checkpoint.sources import base_hint, kind_of
from localmla.engine.options import Options
from localmla.engine.startup import start_engine
from localmla.errors import ModelError
from localmla.formats.format import W8A8
from localmla.quant.compressed import quantization_config, tensors_of
from localmla.quant.rounding import quantize
from localmla.reporting import Reporter
from tests.support.cli import localmla_here
from tests.support.compare import error
from tests.support.sources import inventory_of, micro, read_all, weights_of, write_folder
from tests.support.tiny import logits_of, tiny, write_json, write_model, write_tokenizer

TOKENS = list(range(3, 250, 9))
STACKS = ["experts.gate_up_proj", "experts.down_proj"]


def train(folder, shape, vocabulary=None, **options):
    """Saves a base and an adapter with random weights, and returns the logits of the two."""
    model = write_model(folder / "base", tiny(shape, num_hidden_layers=2))
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=6, **options)).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) / 10
    embeddings = bool(vocabulary) or "embed_tokens" in options["target_modules"]
    model.save_pretrained(folder / "adapter", save_embedding_layers=embeddings)
    return logits_of(model, TOKENS)


def merged_logits(folder):
    checkpoint = open_source(folder / "adapter", folder / "base")
    engine = start_engine(checkpoint, Options("cpu", context=256), Reporter())
    return engine.logits(TOKENS)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ("v2-lite", {"target_modules": "all-linear"}),
        (
            "v3",
            {
                "target_modules": ["q_b_proj", "kv_b_proj", "o_proj", "lm_head"],
                "use_rslora": True,
                "rank_pattern": {"o_proj": 2},
                "alpha_pattern": {r"1\.self_attn\.o_.*": 20},
            },
        ),
        ("minicpm3", {"target_modules": ["embed_tokens", "up_proj"]}),
        ("minicpm3", {"target_modules": ["up_proj"], "modules_to_save": ["lm_head", "model.norm"]}),
        ("minicpm3", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        (
            "granite",
            {
                "target_modules": ["q_proj"],
                "modules_to_save": ["embed_tokens"],
                "ensure_weight_tying": True,
            },
        ),
        ("granite", {"target_modules": [], "target_parameters": [*STACKS, "router.weight"]}),
        (
            "mixtral",
            {
                "target_modules": ["k_proj"],
                "target_parameters": [*STACKS, "gate.weight"],
                "alpha_pattern": {"down_proj": 1, "gate.weight": 2},
            },
        ),
        ("qwen3-30b-a3b", {"target_modules": ["q_proj", "v_proj"], "use_dora": True}),
        ("qwen3-30b-a3b", {"target_modules": ["q_proj"], "vocabulary": 270}),
        ("qwen3-coder-next", {"target_modules": ["in_proj_qkvz", "in_proj_ba", "out_proj"]}),
        ("gpt-oss-20b", {"target_modules": ["v_proj"], "target_parameters": STACKS}),
        ("gemma-4-26b-a4b", {"target_modules": ["up_proj"], "target_parameters": STACKS}),
    ],
)
def test_the_merged_model_is_the_one_that_peft_runs(shape, options, tmp_path):
    expected = train(tmp_path, shape, **options)
    assert error(merged_logits(tmp_path), expected) < 1e-4


@pytest.mark.parametrize("module", ["q_proj", "down_proj"])
def test_mlps_that_calibration_has_rescaled_take_no_adapter(module, tmp_path):
    """Nor do they after another `quantize`. The rest of such a base is as it was."""
    train(tmp_path, "qwen3-8b", target_modules=[module])
    write_tokenizer(base := tmp_path / "base")
    (text := tmp_path / "text.txt").write_text("Some words to calibrate on. " * 9)
    first, second = tmp_path / "first", tmp_path / "second"
    localmla_here("quantize", base, "--calibration-data", text, "--out", first, "--json").json()
    localmla_here("quantize", first, "--scheme", "w8a8", "--out", second, "--json").json()
    for rescaled in (first, second):
        if module == "q_proj":
            assert open_source(tmp_path / "adapter", rescaled).config.flag(BALANCED_MARK)
        else:
            with pytest.raises(ModelError, match="Name the original model with --base"):
                open_source(tmp_path / "adapter", rescaled)


def test_an_adapter_of_a_whole_multimodal_model(tmp_path):
    """Its names have the text model's prefix, and it may have trained a tower too."""
    expected = train(tmp_path, "qwen3.8-27b", target_modules=["in_proj_qkv", "down_proj"])
    tensors = load_file(path := tmp_path / "adapter/adapter_model.safetensors")
    tensors = {n.replace(".layers.", ".language_model.layers."): t for n, t in tensors.items()}
    tensors["base_model.model.model.visual.merger.linear_fc1.lora_A.weight"] = torch.ones(4, 8)
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, path)
    assert error(merged_logits(tmp_path), expected) < 1e-4


MODEL = micro("granite", hidden_size=64)
INVENTORY = inventory_of(MODEL)
QUERY = INVENTORY.mixer(0)["q_proj"]


def write_adapter(folder, module=QUERY.name, sides=QUERY.shape, ranks=2, **settings):
    a, b = torch.randn(ranks, sides[1]), torch.randn(sides[0], ranks)
    (folder / "adapter").mkdir()
    tensors = {f"base_model.model.{module}.lora_{k}.weight": t for k, t in (("A", a), ("B", b))}
    save_file(tensors, folder / "adapter/adapter_model.safetensors")
    config = {
        "peft_type": "LORA",
        "r": 2,
        "lora_alpha": 4,
        "base_model_name_or_path": "ibm/granite",
    }
    write_json(folder / "adapter/adapter_config.json", {**config, **settings})
    return folder / "adapter", a, b


def test_stacks_as_peft_saved_them_before_0_19_1(tmp_path):
    """Granite's gate and up together are square, so only the version tells which way they lie."""
    module = f"{INVENTORY.block(0)}.input_linear"
    adapter, a, b = write_adapter(tmp_path, module, (64, 64), 4, peft_version="0.18.1")
    weights = read_all(open_source(adapter, write_folder(tmp_path / "base", MODEL)))
    updates = 2 * torch.einsum("ore,eri->eio", b.view(64, 2, 2), a.view(2, 2, 64))
    for expert, update in zip(INVENTORY.experts(0), updates, strict=True):
        for entry, half in zip(expert[:2], update.chunk(2), strict=True):
            assert error(weights[entry], weights_of(entry) + half) < 1e-3


def test_a_quantized_base_and_an_adapter_with_a_tokenizer(tmp_path):
    matrices = {e: quantize(weights_of(e), W8A8) for e in INVENTORY.mixer(0).values()}
    packed = {k: t for e, m in matrices.items() for k, t in tensors_of(e, m).items()}
    config = {**MODEL, "quantization_config": quantization_config(dict.fromkeys(matrices, W8A8))}
    adapter, a, b = write_adapter(tmp_path)
    (adapter / "tokenizer.json").touch()
    assert (kind_of(adapter), base_hint(adapter)) == ("adapter", "ibm/granite")
    checkpoint = open_source(adapter, write_folder(tmp_path / "base", config, packed))
    assert error(read_all(checkpoint)[QUERY], matrices[QUERY].expand() + 2 * b @ a) < 0.004
    assert [checkpoint.keeps_values(entry) for entry in matrices] == [False, True, True, True]
    assert "adapter is merged" in checkpoint.notices[0]
    assert (checkpoint.folder, checkpoint.tokenizer_folder) == (tmp_path / "base", adapter)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"sides": (64, 48)}, r"lora_A.weight has the shape \[2, 48\].*--base"),
        ({"module": "model.layers.5.self_attn.q_proj"}, "has no place.*--base"),
        ({"module": "model.norm.weight", "sides": (64, 64)}, "has no place"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"alora_invocation_tokens": [1]}, "alora"),
        ({"layer_replication": [[0, 1]]}, "layer_replication"),
        ({"use_dora": True}, "lora_magnitude_vector is missing"),
        ({"use_dora": True, "module": "model.embed_tokens"}, "embedding with DoRA"),
        ({"alpha_pattern": {"(": 1}}, "alpha_pattern"),
        ({"lora_alpha": 1e20}, "infinite once the adapter is merged"),
    ],
)
def test_adapters_that_cannot_be_merged(options, named, tmp_path):
    adapter = write_adapter(tmp_path, **options)[0]
    with pytest.raises(ModelError, match=named):
        read_all(open_source(adapter, write_folder(tmp_path / "base", MODEL)))
