"""`localmla eval`, and the results that it keeps."""

import math
import os
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import localmla
from localmla.chat.encoder import Encoder
from localmla.checkpoint.reader import Checkpoint
from localmla.quant import evaluation, results, walk
from localmla.quant.backends import exact_backend, real_backend
from localmla.reporting import Reporter
from tests.support import cli, tiny
from tests.support.cli import localmla_here
from tests.support.compare import typical_error, worst_row_error

TEXT = "The ferry leaves at 9:40 and takes 35 minutes, unless the fog is thick. " * 4
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(scope="module")
def quantized(tiny_original, tmp_path_factory):
    out = tmp_path_factory.mktemp("quantized") / "int4"
    localmla_here("quantize", tiny_original, "--out", out, "--json").json()
    return out


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    return tmp_path / "text.txt"


def evaluate(model, original, text, *flags):
    return localmla_here("eval", model, "--against", original, "--text", text, "--json", *flags)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "shape",
    [
        "v3",
        "granite",
        "glm-4.5-air",
        "qwen3-coder-next",
        "gpt-oss-20b",
        "gemma-4-26b-a4b",
        "inkling-2-mini",
        "nemotron-3-super",
    ],
)
def test_a_walk_gives_the_logits_of_transformers(shape, device, tmp_path, monkeypatch):
    model = tiny.write_model(tmp_path, tiny.steady(shape), torch.bfloat16)
    source, device = Checkpoint(tmp_path), torch.device(device)
    monkeypatch.setitem(walk._CHUNK_TOKENS, device.type, 256)
    monkeypatch.setattr(walk, "_EXPERT_BYTES", 80_000)
    passages = [torch.randint(256, (count,)).tolist() for count in (130, 2, 64, 65, 7, 200)]
    expected = torch.cat([tiny.logits_of(model, tokens) for tokens in sorted(passages, key=len)])

    def logits(backend):
        own = walk.Walk(source, passages, backend)
        assert len(own.chunks) == 4
        for number in source.architecture.visits:
            own.run_layer(number)
        return walk.load_outer(source, device).logits(backend.kernels(), own.hidden())

    assert worst_row_error(logits(exact_backend(device)), expected) < 1e-3
    assert typical_error(logits(real_backend(source, device)), expected) < 0.03


