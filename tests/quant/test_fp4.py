"""What the commands make of a source in fp4 and its kin."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import localmla
from localmla.checkpoint.manifest import read_manifest
from localmla.checkpoint.reader import Checkpoint
from localmla.formats.format import Format
from tests.support.cli import localmla_here
from tests.support.compare import error, typical_error
from tests.support.exporting import TOKENS, exported
from tests.support.fp4 import write_case, write_compressed
from tests.support.sources import (
    FIXTURES,
    FP4_CASES,
    PACKED_MODEL,
    fixture_tensors,
    inventory_of,
    micro,
    read_all,
    write_folder,
)
from tests.support.tiny import logits_of, write_json

SIZES = {"vocab_size": 261, "hidden_size": 64, "intermediate_size": 64, "head_dim": 32}
MOE, DENSE = micro("mixtral", num_local_experts=4, **SIZES), micro("llama-3.1-8b", **SIZES)
FORMAT_3 = FIXTURES.parent / "format-3"


def experts_in(preset):
    return lambda entry: preset if entry.role == "expert" else None


def mixed(entry):
    if entry.role == "attention":
        return "MXFP8"
    return "MXFP4" if entry.name.endswith(("down_proj", "w2")) else "NVFP4"


def quantize(source, *flags):
    result = localmla_here("quantize", source, "--out", out := source.with_name("out"), *flags)
    assert result.status == 0, result.err
    return out, result.err


def as_floats(folder, config):
    weights = read_all(Checkpoint(folder))
    floats = {f"{e.name}.weight": w for e, w in weights.items() if e.role != "vector"}
    return write_folder(folder.with_name(f"{folder.name}-floats"), config, floats)


def our_logits(folder):
    with localmla.load(folder, device="cpu", context=256) as model:
        return model.logits(TOKENS)


def their_logits(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.bfloat16, output_loading_info=True
    )
    assert not any(report.values())
    return logits_of(model, TOKENS)


@pytest.mark.parametrize("case", FP4_CASES)
def test_every_bit_is_kept(case, tmp_path):
    before = Checkpoint(write_case(tmp_path / "source", case))
    out, notices = quantize(tmp_path / "source")
    after = Checkpoint(out)
    for entry in (e for e in before.inventory if e.name in FP4_CASES[case]["digests"]):
        assert after.format(entry) == before.format(entry)
        assert torch.equal(after.matrix(entry).expand(), before.matrix(entry).expand())
    assert "quantized again" not in notices
    assert read_manifest(out).format_version == 4


def test_a_factor_of_zero_is_kept(tmp_path):
    """ModelOpt gives it to a matrix of zeros, and the stored form has its reciprocal."""
    tensors, up = fixture_tensors("modelopt-nvfp4"), inventory_of(PACKED_MODEL).expert(0, 1).up
    tensors[f"{up.name}.weight_scale_2"].zero_()
    out, _ = quantize(write_case(tmp_path / "source", "modelopt-nvfp4", tensors))
    assert not Checkpoint(out).matrix(up).expand().any()


@pytest.mark.parametrize(
    ("preset", "shown", "growth"),
    [("MXFP4", "mxfp4", 1), ("NVFP4", "nvfp4", 1), ("MXFP8", "fp8 in groups of 32", 34 / 33)],
)
def test_pull_keeps_the_size_and_names_the_scheme(preset, shown, growth, tmp_path):
    def expert_bytes(folder):
        [shard] = folder.glob("*.safetensors")
        return sum(t.nbytes for name, t in load_file(shard).items() if ".experts." in name)

    source = write_compressed(tmp_path / "mine", MOE, experts_in(preset))
    made, name = localmla_here("pull", source, "--json").json(), f"local/mine:{preset.lower()}"
    assert made["scheme"] == preset.lower()
    assert expert_bytes(tmp_path / made["path"]) == pytest.approx(growth * expert_bytes(source))
    assert preset.lower() in localmla_here("list").out
    assert localmla_here("show", name, "--json").json()["formats"]["Routed experts"] == shown
    assert localmla_here("verify", name).status == 0


@pytest.mark.parametrize(("scheme", "bound"), [("int4", 0.12), ("w8a8", 0.01), ("fp8", 0.04)])
def test_a_scheme_converts_with_a_notice(scheme, bound, tmp_path):
    source = write_compressed(tmp_path / "source", MOE, mixed)
    out, notices = quantize(source, "--scheme", scheme)
    before, after = read_all(Checkpoint(source)), Checkpoint(out)
    assert max(error(weights, before[e]) for e, weights in read_all(after).items()) < bound
    assert not any(after.format(entry).block for entry in before)
    assert "8 matrices are stored as nvfp4. They are quantized again" in notices


def test_calibration_starts_from_fp4(tmp_path):
    source = write_compressed(tmp_path / "source", MOE, mixed)
    (text := tmp_path / "text.txt").write_text(
        "The ferry leaves at noon, and is back by six. " * 30
    )
    out, _ = quantize(source, "--scheme", "int4", "--calibrate", "--calibration-data", text)
    before = read_all(Checkpoint(source))
    assert max(error(w, before[e]) for e, w in read_all(Checkpoint(out)).items()) < 0.3


def test_eval_takes_fp4_on_either_side(tmp_path):
    def kl(model, original):
        flags = "--against", original, "--text", text, "--json"
        return localmla_here("eval", model, *flags).json()["kl_mean"]

    (text := tmp_path / "text.txt").write_text("The ferry leaves at noon, and is back by six. " * 9)
    source = write_compressed(tmp_path / "source", MOE, mixed)
    rounded, _ = quantize(source, "--scheme", "int4")
    assert 0 < 3 * kl(source, source) < kl(rounded, source) < 0.1


def test_an_adapter_is_merged_and_the_rest_stays_fp4(tmp_path):
    base = Checkpoint(write_compressed(tmp_path / "base", DENSE, mixed))
    gate, up, _ = base.inventory.dense_mlp(0)
    a, b = torch.randn(2, 64) / 8, torch.randn(64, 2) / 8
    (adapter := tmp_path / "adapter").mkdir()
    write_json(adapter / "adapter_config.json", {"peft_type": "LORA", "r": 2, "lora_alpha": 2})
    factors = {f"base_model.model.{up.name}.lora_{x}.weight": t for x, t in (("A", a), ("B", b))}
    save_file(factors, adapter / "adapter_model.safetensors")
    merged = Checkpoint(quantize(adapter, "--base", tmp_path / "base", "--scheme", "none")[0])
    assert error(merged.matrix(up).expand(), base.matrix(up).expand() + b @ a) < 0.003
    assert merged.format(gate) == Format.of_blocks("nvfp4")
    assert torch.equal(merged.matrix(gate).expand(), base.matrix(gate).expand())


@pytest.mark.parametrize(("preset", "bound"), [("MXFP4", 0), ("NVFP4", 0.01), ("MXFP8", 0.01)])
def test_transformers_runs_the_export(preset, bound, tmp_path):
    source = write_compressed(tmp_path / "source", MOE, experts_in(preset))
    before, out = read_all(Checkpoint(source)), exported(source)
    assert max(error(w, before[e]) for e, w in read_all(Checkpoint(out)).items()) <= bound
    assert typical_error(their_logits(out), our_logits(as_floats(source, MOE))) < 0.03


@pytest.mark.parametrize(("config", "preset_of"), [(DENSE, mixed), (MOE, experts_in("MXFP4"))])
def test_transformers_runs_some_models_as_they_are_stored(config, preset_of, tmp_path):
    out, _ = quantize(write_compressed(tmp_path / "source", config, preset_of), "--scheme", "none")
    assert typical_error(their_logits(out), our_logits(as_floats(out, config))) < 0.08


@pytest.mark.parametrize("preset", ["NVFP4", "MXFP8"])
def test_transformers_stops_at_stored_experts_that_it_would_misread(preset, tmp_path):
    out, _ = quantize(write_compressed(tmp_path / "source", MOE, experts_in(preset)))
    with pytest.raises(RuntimeError, match="conversion"):
        their_logits(out)


def test_format_3_keeps_opening():
    manifest = read_manifest(FORMAT_3)
    assert manifest.format_version == 3
    assert {"mxfp4", "nvfp4", "fp8"} < {format.element for format in manifest.formats.values()}
    assert localmla_here("verify", FORMAT_3).status == 0
    expected = torch.tensor(json.loads(FORMAT_3.with_suffix(".json").read_text()))
    assert typical_error(our_logits(FORMAT_3)[:, :8], expected) < 0.05
