"""Schemes, recipe files, and the shards that they are written in."""

import json
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save, save_file

import localmla
from localmla.checkpoint.manifest import read_manifest
from localmla.checkpoint.reader import Checkpoint
from localmla.checkpoint.shards import open_file, read_header, tensors_in
from localmla.errors import InputError, ModelError
from localmla.formats.format import FP8, NF4, W8A8, Format
from localmla.quant import convert, steps, writer
from localmla.quant.recipe import Recipe
from localmla.quant.recipe_file import make_recipe
from tests.support.cli import localmla_here
from tests.support.compare import error, typical_error
from tests.support.interrupts import interrupt_first_read
from tests.support.sources import PACKED_MODEL, entries_of, inventory_of, rounded, store, weights_of
from tests.support.tiny import tiny

FORMAT_2 = Path(__file__).parents[1] / "fixtures/format-2"
INVENTORY = inventory_of(tiny("v2-lite"))
MIXED = """\
scheme = "int4"
group_size = 128

[[rule]]
roles = ["expert"]
layers = [-1]
scheme = "fp8"

[[rule]]
layers = "0-1"
tensors = ["o_proj"]
scheme = "none"
"""


def quantize(source, out, *arguments):
    report = localmla_here("quantize", source, "--out", out, *arguments, "--json").json()
    return Checkpoint(out), report


