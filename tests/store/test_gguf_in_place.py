"""A GGUF file that is named by its path."""

import shutil

import pytest

import localmla
from localmla.engine.events import Token
from tests.store.support import NAME, answer, listed, prompt_tokens, pull, tree
from tests.support.apps import model, put, write
from tests.support.cli import localmla_here
from tests.support.gguf_files import Contents
from tests.support.hub import Files
from tests.support.sources import FIXTURES, GGUF_MODELS, write_folder
from tests.support.tiny import change_json, write_tokenizer


@pytest.fixture
def base(tmp_path):
    """That of `granite.gguf`, which has no tokenizer of its own. Its prompts have 8 tokens."""
    write_tokenizer(folder := write_folder(tmp_path / "base", GGUF_MODELS["granite"]))
    change_json(
        folder / "tokenizer_config.json", chat_template="{{ '!' * 8 }}", add_bos_token=False
    )
    return folder


def test_any_part_the_folder_and_a_file_of_any_name_give_the_same_reply(tmp_path, hub, home):
    whole = write(model(), tmp_path / "files/whole/weights")
    first = write(model(), tmp_path / "files/split/tiny.gguf", parts=3)
    write(model(general__architecture="clip"), first.with_name("mmproj-F16.gguf"))
    before = tree(tmp_path / "files")
    with localmla.load(whole, device="cpu", threads=1, context=256) as loaded:
        events = list(loaded.chat([{"role": "user", "content": "Hi"}], max_tokens=4, temperature=0))
    expected = "".join(event.text for event in events)
    assert expected and any(isinstance(event, Token) for event in events)
    for path in (whole, first.with_name("tiny-00003-of-00003.gguf"), first.parent):
        assert answer(path, "--temperature", 0).json()["text"] == expected
    assert tree(tmp_path / "files") == before and not hub.requests
    assert not (home / "models").exists()


def test_show_and_plan_tell_what_the_file_holds(tmp_path):
    contents = model(element="q4_0", general__license="mit")
    first = write(contents, tmp_path / "tiny-Q4_0.gguf", parts=2)
    shown = localmla_here("show", first, "--json").json()
    assert (shown["scheme"], shown["licence"], shown["architecture"]) == ("q4_0", "mit", "qwen3moe")
    assert shown["size_bytes"] == sum(path.stat().st_size for path in tmp_path.glob("*.gguf"))
    assert 4.5 < shown["bits_per_weight"] < 4.8
    assert "Q4_0, as it is, in 2 parts" in localmla_here("show", first).out
    stored = sum(len(tensor.octets) for tensor in contents.tensors.values())
    planned = localmla_here("plan", first, "--json").json()["weight_bytes"]
    assert planned == pytest.approx(stored, rel=0.05)
    wider = localmla_here("plan", first, "--scheme", "none", "--json").json()["weight_bytes"]
    assert wider > 3 * stored


def test_what_is_wrong_is_named(tmp_path):
    first = write(model(), tmp_path / "tiny.gguf", parts=2)
    first.with_name("tiny-00002-of-00002.gguf").unlink()
    assert "tiny-00002-of-00002.gguf is missing" in answer(first).refusal()
    cut = write(model(), tmp_path / "cut.gguf")
    cut.write_bytes(cut.read_bytes()[:-100])
    assert "truncated" in answer(cut).refusal() and "truncated" in pull(cut).refusal()
    assert "several GGUF models" in answer(tmp_path).refusal()
    (tmp_path / "notes.txt").write_text("Hello")
    assert "no GGUF file" in answer(tmp_path / "notes.txt").refusal()
    assert "There is no file" in answer(tmp_path / "absent.gguf").refusal()
    assert "is a file" in localmla_here("rm", cut).refusal() and cut.exists()


def test_a_base_lends_its_tokenizer_and_is_fetched_once_without_weights(base, hub, source):
    hub.repositories["makers/base"] = Files(base)
    file = FIXTURES / "granite.gguf"
    assert prompt_tokens(file, "--base", base) == prompt_tokens(file, "--base", "makers/base") == 8
    assert not any(name.endswith(".safetensors") for name, _ in hub.downloads)
    hub.down = True
    assert prompt_tokens(file, "--base", "makers/base") == 8
    assert "is for a GGUF file" in answer(source, "--base", base).refusal()
    assert "family" in answer(file, "--base", source).refusal()
    assert "Name that too" in localmla_here("serve", "--base", base).refusal()


