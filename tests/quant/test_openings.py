"""First tokens on which the attention sink does not form."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from localmla.chat.encoder import Encoder
from localmla.checkpoint.reader import Checkpoint
from localmla.quant import calibration
from localmla.quant.backends import exact_backend
from localmla.quant.openings import fragile_openings, mixer_factors
from localmla.quant.recipe import Recipe
from localmla.quant.walk import Walk
from localmla.reporting import Reporter
from tests.quant.test_calibration import CPU, TEXT, calibrated
from tests.support import tiny
from tests.support.compare import error

FRAGILE = [[200], [231]]


@pytest.fixture
def model(tmp_path, monkeypatch):
    """Layer 1 blows up every token whose embedding has a mark, and two lack it."""
    config = tiny.tiny("qwen3-8b", num_hidden_layers=6, hidden_size=128)
    tiny.write_model(tmp_path, config, torch.bfloat16)
    tiny.write_tokenizer(tmp_path)
    weights = load_file(file := tmp_path / "model.safetensors")
    table = weights["model.embed_tokens.weight"]
    table[:, 0], table[[200, 231], 0] = 50, 0
    for name in ("gate", "up"):
        weights[f"model.layers.1.mlp.{name}_proj.weight"][0] = torch.eye(128)[0]
    weights["model.layers.1.mlp.down_proj.weight"][1, 0] = 100
    save_file(weights, file)
    monkeypatch.setattr(Encoder, "lead", property(lambda _: [], lambda *_: None), raising=False)
    return Checkpoint(tmp_path)


def test_they_are_found_unless_texts_start_with_a_bos(model, monkeypatch):
    arguments = model, Encoder(model.folder), 1000, exact_backend(CPU), Reporter()
    assert fragile_openings(*arguments) == FRAGILE
    monkeypatch.setattr(Encoder, "lead", [256])
    assert fragile_openings(*arguments) == []


def test_calibration_spares_them(model, monkeypatch):
    (text := model.folder / "text.txt").write_text(TEXT)
    entry, seen, errors = model.inventory.dense_mlp(0).gate, [], []
    of_dense = calibration.MlpInput.of_dense
    monkeypatch.setattr(
        calibration.MlpInput,
        "of_dense",
        lambda visit: seen.append(next(of_dense(visit)._runs(CPU))[0]) or of_dense(visit),
    )
    for find in (fragile_openings, lambda *_: []):
        monkeypatch.setattr(calibration, "fragile_openings", find)
        rounded, x = calibrated(model.folder, Recipe(), text)[1][entry], seen[0][: len(FRAGILE)]
        errors.append(error(x @ rounded.expand().T, x @ model.matrix(entry).expand().T))
    assert errors[0] < 0.6 * errors[1]


@pytest.mark.parametrize("openings", [0, 32])
def test_first_tokens_are_an_eighth_of_what_a_mixer_is_fitted_to(model, openings):
    walk = Walk(model, [[5] * 300, [6] * 200, *[[7]] * openings], exact_backend(CPU))
    counts = mixer_factors(walk)[:, 0].square()
    firsts = [*range(openings + 1), openings + 200]
    assert counts[firsts].sum() == pytest.approx(len(counts) / 8)
    assert counts.sum() - counts[firsts].sum() == pytest.approx(498)
