"""Families with state, sinks or post-norms, through the commands that make and measure a model."""

from pathlib import Path

import pytest
import torch
import transformers

from localmla.chat.encoder import Encoder
from localmla.checkpoint.reader import Checkpoint
from localmla.engine.kernels.reference import normalize
from localmla.formats.format import Format
from localmla.quant.backends import exact_backend
from localmla.quant.calibration import calibrate
from localmla.quant.recipe import Recipe, Rule, recipe_format
from localmla.quant.rounding import quantize
from localmla.quant.walk import LayerVisit, Walk
from localmla.reporting import Reporter
from tests.support import tiny
from tests.support.cli import localmla_here
from tests.support.compare import divergence, error, typical_error
from tests.support.exporting import ONLY_AS_FLOATS, TOKENS, exported, fp32_logits
from tests.support.gguf_files import Contents, byte_tokenizer
from tests.support.gguf_shapes import write_random_gguf
from tests.support.hub import REPOSITORY, Hub
from tests.support.published import SHAPES
from tests.support.sources import inventory_of, write_folder

MIXTURES = ["qwen3.6-35b-a3b", "qwen3-coder-next", "gpt-oss-20b", "gemma-4-26b-a4b"]
MIXTURES += ["inkling-2-mini", "nemotron-3-super", "qwen3.8-flash-next", "v4-flash", "glm-5.2"]
NO_FOLDER = "glm-5.3-flash"  # other engines need its vision tower
TEXT = "".join(f"Line {n}: the ferry leaves at {n * 7 % 24}, for {n} minutes.\n" for n in range(30))


def here(*arguments):
    return localmla_here(*arguments, "--json").json()


def random_file(shape, folder):
    bulk = "mxfp4" if "oss" in shape else "q4_0"
    config = tiny.steady(shape, **{"compress_rate_hca": 128} if "v4" in shape else {})
    file = write_random_gguf(config, folder / "model.gguf", bulk)
    return Contents.read(file).changed(byte_tokenizer()).write(file)


@pytest.mark.parametrize("shape", [*MIXTURES, NO_FOLDER])
def test_pull_calibrate_measure_plan_and_show(shape, tmp_path, monkeypatch):
    config = tiny.steady(shape, **{"final_logit_softcapping": 3.0} if "gemma" in shape else {})
    reference = tiny.write_model(source := tmp_path / "source", config, torch.bfloat16)
    tiny.write_tokenizer(source)
    (text := tmp_path / "text.txt").write_text(TEXT)
    with Hub(source, tmp_path / "hf") as hub:
        hub.serve_this_process(monkeypatch)
        planned, plain = here("plan", REPOSITORY, "--device", "cpu"), here("pull", REPOSITORY)
    assert here("plan", plain["name"], "--device", "cpu")["weight_bytes"] == planned["weight_bytes"]
    here("quantize", source, "--out", tmp_path / "calibrated", "--calibration-data", text)
    here("quantize", source, "--out", tmp_path / "free", "--no-calibrate")
    itself, rounded, default, calibrated = (
        here("eval", model, "--against", source, "--text", text, "--device", "cpu")["kl_mean"]
        for model in (source, tmp_path / "free", plain["name"], tmp_path / "calibrated")
    )
    assert itself < rounded / 2 and max(default, calibrated) < 1.1 * rounded
    logits = fp32_logits(tmp_path / "calibrated")
    assert divergence(logits, tiny.logits_of(reference, TOKENS)) < 3 * rounded
    shown = localmla_here("show", plain["name"]).out
    assert "Routed experts" in shown and ("Linear attention" in shown) == ("qwen" in shape)
    assert ("Dense MLPs" in shown) == shape.startswith(("gemma", "glm"))
    assert ("Mamba-2" in shown) == ("nemotron" in shape) and "Attention" in shown


