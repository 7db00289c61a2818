"""Installing and running a tiny embedder, and what is refused of one."""

import importlib.util
import json
import pickle
import shutil
from queue import SimpleQueue
from types import SimpleNamespace

import numpy as np
import pytest

from localmla.errors import InputError, ModelError, ResourceError
from localmla.retrieval import retriever
from localmla.retrieval.request import RetrievalRequest
from localmla.retrieval.retriever import Retriever
from localmla.store.install import installed
from localmla.worker import wire
from localmla.worker.retrieval_loop import serve_retrieval
from tests.support.cli import localmla_here
from tests.support.hub import REPOSITORY, Hub
from tests.support.tiny import change_json

pytestmark = pytest.mark.xdist_group("retrieval")
TEXTS = ["a b", "", "c d e f g h", "b"]
# How an embedder is stored. Models that are installed so must keep opening.
INSTALLED_FILES = {
    *("1_Pooling.config.json", "2_Dense.config.json", "2_Dense.model.safetensors", "modules.json"),
    *("config.json", "config_sentence_transformers.json", "sentence_bert_config.json"),
    *("localmla.json", "model.safetensors", "vocab.txt"),
}


def own_vectors(folder, texts, **settings):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(folder), device="cpu").encode(texts, **settings)


@pytest.fixture
def hub(embedder, tmp_path, monkeypatch):
    with Hub(embedder, tmp_path / "hf") as server:
        server.serve_this_process(monkeypatch)
        yield server


def test_a_pull_takes_only_weights_and_data_and_rm_leaves_nothing(embedder, hub, home):
    for name in ("pytorch_model.bin", "modeling.py", "2_Dense/pytorch_model.bin"):
        (embedder / name).write_text("raise SystemExit")
    done = localmla_here("pull", REPOSITORY)
    assert "embedder is ready" in done.out and "localmla chat" not in done.err
    assert localmla_here("pull", REPOSITORY).status == 0
    assert localmla_here("pull", REPOSITORY, "--name", "copy").status == 0
    assert localmla_here("pull", embedder, "--name", "mine").status == 0
    for name in (REPOSITORY, "copy", "mine"):
        folder = installed(name).path
        assert {path.name for path in folder.iterdir()} == INSTALLED_FILES
        found = Retriever(folder).run(RetrievalRequest(TEXTS)).vectors
        assert np.allclose(found, own_vectors(embedder, TEXTS), atol=1e-5)
        assert localmla_here("verify", name).status == 0
    assert "mine:embedder" in localmla_here("list").out
    for command in (["run", "mine", "Hello"], ["plan", "mine"]):
        assert "/v1/embeddings" in localmla_here(*command).refusal()
    assert "as it is" in localmla_here("pull", embedder, "--scheme", "int4").refusal()
    assert all(localmla_here("rm", name).status == 0 for name in (REPOSITORY, "copy", "mine"))
    assert not list((home / "models").iterdir())


def test_settings_give_what_the_package_gives(embedder, monkeypatch):
    monkeypatch.setattr(retriever, "_BATCH_TOKENS", 8)
    model = Retriever(embedder)
    request = RetrievalRequest(TEXTS, truncates=True, prompt_name="query", dimensions=4)
    settings = {"prompt_name": "query", "truncate_dim": 4, "normalize_embeddings": True}
    result = model.run(request)
    assert np.allclose(result.vectors, own_vectors(embedder, TEXTS, **settings), atol=1e-5)
    assert (result.truncated, result.tokens) == ([2], 5 + 3 + 8 + 4)
    assert model.run(RetrievalRequest([])) == ([], [], 0, [])
    for fields, words in [
        ({"prompt_name": "query"}, "Text 2 has 9 tokens, and this model reads 8"),
        ({"prompt_name": "other"}, "Choose from"),
        ({"dimensions": 7}, "at most 6"),
        ({"query": "a"}, "no reranker"),
    ]:
        with pytest.raises(InputError, match=words):
            model.run(RetrievalRequest(TEXTS, **fields))


