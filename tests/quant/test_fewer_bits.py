"""`--scheme int3` and `int2`, `--size` and `--fit`."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from localmla.checkpoint.config import parse_architecture
from localmla.checkpoint.inventory import Inventory
from localmla.checkpoint.manifest import read_manifest
from localmla.checkpoint.reader import Checkpoint
from localmla.checkpoint.settings import Settings
from localmla.checkpoint.shards import DamagedError
from localmla.engine.planning.budget import Budget
from localmla.files import folder_bytes
from localmla.formats.format import INT2, INT3
from localmla.quant import pipeline
from localmla.quant.convert import Converter
from localmla.quant.job import Wanted
from localmla.quant.recipe import Recipe, Rule
from localmla.quant.sensitivity import Sensitivities
from localmla.quant.sizing import Sizer
from localmla.reporting import Reporter
from localmla.sizes import GIB, parse_size
from localmla.store import fit
from tests.quant.test_built_in import divergence, made
from tests.support import tiny
from tests.support.cli import localmla_here
from tests.support.compare import typical_error
from tests.support.exporting import fp32_logits
from tests.support.hub import REPOSITORY, Hub
from tests.support.published import SHAPES

FORMAT_4 = Path(__file__).parents[1] / "fixtures/format-4"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fewer-bits") / "source"
    config = tiny.tiny("mixtral", num_hidden_layers=2, hidden_size=128, intermediate_size=288)
    tiny.write_model(folder, config | {"num_local_experts": 4}, torch.bfloat16)
    tiny.write_tokenizer(folder)
    return folder


def smallest_in(message):
    return parse_size(re.search(r"smallest size for it is (\S+B)", message)[1], 0)


def test_more_bits_and_calibration_each_lower_the_divergence(source, tmp_path):
    ways = (["int2", "--no-calibrate"], ["int2"], ["int3"])
    models = [made(source, tmp_path / str(n), "--scheme", *way) for n, way in enumerate(ways)]
    free, int2, int3 = (divergence(model, source) for model in models)
    assert int2 < 0.8 * free and int3 < 0.5 * int2
    result = Checkpoint(models[2])
    assert {e.role for e in result.inventory if result.format(e) == INT3} == {"expert"}
    with pytest.raises(ValueError, match="run with localmla"):
        transformers.AutoModelForCausalLM.from_pretrained(models[2])


@pytest.mark.parametrize("shape", ["granite", "v2-lite"])
def test_int2_spends_on_outer_layers_what_it_saves_in_attention_and_the_head(shape):
    architecture, int2 = parse_architecture(Settings(SHAPES[shape], shape)), Recipe("int2")
    even = Recipe("int3", rules=(Rule("int2", roles=("expert",)),))
    sizer, inventory = Sizer(architecture), Inventory(architecture)
    assert 0.99 < sizer.folder_bytes(int2) / sizer.folder_bytes(even) <= 1
    downs = (inventory.expert(layer, 3).down for layer in (1, 12, len(architecture.layers) - 1))
    assert [int2.format(architecture, down) for down in downs] == [INT3, INT2, INT3]


def test_a_size_is_filled_and_one_out_of_reach_is_refused(source, tmp_path):
    refused = localmla_here("quantize", source, "--out", tmp_path / "no", "--size", "1kB")
    size = smallest_in(refused.refusal()) + 150_000
    result = localmla_here("quantize", source, "--out", out := tmp_path / "a", "--size", f"{size}B")
    assert result.status == 0 and "times the default's KL" in result.err
    assert size - 200_000 < folder_bytes(out) <= size and not (tmp_path / "no").exists()
    assert {"int3", "int4"} & {format.element for format in read_manifest(out).formats.values()}


@pytest.mark.parametrize(
    "flags",
    [
        ["--size", "50%"],
        ["--size", "big"],
        ["--size", "1GB", "--fit"],
        ["--size", "1GB", "--scheme", "int3"],
        ["--fit", "--group-size", 64],
        ["--scheme", "int3", "--group-size", 64],
        ["--threads", 0],
    ],
)
def test_flags_that_cannot_be_met_are_refused(source, tmp_path, flags):
    assert localmla_here("quantize", source, "--out", tmp_path / "out", *flags).refusal()
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("shape", ["granite", "qwen3-8b", "nemotron-3-nano"])
def test_the_smallest_size_is_within_reach_and_larger_ones_are_used(shape):
    sizer = Sizer(parse_architecture(Settings(SHAPES[shape], shape)))
    with pytest.raises(Exception, match="smallest") as refusal:
        sizer.recipe(1)
    least = smallest_in(str(refusal.value))
    for size in (least, least * 3 // 2):
        assert 0.97 * size < sizer.folder_bytes(sizer.recipe(size)) <= size
    with pytest.raises(Exception, match="smallest"):
        sizer.recipe(int(least * 0.98))


def test_the_most_sensitive_part_gets_more_bits_first():
    sensitivities = Sensitivities((1, 1, 1, 1), (1, 1, 1, 3), 0.0001, 0.0001)
    sizer = Sizer(parse_architecture(Settings(SHAPES["granite"], "granite")))
    [rule] = (r for r in sizer.recipe(417 * 10**6, sensitivities).rules if r.scheme == "int3")
    assert rule.tensors == ("down_proj",) and rule.layers == tuple(range(18, 24))


@pytest.mark.parametrize("muted", [0, 1])
def test_with_calibrate_a_size_goes_by_the_models_own_sensitivities(source, muted, tmp_path):
    """One layer's experts add next to nothing to the residual, so their errors do not count."""
    original = Checkpoint(source := shutil.copytree(source, tmp_path / "source"))
    inventory, tensors = original.inventory, load_file(file := source / "model.safetensors")
    for expert in inventory.experts(muted):
        tensors[f"{expert.down.name}.weight"] /= 64
    save_file(tensors, file)
    (text := tmp_path / "text.txt").write_text("The ferry leaves at nine.")
    size = Sizer(original.architecture).folder_bytes(Recipe("int3"))
    flags = "--size", f"{size}B", "--calibration-data", text
    result = Checkpoint(made(source, tmp_path / "model", *flags))
    for few, more in zip(inventory.expert(muted, 0), inventory.expert(1 - muted, 0), strict=True):
        assert result.format(few) == INT2 != result.format(more)