@pytest.mark.parametrize("shape", ["qwen3.6-35b-a3b", "qwen3-coder-next", "qwen3.8-27b"])
@pytest.mark.parametrize("recipe", [Recipe(), Recipe("fp8"), Recipe("nf4", rules=(Rule("int4"),))])
def test_gates_stay_floats_and_the_mtp_layer_keeps_8_bits(shape, recipe):
    inventory = inventory_of(SHAPES[shape])
    architecture = inventory.architecture
    for name, entry in inventory.mixer(0).items():
        is_large = name in ("in_proj_qkv", "in_proj_qkvz", "in_proj_z", "out_proj")
        assert recipe.format(architecture, entry).quantized == is_large
    bits = {recipe.format(architecture, e).bits for e in inventory.layer(len(architecture.layers))}
    assert bits == {8, 16}


@pytest.mark.parametrize("shape", MIXTURES[2:-2])
def test_calibration_fits_the_experts_to_what_they_read(shape, tmp_path):
    """With biases, with a norm of their own, after block sums, and in a latent space."""
    wider = {"moe_latent_size": 96} if "super" in shape else {}  # errors pass between groups
    tiny.write_model(tmp_path, tiny.tiny(shape, **wider), torch.bfloat16)
    tiny.write_tokenizer(tmp_path)
    (text := tmp_path / "text.txt").write_text("abcdefgh" * 100)
    source, int4 = Checkpoint(tmp_path), Format("int4", 32)
    formats = {entry: recipe_format(source.architecture, entry) for entry in source.inventory}
    calibrated = dict(calibrate(source, formats, text, Reporter()))
    tokens = Encoder(tmp_path).encode(text.read_text())
    visit = LayerVisit(Walk(source, [tokens], exact_backend(torch.device("cpu"))), 0)
    visit.run_mixer()
    picks, norm, errors = visit.route().experts, visit.layer.feed_forward.norm, []
    inputs = normalize(visit.expert_inputs, norm) if norm else visit.expert_inputs
    for number in picks.unique().tolist():
        up, x = visit.experts[number].up, inputs[(picks == number).any(1)]
        weights = source.matrix(up).expand()
        rounded = calibrated[up].matrix.expand()
        rounded *= (weights.norm(dim=1) / rounded.norm(dim=1))[:, None]  # down has taken a factor
        both = rounded, quantize(weights, int4).expand()
        errors.append([float((x @ (each - weights).T).norm()) for each in both])
    fitted, data_free = torch.tensor(errors).sum(0)
    assert fitted < 0.8 * data_free


@pytest.mark.parametrize("shape", ["inkling-2-mini", "v4-flash"])
def test_int2_fits_attention_without_disturbing_block_sums_or_streams(shape, tmp_path):
    tiny.write_model(source := tmp_path / "source", tiny.steady(shape), torch.bfloat16)
    tiny.write_tokenizer(source)
    (text := tmp_path / "text.txt").write_text(TEXT)
    here("quantize", source, "--out", tmp_path / "fitted", "--scheme", "int2")
    here("quantize", source, "--out", tmp_path / "free", "--scheme", "int2", "--no-calibrate")
    fitted, free = (
        here("eval", tmp_path / name, "--against", source, "--text", text, "--device", "cpu")
        for name in ("fitted", "free")
    )
    assert fitted["kl_mean"] < free["kl_mean"]


def test_a_rule_that_names_a_gate_has_its_way():
    inventory = inventory_of(SHAPES["qwen3.6-35b-a3b"])
    recipe = Recipe(rules=(Rule("int8", tensors=("in_proj_a",)),))
    recipe.check(inventory.architecture)
    assert recipe.format(inventory.architecture, inventory.mixer(0)["in_proj_a"]).bits == 8


@pytest.mark.parametrize("shape", ["gpt-oss-20b", "gemma-4-26b-a4b", "nemotron-3-nano"])
@pytest.mark.parametrize("recipe", [Recipe(), Recipe("int4", 128), Recipe("fp8"), Recipe("nf4")])
def test_widths_that_128_does_not_divide_are_quantized(shape, recipe):
    inventory = inventory_of(SHAPES[shape])
    for entry in (*inventory.expert(0, 0), *(inventory.dense_mlp(0) or ())):
        format = recipe.format(inventory.architecture, entry)
        assert format.quantized and (format.band > 1 or entry.shape[1] % format.group == 0)