def test_plan_goes_by_the_base(base, source):
    def plan(model, *flags):
        return localmla_here("plan", model, "--device", "cpu", "--ram", "8GiB", *flags, "--json")

    file = FIXTURES / "granite.gguf"
    change_json(base / "config.json", max_position_embeddings=192)
    alone, lent = plan(file).json(), plan(file, "--base", base).json()
    assert lent["context"] == 192 < alone["context"]
    assert lent["weight_bytes"] == alone["weight_bytes"]
    assert plan(pull(file, "--base", base).json()["name"]).json() == lent
    assert "family" in plan(file, "--base", source).refusal()
    assert "is for a GGUF file" in plan(source, "--base", base).refusal()


def test_pull_copies_a_file_unchanged_and_with_its_base(base, tmp_path):
    file = shutil.copy(FIXTURES / "granite.gguf", tmp_path / "model-Q4_0.gguf")
    installed = pull(file, "--base", base).json()
    assert tree(tmp_path.joinpath(installed["path"]))[file.name] == file.read_bytes()
    file.unlink()
    shutil.rmtree(base)
    assert prompt_tokens("local/model-Q4_0") == 8
    assert localmla_here("verify", "local/model-Q4_0").status == 0
    assert pull("local/model-Q4_0", "--scheme", "w8a8").json()["scheme"] == "w8a8"
    assert prompt_tokens("local/model-Q4_0:w8a8") == 8


def test_a_scheme_or_quantize_converts_a_file_with_no_base(tmp_path):
    file = write(model(tokens=7), tmp_path / "files/blob")
    assert pull(file, "--name", "mine").json()["name"] == "mine:q8_0"
    assert pull(file, "--name", "mine", "--scheme", "int4").json()["largest_errors"]
    localmla_here("quantize", file, "--out", tmp_path / "out", "--json").json()
    assert list(tmp_path.glob("out/*.safetensors")) and listed("installed") == ["mine", "mine:q8_0"]
    assert [prompt_tokens(name) for name in ("mine", "mine:Q8_0", tmp_path / "out")] == [7] * 3
    assert "installed already" in pull(file, "--name", "mine").refusal()


def test_settings_for_a_file_cover_each_of_its_parts(tmp_path, home):
    first = write(model(), tmp_path / "split/tiny.gguf", parts=2)
    home.mkdir()
    (home / "config.toml").write_text(f'[models."{first.parent}"]\ncontext = 192')
    last = first.with_name("tiny-00002-of-00002.gguf")
    assert localmla_here("plan", last, "--json").json()["context"] == 192
    assert localmla_here("plan", NAME, "--json").json()["context"] != 192


def test_a_base_mends_missing_metadata_in_what_pull_installs(base, tmp_path):
    contents = Contents.read(FIXTURES / "granite.gguf").changed({"granitemoe.context_length": None})
    file = write(contents, tmp_path / "model-Q4_0.gguf")
    assert "context_length" in answer(file).refusal()
    change_json(base / "config.json", max_position_embeddings=192)
    name = pull(file, "--base", base).json()["name"]
    assert localmla_here("show", name, "--json").json()["max_context"] == 192


def test_a_second_pull_does_not_pass_over_another_base(base, hub, tmp_path):
    other = shutil.copytree(base, tmp_path / "other")
    change_json(other / "tokenizer_config.json", chat_template="{{ '!' * 9 }}")
    put(tmp_path / "ggufs/model-Q4_0.gguf", (FIXTURES / "granite.gguf").read_bytes())
    for name, folder in {"a/base": base, "a/other": other, "a/gguf": tmp_path / "ggufs"}.items():
        hub.repositories[name] = Files(folder)
    installed = pull("a/gguf:Q4_0", "--base", "a/base").json()
    for same in ("a/base", base):
        assert pull("a/gguf:Q4_0", "--base", same).json() == installed
    for another in ("a/other", other):
        assert "installed already" in pull("a/gguf:Q4_0", "--base", another).refusal()


def test_a_model_that_is_named_for_its_importance_matrix_counts_in_a_folder(tmp_path):
    folder = write(model(3), tmp_path / "ggufs/a-imatrix-Q8_0.gguf").parent
    write(model(general__type="imatrix"), folder / "a.imatrix.gguf")
    put(folder / "mmproj-F16.gguf", "Cut short.")
    assert prompt_tokens(folder) == 3
    write(model(4), folder / "b-Q8_0.gguf")
    assert "several GGUF models" in answer(folder).refusal()


def test_a_mistyped_file_in_a_folder_here_is_not_looked_for_on_the_hub(hub, tmp_path, monkeypatch):
    write(model(3), tmp_path / "models/tiny.gguf")
    monkeypatch.chdir(tmp_path)
    assert "There is no file models/tiyn.gguf" in answer("models/tiyn.gguf").refusal()
    assert not hub.requests
    hub.repositories["models/far.gguf"] = Files(tmp_path / "models")
    assert prompt_tokens("hf.co/models/far.gguf") == prompt_tokens("models/far.gguf") == 3
