"""The calibration that a plain `pull` or `quantize` does, and `--no-calibrate`."""

import pytest
import torch

from localmla.checkpoint.manifest import read_manifest
from localmla.checkpoint.reader import Checkpoint
from localmla.quant import backends, convert, fitting, steps
from localmla.quant.rounding import quantize
from tests.support import tiny
from tests.support.cli import localmla_here
from tests.support.hub import REPOSITORY, Hub
from tests.support.interrupts import interrupt_first_read

UNSEEN = "The ferry leaves the harbour at nine, and the last train has gone by then. " * 6


def made(source, out, *flags):
    localmla_here("quantize", source, "--out", out, *flags, "--json").json()
    return out


def divergence(model, source):
    (text := model.with_suffix(".txt")).write_text(UNSEEN)
    flags = "--against", source, "--text", text, "--device", "cpu", "--json"
    return localmla_here("eval", model, *flags).json()["kl_mean"]


def test_only_no_calibrate_gives_the_data_free_weights(tiny_original, tmp_path):
    original = Checkpoint(tiny_original)
    for name, flags, changed in (("free", ["--no-calibrate"], set()), ("plain", [], {"expert"})):
        result = Checkpoint(made(tiny_original, tmp_path / name, *flags))
        assert changed == {
            entry.role
            for entry in result.inventory
            if (format := result.format(entry)).quantized
            and not quantize(original.matrix(entry).codes, format).codes.equal(
                result.matrix(entry).codes
            )
        }
        assert ("built-in text" in localmla_here("show", result.folder).out) == bool(changed)


@pytest.mark.parametrize("in_pieces", [False, True])
def test_it_lowers_the_divergence_on_other_text(in_pieces, tmp_path, monkeypatch):
    config = tiny.tiny("qwen3-8b", num_hidden_layers=2, hidden_size=256, intermediate_size=384)
    tiny.write_model(source := tmp_path / "source", config, torch.bfloat16)
    tiny.write_tokenizer(source)
    if in_pieces:
        monkeypatch.setattr(fitting, "_MOST_COLUMNS", 128)
        monkeypatch.setitem(fitting._PIECE_WEIGHTS, "cpu", 70_000)
    plain, free = (
        made(source, tmp_path / "plain"),
        made(source, tmp_path / "free", "--no-calibrate"),
    )
    assert divergence(plain, source) < 0.5 * divergence(free, source)


@pytest.fixture
def narrow_attention(tmp_path):
    (recipe := tmp_path / "narrow.toml").write_text(
        'scheme = "none"\n[[rule]]\nroles = ["attention"]\nscheme = "int4"'
    )
    return "--recipe", recipe


def test_attention_in_int4_is_fitted_too(narrow_attention, tmp_path):
    config = tiny.tiny("qwen3-8b", num_hidden_layers=2, hidden_size=256)
    tiny.write_model(source := tmp_path / "source", config, torch.bfloat16)
    tiny.write_tokenizer(source)
    plain = made(source, tmp_path / "plain", *narrow_attention)
    free = made(source, tmp_path / "free", *narrow_attention, "--no-calibrate")
    assert divergence(plain, source) < 0.7 * divergence(free, source)


def test_a_stop_while_attention_is_fitted_changes_no_byte(
    tiny_original, narrow_attention, tmp_path, monkeypatch
):
    whole = made(tiny_original, tmp_path / "whole", *narrow_attention)
    interrupt_first_read(monkeypatch, Checkpoint(tiny_original).inventory.mixer_products(1)[-1][0])
    monkeypatch.setattr(convert, "usable_cores", lambda: 5)
    parts = tmp_path / "parts"
    assert localmla_here("quantize", tiny_original, "--out", parts, *narrow_attention).status == 130
    assert read_manifest(made(tiny_original, parts, *narrow_attention)) == read_manifest(whole)


def test_neither_threads_nor_a_stop_change_a_byte(tiny_original, tmp_path, monkeypatch):
    monkeypatch.setattr(steps, "_STEP_WEIGHTS", 30_000)
    whole, inventory = made(tiny_original, tmp_path / "whole"), Checkpoint(tiny_original).inventory
    first = inventory.expert(1, 0).up
    seen = interrupt_first_read(monkeypatch, inventory.experts(2)[-1].up)
    monkeypatch.setattr(convert, "usable_cores", lambda: 5)
    monkeypatch.setattr(backends, "default_threads", lambda beside_gpu: 1)
    assert localmla_here("quantize", tiny_original, "--out", tmp_path / "parts").status == 130
    assert read_manifest(made(tiny_original, tmp_path / "parts")) == read_manifest(whole)
    assert seen.count(first) == seen.count(inventory.embedding) == 1


def test_with_no_tokenizer_it_says_so_and_needs_no_data(tiny_chat, tmp_path):
    (tiny_chat / "tokenizer.json").unlink()
    result = localmla_here("quantize", tiny_chat, "--out", tmp_path / "out")
    assert result.status == 0 and "without calibration" in result.err
    assert "calibration" not in read_manifest(tmp_path / "out").settings


def test_a_plain_pull_takes_a_data_free_model_but_not_the_reverse(tiny_chat, tmp_path, monkeypatch):
    with Hub(tiny_chat, tmp_path / "hf") as hub:
        hub.serve_this_process(monkeypatch)
        free = localmla_here("pull", REPOSITORY, "--no-calibrate", "--json").json()
        assert localmla_here("pull", REPOSITORY, "--json").json() == free
        localmla_here("rm", free["name"], "--json").json()
        plain = localmla_here("pull", REPOSITORY, "--json").json()
        assert localmla_here("pull", REPOSITORY, "--json").json() == plain != free
        for name in (REPOSITORY, plain["name"]):
            assert "installed already" in localmla_here("pull", name, "--no-calibrate").refusal()
        both = localmla_here("pull", f"{REPOSITORY}:int4-calibrated", "--no-calibrate")
        assert "Leave one out" in both.refusal()