def test_the_figures_are_those_of_the_engine_against_transformers(quantized, text, tmp_path):
    original = tiny.write_model(tmp_path / "original", tiny.tiny("v2-lite"), torch.bfloat16)
    tiny.write_tokenizer(tmp_path / "original")
    result = evaluate(quantized, tmp_path / "original", text, "--device", "cpu").json()
    tokens = Encoder(quantized).encode(TEXT)
    with localmla.load(quantized, device="cpu") as model:
        both = model.logits(tokens), tiny.logits_of(original, tokens)
    own, true = (logits[len(tokens) // 2 : -1].double().log_softmax(1) for logits in both)
    following = torch.tensor(tokens[len(tokens) // 2 + 1 :])[:, None]
    kl = (true.exp() * (true - own)).sum(1)
    expected = {
        "tokens": len(kl),
        "kl_mean": float(kl.mean()),
        "kl_p99": float(kl.quantile(0.99)),
        "top_token_agreement": float((own.argmax(1) == true.argmax(1)).double().mean()),
        "perplexity": math.exp(-own.gather(1, following).mean()),
        "original_perplexity": math.exp(-true.gather(1, following).mean()),
    }
    assert {key: result[key] for key in expected} == pytest.approx(expected, rel=0.02)
    assert result["kernels"].startswith("C++")


def test_show_prints_the_result_and_the_folder_stays_fit_to_share(
    quantized, tiny_original, text, tmp_path
):
    folder = shutil.copytree(quantized, tmp_path / "model")
    done = cli.localmla("eval", folder, "--against", tiny_original, "--text", text)
    figure = f"{evaluate(folder, tiny_original, text).json()['kl_mean']:.4g}"
    assert done.status == 0 and figure in done.out
    assert figure in localmla_here("show", folder).out
    assert localmla_here("verify", folder).status == 0
    for secret in (tmp_path.parent.name, "ferry"):
        assert not any(secret.encode() in path.read_bytes() for path in folder.iterdir())


def test_the_original_runs_once_for_each_text_and_weights(quantized, tiny_chat, text, monkeypatch):
    runs, run = [], evaluation._last_residual
    monkeypatch.setattr(evaluation, "_last_residual", lambda *a: runs.append(a[3]) or run(*a))
    first = evaluate(quantized, tiny_chat, text).json()
    assert evaluate(tiny_chat, tiny_chat, text).json()["kl_mean"] < first["kl_mean"] / 5
    assert evaluate(quantized, tiny_chat, text).json() == first and runs.count("original") == 1
    tensors = load_file(tiny_chat / "model.safetensors")
    tensors["model.layers.2.mlp.experts.5.up_proj.weight"][3, 3] += 1
    save_file(tensors, tiny_chat / "changed")
    (tiny_chat / "changed").replace(tiny_chat / "model.safetensors")
    evaluate(quantized, tiny_chat, text).json()
    text.write_text(TEXT + "!")
    evaluate(quantized, tiny_chat, text).json()
    assert runs.count("original") == 3


def test_what_cannot_be_compared_is_refused(quantized, tiny_chat, text, tmp_path):
    assert "not a file" in evaluate(quantized, tiny_chat, tmp_path / "absent").refusal()
    assert "localmla pull" in evaluate("granite-moe-1b", tiny_chat, text).refusal()
    tiny.change_json(tiny_chat / "tokenizer_config.json", add_bos_token=False)
    assert "different tokens" in evaluate(quantized, tiny_chat, text).refusal()
    (tmp_path / "short").write_text("a")
    assert "longer text" in evaluate(tiny_chat, tiny_chat, tmp_path / "short").refusal()
    tiny.change_json(tiny_chat / "config.json", num_experts_per_tok=2)
    assert "differ in mlp" in evaluate(quantized, tiny_chat, text).refusal()


def test_a_nan_weight_is_an_error(quantized, tiny_chat, text):
    tensors = load_file(tiny_chat / "model.safetensors")
    tensors["model.layers.1.self_attn.o_proj.weight"][0, 0] = torch.nan
    save_file(tensors, tiny_chat / "changed")
    (tiny_chat / "changed").replace(tiny_chat / "model.safetensors")
    assert "Layer 1" in evaluate(quantized, tiny_chat, text).refusal()
    assert "Layer 1" in evaluate(tiny_chat, quantized, text).refusal()


def remembered(key, result):
    return results.remembered("text", key, lambda: result, Reporter())


def test_a_damaged_result_is_never_returned(home):
    stored = torch.arange(12.0).view(3, 4)
    remembered("key", stored)
    [path] = home.glob("cache/*/*")
    whole = path.read_bytes()

    @given(st.integers(0, len(whole) - 1), st.integers(1, 255), st.booleans())
    def check(place, flips, cut):
        rest = b"" if cut else bytes([whole[place] ^ flips]) + whole[place + 1 :]
        path.write_bytes(whole[:place] + rest)
        result = remembered("key", stored)
        assert result.dtype == stored.dtype and result.equal(stored)

    check()


def test_results_of_version_1_are_still_read(home):
    shutil.copytree(
        Path(__file__).parents[1] / "fixtures" / "results-1", home / "cache" / "results-1"
    )
    assert remembered("fixture", None).tolist() == [[1, 2, 3]]


def test_the_least_recently_used_results_make_room(home, monkeypatch):
    monkeypatch.setattr(results, "MOST_BYTES", 10_000)
    for key in "ab":
        remembered(key, torch.zeros(1000))
    for path in home.glob("cache/*/*"):
        os.utime(path, (0, 0))
    remembered("a", None)
    remembered("c", torch.zeros(1000))
    assert len(remembered("a", None)) == 1000 and len(remembered("b", torch.zeros(1))) == 1


def test_a_cache_that_cannot_be_written_only_costs_time(home, caplog):
    home.write_text("a file in the place of the folder")
    assert remembered("key", torch.ones(2)).tolist() == [1, 1] and "cannot be kept" in caplog.text