def test_pull_offers_to_fit_a_model_that_is_too_large(source, tmp_path, monkeypatch):
    def pull(ram_bytes, *flags):
        monkeypatch.setattr(fit.Budget, "of", lambda _: Budget(None, 2 * GIB + ram_bytes))
        return localmla_here("pull", REPOSITORY, *flags, "--json")

    with Hub(source, tmp_path / "hf") as hub:
        hub.serve_this_process(monkeypatch)
        least = smallest_in(pull(1000, "--fit").refusal())
        room = least + 100_000
        assert "With --fit it would" in pull(room, "--no-calibrate").err
        fitted = pull(room, "--fit").json()
        assert fitted["size_bytes"] <= room
        again = pull(room, "--size", fitted["scheme"])
        assert again.json() == fitted and "Choosing" not in again.err
        assert pull(GIB, "--fit", "--name", "roomy").json()["scheme"] == "int4"


def test_threads_are_passed_on(source, tmp_path, monkeypatch):
    counts = []
    monkeypatch.setattr(pipeline, "Converter", lambda d, n: counts.append(n) or Converter(d, n))
    model = made(source, tmp_path / "model", "--threads", 1, "--no-calibrate")
    (text := tmp_path / "text.txt").write_text("The ferry leaves at nine.")
    flags = "--against", source, "--text", text, "--device", "cpu", "--threads", 3, "--json"
    assert counts == [1] and "3 threads" in localmla_here("eval", model, *flags).json()["kernels"]


def test_format_4_keeps_opening():
    manifest = read_manifest(FORMAT_4)
    assert manifest.format_version == 4 and {INT3, INT2} < set(manifest.formats.values())
    assert localmla_here("verify", FORMAT_4).status == 0
    expected = torch.tensor(json.loads(FORMAT_4.with_suffix(".json").read_text()))
    assert typical_error(fp32_logits(FORMAT_4)[:, :8], expected) < 0.02


def test_an_infinite_base_is_refused(tmp_path):
    model = Checkpoint(shutil.copytree(FORMAT_4, tmp_path / "model"))
    entry = next(entry for entry in model.inventory if model.format(entry) == INT3)
    scales = min(model.spans_of(entry), key=lambda span: span.nbytes)
    with (model.folder / scales.file).open("r+b") as file:
        file.seek(scales.start)
        file.write(b"\x1b\x7c")
    with pytest.raises(DamagedError, match="infinite scale"):
        model.matrix(entry)


def test_an_ngram_table_takes_none_of_the_memory_that_fit_fills(monkeypatch):
    budget = Budget(12 * GIB, 60 * GIB)
    monkeypatch.setattr(Budget, "of", lambda options: budget)
    sizer = Sizer(parse_architecture(Settings(SHAPES["qwen3.8-flash-next"], "Flash-Next")))
    wanted = fit.sized(Wanted(Recipe(), fits=True), sizer, Reporter())
    in_memory = sizer.folder_bytes(wanted.recipe) - sizer.table_bytes
    assert sizer.table_bytes > 100e9
    assert 0.95 * fit.most_in_memory(budget) < in_memory <= fit.most_in_memory(budget)