@pytest.mark.parametrize("texts", ["ab", [1], ["\ud800"], ["a"] * 2049, ["a" * 2**22, "a"]])
def test_texts_past_the_limits_are_refused(texts):
    with pytest.raises(InputError):
        RetrievalRequest(texts)


def test_a_short_request_overtakes_a_long_one_and_a_cancelled_one_stops(embedder):
    inbox, answered = SimpleQueue(), []
    for number, count in enumerate([500, 500, 1]):
        inbox.put((number, wire.Retrieve(RetrievalRequest(["a b"] * count))))
    inbox.put((0, wire.Cancel()))

    def send(batch):
        answered.extend((number, len(answer.vectors)) for number, answer in batch)
        if len(answered) == 2:
            inbox.put((3, wire.Stop()))

    serve_retrieval(Retriever(embedder), SimpleNamespace(send=send), inbox)
    assert answered == [(2, 1), (1, 500)]


def change_module(folder, number, **changes):
    modules = json.loads((path := folder / "modules.json").read_text())
    modules[number] |= changes
    path.write_text(json.dumps(modules))


def into_pickle(path):
    path.rename(path.with_name("pytorch_model.bin")).write_bytes(pickle.dumps({}))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda f: change_module(f, 1, type="custom.Pooling"), "runs no code"),
        (lambda f: change_module(f, 1, type="sentence_transformers.models.LSTM"), "runs no code"),
        (lambda f: change_module(f, 1, path="../other"), "straight below"),
        (lambda f: (f / "modules.json").write_text("{"), "no list"),
        (lambda f: into_pickle(f / "model.safetensors"), "no pickle"),
        (lambda f: into_pickle(f / "2_Dense/model.safetensors"), "Could not find"),
        (lambda f: (f / "model.safetensors").write_bytes(b"0" * 2000), "Download the model again"),
        (lambda f: change_json(f / "2_Dense/config.json", activation_function="os.abort"), "torch"),
        (
            lambda f: change_json(
                f / "config.json", auto_map={"AutoModel": "a.B"}, architectures=["B"]
            ),
            "code of its own",
        ),
        (
            lambda f: change_json(f / "sentence_bert_config.json", modality_config={"image": {}}),
            "only text",
        ),
    ],
)
def test_no_code_is_run_and_no_pickle_opened(embedder, change, words):
    change(embedder)
    with pytest.raises(ModelError, match=words):
        Retriever(embedder)


def test_settings_that_name_code_or_other_files_have_no_effect(embedder, tmp_path):
    expected = own_vectors(embedder, TEXTS)
    (embedder / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (embedder / "adapter_config.json").write_text('{"base_model_name_or_path": "/nowhere"}')
    code = {"AutoModel": "custom.Model", "AutoConfig": "custom.Config"}
    change_json(embedder / "config.json", auto_map=code, _attn_implementation="unknown")
    change_json(
        embedder / "sentence_bert_config.json",
        tokenizer_name_or_path="/nowhere",
        model_args={"trust_remote_code": True, "variant": "other"},
    )
    assert np.allclose(
        Retriever(embedder).run(RetrievalRequest(TEXTS)).vectors, expected, atol=1e-5
    )
    assert not (tmp_path / "ran").exists()


def test_a_classifier_is_no_reranker(embedder):
    import transformers

    config = transformers.BertConfig.from_pretrained(embedder, num_labels=3)
    transformers.BertForSequenceClassification(config).save_pretrained(folder := embedder / "other")
    shutil.copy(embedder / "vocab.txt", folder)
    with pytest.raises(ModelError, match="3 classes"):
        Retriever(folder)


def test_without_the_extra_the_command_is_given(embedder, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda *_: None)
    command = "-m pip install 'sentence-transformers>="
    assert command in localmla_here("pull", embedder).err
    with pytest.raises(ResourceError, match=command):
        Retriever(embedder)