def test_the_mtp_layer_is_written_and_left_out_of_an_export(tmp_path):
    source = write_folder(tmp_path / "source", tiny.tiny(MIXTURES[0], mtp_num_hidden_layers=1))
    tiny.write_tokenizer(source)
    here("quantize", source, "--out", out := tmp_path / "model")
    model = Checkpoint(out)
    assert model.format(model.inventory.mtp_parts(3)["eh_proj"]) == Format("int8", 64)
    assert "MTP layer" in localmla_here("show", out).out
    assert not Checkpoint(exported(out)).mtp_layers


@pytest.mark.parametrize("shape", [*MIXTURES, "qwen3.8-27b", "gemma-4-31b", "nemotron-3-nano"])
def test_a_gguf_file_becomes_a_folder_and_an_export_with_its_logits(shape, tmp_path):
    ours = fp32_logits(file := random_file(shape, tmp_path))
    result = localmla_here("quantize", file, "--out", tmp_path / "folder")
    joins_matrices = shape in ("qwen3.8-flash-next", "glm-5.2")
    assert "again" not in result.err and ("as floats" in result.err) == joins_matrices
    assert typical_error(fp32_logits(tmp_path / "folder"), ours) < 1e-3
    out = exported(file)
    back = Checkpoint(out)
    before = Checkpoint(file, to_convert=True)
    for entry in (entry for entry in before.inventory if entry.role != "embedding"):
        assert error(back.matrix(entry).expand(), before.matrix(entry).expand()) < 0.01, entry
    moe_layers = back.architecture.moe_layers
    last = back.inventory.experts(moe_layers[0])[-1] if moe_layers else back.inventory.dense_mlp(0)
    assert back.format(last.down).quantized == (shape not in ("gemma-4-26b-a4b", "inkling-2-mini"))
    bound = 0.05 if "inkling" in shape else 0.025  # each visit amplifies the rounding to bf16
    assert typical_error(fp32_logits(out), ours) < bound
    if shape in ONLY_AS_FLOATS:
        return
    expand = (
        {"quantization_config": transformers.Mxfp4Config(dequantize=True)} if "oss" in shape else {}
    )
    theirs, report = transformers.AutoModelForCausalLM.from_pretrained(
        out, output_loading_info=True, **expand
    )
    assert not any(report.values())
    assert typical_error(tiny.logits_of(theirs, TOKENS), ours) < 2 * bound


def test_gpt_oss_as_it_is_published_keeps_its_mxfp4(tmp_path, monkeypatch):
    published = exported(random_file("gpt-oss-20b", tmp_path))
    with Hub(published, tmp_path / "hf") as hub:
        hub.serve_this_process(monkeypatch)
        planned, pulled = here("plan", REPOSITORY, "--device", "cpu"), here("pull", REPOSITORY)
    assert pulled["scheme"] == "mxfp4" and here("pull", REPOSITORY) == pulled
    for name in (REPOSITORY, pulled["name"]):
        assert here("plan", name, "--device", "cpu")["weight_bytes"] == planned["weight_bytes"]
    assert typical_error(fp32_logits(Path(pulled["path"])), fp32_logits(published)) < 0.02


def test_a_family_that_no_engine_would_load_from_a_folder_is_not_exported_as_one(tmp_path):
    ours = fp32_logits(file := random_file(NO_FOLDER, tmp_path))
    here("quantize", file, "--out", tmp_path / "folder")
    assert typical_error(fp32_logits(tmp_path / "folder"), ours) < 1e-3
    refusal = localmla_here("export", tmp_path / "folder", "--out", tmp_path / "out").refusal()
    assert "as GGUF" in refusal and not (tmp_path / "out").exists()
