"""The real embedder and reranker behind the real command, beside sentence-transformers itself."""

import contextlib

import numpy as np
import ollama
import pytest
from huggingface_hub import snapshot_download

from tests.server.support import CHAT, Port, body_for
from tests.support import cli
from tests.support.serving import serving

pytestmark = pytest.mark.xdist_group("retrieval")
EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = ["Bananas are yellow.", "Oslo is the capital of Norway.", "https://example.test/a.png"]
QUERY, LONG = "What is Norway's capital?", "word " * 600


def original(name):
    return snapshot_download(name, allow_patterns=["*.json", "vocab.txt", "model.safetensors"])


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    home = tmp_path_factory.mktemp("minilm")
    for name in (EMBEDDER, RERANKER):
        original(name)  # so that the pull finds the weights in the hub's cache
        cli.localmla("pull", name, "--json", home=home, timeout_s=900).json()
    with serving("--threads", 1, variables=cli.environment(home)) as server:
        port = Port(server.port)
        port.log = server.log
        yield port


def test_vectors_are_those_of_sentence_transformers_on_every_route(port):
    from sentence_transformers import SentenceTransformer

    expected = SentenceTransformer(original(EMBEDDER), device="cpu").encode([*TEXTS, LONG])
    packed = port.openai.with_options(_extra_kwargs={"_strict_response_validation": False})
    found = [
        [each.embedding for each in packed.embeddings.create(model=EMBEDDER, input=TEXTS).data],
        [each["embedding"] for each in port.json("/v1/embeddings", {"input": TEXTS})["data"]],
        port.ollama.embed(f"{EMBEDDER}:latest", TEXTS).embeddings,
        [port.ollama.embeddings(EMBEDDER, text).embedding for text in TEXTS],
    ]
    assert np.abs(np.array(found) - expected[:3]).max() < 1e-4
    with pytest.raises(
        ollama.ResponseError, match="Text 1 has 602 tokens, and this model reads 256"
    ):
        port.ollama.embed(EMBEDDER, ["a", LONG])
    cut = port.json("/api/embed", {"input": ["a", LONG], "truncate": True})
    assert cut["truncated"] == [1] and cut["prompt_eval_count"] == 3 + 256
    assert np.abs(cut["embeddings"][1] - expected[3]).max() < 1e-4
    assert port.ollama.show(EMBEDDER).capabilities == ["embedding"]


def test_scores_are_those_of_sentence_transformers(port):
    from sentence_transformers import CrossEncoder

    logits = CrossEncoder(original(RERANKER), device="cpu").predict([(QUERY, t) for t in TEXTS])
    asked = {"query": QUERY, "documents": [TEXTS[0], {"text": TEXTS[1]}, TEXTS[2]], "top_n": 2}
    results = port.json("/v1/rerank", {**asked, "return_documents": True})["results"]
    assert len(results) == 2 and results[0]["document"]["text"] == TEXTS[1]
    for result in results:
        expected = 1 / (1 + np.exp(-logits[result["index"]]))
        assert result["relevance_score"] == pytest.approx(expected, rel=1e-3)
    assert "reads 512" in port.call("/v1/rerank", {**asked, "documents": [LONG]}).refusal()


def test_a_request_for_each_chunk_of_a_long_file_may_come_at_once(port):
    with contextlib.ExitStack() as stack:
        sent = [stack.enter_context(port.sent("/api/embed", {"input": "a"})) for _ in range(300)]
        assert {connection.getresponse().status for connection in sent} == {200}


def test_each_is_loaded_once_and_the_wrong_request_is_refused(port):
    for _ in range(2):
        port.json("/v1/embeddings", {"input": QUERY})
        port.json("/v1/rerank", {"query": QUERY, "documents": TEXTS})
    log = port.log.read_text()
    assert log.count("Loaded") == len(port.ollama.ps().models) == 2
    assert "1 text, 9 tokens" in log and "Norway" not in log and "Traceback" not in log
    assert "is an embedder" in port.call(CHAT, {**body_for(CHAT), "model": EMBEDDER}).refusal()
    assert (
        "is a reranker" in port.call("/v1/embeddings", {"model": RERANKER, "input": ""}).refusal()
    )
    assert "check_embedding_ctx_length" in port.call("/v1/embeddings", {"input": [[1]]}).refusal()