def recipe_of(text, folder):
    (folder / "My Mix.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    recipe = make_recipe(file=folder / "My Mix.toml")
    recipe.check(INVENTORY.architecture)
    return recipe


@pytest.mark.parametrize(
    ("scheme", "expert", "attention"),
    [
        ("int4", Format("int4", 32), Format("int8", 64)),
        ("w8a8", W8A8, W8A8),
        ("fp8", FP8, FP8),
        ("nf4", NF4, Format("int8", 64)),
        ("none", Format("bfloat16"), Format("bfloat16")),
    ],
)
def test_schemes_and_their_reports(tiny_original, tmp_path, scheme, expert, attention):
    result, report = quantize(tiny_original, tmp_path / "out", "--scheme", scheme)
    original, manifest = Checkpoint(tiny_original), read_manifest(tmp_path / "out")
    assert result.format(INVENTORY.experts(1)[0].up) == expert
    assert result.format(INVENTORY.mixer(1)["o_proj"]) == attention
    assert manifest.format_version == 4
    assert ("quantization_config" in result.config) == (scheme != "none")
    matrices = [entry for entry in INVENTORY if entry.role != "vector"]
    assert all(manifest.format_of(entry) == result.format(entry) for entry in matrices)
    errors = {
        e.name: error(result.matrix(e).expand(), original.matrix(e).expand()) for e in matrices
    }
    worst = sorted(filter(None, errors.values()), reverse=True)[:5]
    assert [item["error"] for item in report["largest_errors"]] == pytest.approx(worst, abs=1e-5)
    assert all(errors[item["tensor"]] in worst for item in report["largest_errors"])
    stored = sum(t.nbytes for t in load_file(next(result.folder.glob("*.safetensors"))).values())
    weights = sum(original.matrix(entry).codes.numel() for entry in INVENTORY)
    assert report["bits_per_weight"] == pytest.approx(8 * stored / weights, abs=0.006)


def test_a_width_takes_the_largest_group_that_divides_it():
    architecture, entry = INVENTORY.architecture, INVENTORY.experts(1)[0].down
    groups = [
        Recipe("int4", 128).format(architecture, entry._replace(shape=(64, width))).group
        for width in (1408, 10944, 96, 40)
    ]
    assert groups == [128, 64, 32, 0]


def test_a_recipe_file(tiny_original, tmp_path):
    (tmp_path / "mix.toml").write_text(MIXED)
    result, report = quantize(tiny_original, tmp_path / "out", "--recipe", tmp_path / "mix.toml")
    gates = [result.format(INVENTORY.experts(layer)[2].gate) for layer in (1, 2)]
    outputs = [result.format(INVENTORY.mixer(layer)["o_proj"]).element for layer in range(3)]
    assert gates == [Format("int4", 64), FP8] and outputs == ["bfloat16", "bfloat16", "int8"]
    assert report["scheme"] == "mix"


def test_a_flag_replaces_the_files_scheme_with_its_group_size(tmp_path):
    (file := tmp_path / "small.toml").write_text('scheme = "int4"\ngroup_size = 64')
    assert make_recipe("W8A8", None, file).settings == {"scheme": "w8a8"}
    assert make_recipe("int4", None, file).group_size == 64


def test_a_recipe_file_however_it_was_saved(tmp_path):
    clean = recipe_of(MIXED, tmp_path)
    assert clean.name == "my-mix"
    for saved in ("\ufeff" + MIXED.replace("\n", "\r\n\r\n"), MIXED.upper().replace("P_S", "P-S")):
        assert recipe_of(saved, tmp_path) == clean


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ('schema = "fp8"', "Did you mean scheme?"),
        ('[[rule]]\nrole = "head"\nscheme = "none"', "Did you mean roles?"),
        ('[[rule]]\nroles = "experts"\nscheme = "none"', "Did you mean expert?"),
        ('[[rule]]\ntensors = "oproj"\nscheme = "none"', "Did you mean o_proj?"),
        ('[[rule]]\nroles = "expert"\nlayers = 0\nscheme = "none"', "covers no matrix"),
        ('[[rule]]\nlayers = "2-1"\nscheme = "none"', "layer '2-1'"),
        ('[[rule]]\nlayers = []\nscheme = "none"', "is empty"),
        ("[[rule]]\nlayers = 1", "scheme is missing"),
        ("rule = 3", "no table"),
        ("scheme = int4", "not valid TOML.*line 1"),
        ("scheme = " + "[" * 5000, "not valid TOML"),
        ("#" * 300_000, "256 KiB"),
        ("", "sets nothing"),
        ('scheme = "int4"'.encode("utf-16"), "UTF-8"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_mistaken_recipe_is_explained(text, named, tmp_path):
    with pytest.raises(InputError, match=named):
        recipe_of(text, tmp_path)


WORDS = st.sampled_from(["int4", "none", "expert", "head", "o_proj", "0-2", "", 64, -1, 1.5, True])
VALUES = st.recursive(WORDS, lambda inner: st.lists(inner, max_size=2), max_leaves=3)
RULES = st.fixed_dictionaries(
    {"scheme": st.sampled_from(["int4", "int8", "nf4", "none", 4])},
    optional=dict.fromkeys(["group_size", "roles", "layers", "tensors"], VALUES),
)


def as_toml(rules):
    return "".join(
        "[[rule]]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in rule.items())
        for rule in rules
    )


@settings(max_examples=150)
@given(st.lists(RULES, min_size=1, max_size=2))
def test_any_rules_are_refused_or_read_back_from_the_manifest(tmp_path_factory, rules):
    folder = tmp_path_factory.getbasetemp()
    try:
        recipe = recipe_of(as_toml(rules), folder)
    except InputError:
        return
    assert recipe_of(as_toml(recipe.settings["rule"]), folder) == recipe


def test_values_are_kept_unless_a_scheme_is_asked_for(tmp_path):
    theirs = Format("int4", 32, "float16", zeros=True, ordered=True)
    matrices = {
        entry: rounded(weights_of(entry), theirs if entry.role == "expert" else Format("float16"))
        for entry in entries_of(PACKED_MODEL)
    }
    source, expert = store(tmp_path / "source", PACKED_MODEL, matrices), list(matrices)[-1]
    kept, _ = quantize(source, tmp_path / "kept")
    assert torch.equal(kept.matrix(expert).expand(), matrices[expert].expand())
    assert kept.format(kept.inventory.head) == Format("int8", 64)
    again = localmla_here("quantize", source, "--out", tmp_path / "again", "--scheme", "int4")
    assert "with zero points and a column order. They are quantized again" in again.err
    rounded_again = Checkpoint(tmp_path / "again").matrix(expert)
    assert rounded_again.format == Format("int4", 32)
    assert error(rounded_again.expand(), matrices[expert].expand()) < 0.1
    refused = localmla_here("quantize", source, "--out", tmp_path / "no", "--calibrate")
    assert "nothing to improve" in refused.refusal()


@pytest.mark.parametrize("schemes", [["int4"], ["w8a8"], ["fp8"], ["nf4"], ["fp8", "int4"]])
def test_small_pieces_make_the_same_bytes(tiny_chat, tmp_path, monkeypatch, schemes):
    tensors = load_file(tiny_chat / "model.safetensors")
    tensors[f"{INVENTORY.experts(1)[0].up.name}.weight"][0, 5] = 3  # seen by one piece only
    save_file(tensors, tiny_chat / "new")
    (tiny_chat / "new").replace(tiny_chat / "model.safetensors")
    source, scheme = tiny_chat, schemes[-1]
    for earlier in schemes[:-1]:
        source = quantize(source, tmp_path / earlier, "--scheme", earlier)[0].folder
    quantize(source, tmp_path / "whole", "--scheme", scheme)
    monkeypatch.setattr(convert, "_BYTES_IN_FLIGHT", 20_000)
    monkeypatch.setitem(convert._PIECE_WEIGHTS, "cpu", 1500)
    quantize(source, tmp_path / "pieces", "--scheme", scheme)
    assert read_manifest(tmp_path / "pieces").sha256 == read_manifest(tmp_path / "whole").sha256


def test_a_stopped_run_goes_on_unless_its_source_has_changed(tiny_chat, tmp_path, monkeypatch):
    whole, _ = quantize(tiny_chat, tmp_path / "whole")
    monkeypatch.setattr(writer, "_SHARD_BYTES", (50_000, 50_000))
    monkeypatch.setattr(steps, "_STEP_WEIGHTS", 30_000)
    seen = interrupt_first_read(monkeypatch, list(INVENTORY)[-1])
    assert localmla_here("quantize", tiny_chat, "--out", tmp_path / "out").status == 130
    parts, _ = quantize(tiny_chat, tmp_path / "out")
    assert seen.count(INVENTORY.head) == 1 and len(list(parts.folder.glob("*.safetensors"))) > 3
    assert all(torch.equal(parts.matrix(e).expand(), whole.matrix(e).expand()) for e in INVENTORY)
    assert localmla_here("verify", parts.folder).status == 0 and not list(tmp_path.glob(".*"))

    seen.clear()
    assert localmla_here("quantize", tiny_chat, "--out", tmp_path / "other").status == 130
    (tiny_chat / "model.safetensors").touch()
    quantize(tiny_chat, tmp_path / "other")
    assert seen.count(INVENTORY.head) == 2


INDICES = st.integers(-2, 1) | st.builds(slice, st.none() | st.integers(-3, 4), st.integers(-3, 5))


@given(st.lists(INDICES, max_size=3).map(tuple) | INDICES)
def test_slices_are_read_as_torch_takes_them(tmp_path_factory, index):
    tensor, path = torch.randn(3, 4, 2).bfloat16(), tmp_path_factory.getbasetemp() / "t.safetensors"
    save_file({"before": torch.ones(3), "stack": tensor}, path)
    assert torch.equal(open_file(path)["stack"].read(index), tensor[index])


@settings(max_examples=200)
@given(st.integers(0, 135), st.sampled_from(b'0179-.[]{}",:\0\xff'), st.integers(0, 3))
def test_a_damaged_header_is_refused_or_stays_within_the_file(place, octet, cut):
    data = bytearray(save({"a": torch.ones(2, 3), "b": torch.ones(5).half()}))
    data[place], size = octet, len(data) - cut

    def fill(offset, buffer):
        assert offset + len(buffer) <= size
        buffer[:] = data[offset : offset + len(buffer)]

    try:
        tensors = tensors_in(read_header(fill, size, "file"), fill, size, "file", "file")
    except ModelError:
        return
    assert not cut and all(stored.read(...).shape == stored.shape for stored in tensors.values())


def test_format_2_keeps_opening():
    """The fixture holds every kind of format, and must never be written again."""
    manifest = read_manifest(FORMAT_2)
    formats = set(manifest.formats.values())
    assert manifest.format_version == 2 and {W8A8, FP8, NF4} < formats
    assert any(f.zeros for f in formats) and any(f.ordered for f in formats)
    assert localmla_here("verify", FORMAT_2).status == 0
    expected = torch.tensor(json.loads(FORMAT_2.with_suffix(".json").read_text()))
    with localmla.load(FORMAT_2, device="cpu") as model:
        assert typical_error(model.logits(range(3, 250, 5))[:, :8], expected) < 0.05


def test_format_1_is_shown_and_installed():
    folder = FORMAT_2.with_name("format-1")
    assert localmla_here("pull", folder, "--json").json()["scheme"] == "int4"
    assert "int4" in localmla_here("show", "local/format-1").out
    assert localmla_here("verify", "local/format-1").status == 0
