"""Embedders and rerankers, from Python."""

import json

import numpy as np
import pytest
import torch

import localmla
from localmla.api import retrieval

pytestmark = pytest.mark.xdist_group("retrieval")  # with the others that import the package
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefgh"]
TEXTS, LONG = ["a b", "c", "d e f", "g", "h a"], "a " * 40


def tiny_bert(folder, kind):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    sizes |= {"num_hidden_layers": 1, "max_position_embeddings": 16, "initializer_range": 0.5}
    config = transformers.BertConfig(vocab_size=len(WORDS), num_labels=1, **sizes)
    getattr(transformers, kind)(config).save_pretrained(folder)
    (folder / "vocab.txt").write_text("\n".join(WORDS))
    return folder


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(retrieval, "MAX_TEXTS", 2)


def test_vectors_are_the_packages_own_and_a_cut_is_never_silent(tmp_path, caplog):
    from sentence_transformers import SentenceTransformer

    folder = tiny_bert(tmp_path / "embedder", "BertModel")
    (folder / "pool").mkdir()
    (folder / "pool/config.json").write_text('{"word_embedding_dimension": 16}')
    modules = [
        {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{name}"}
        for n, (name, path) in enumerate([("Transformer", ""), ("Pooling", "pool")])
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    expected = SentenceTransformer(str(folder), device="cpu").encode([*TEXTS, LONG])
    with localmla.load_embedder(folder) as embedder:
        assert np.allclose(embedder.embed(iter([*TEXTS, LONG]), truncate=True), expected, atol=1e-4)
        assert "cut to 16 tokens: 5." in caplog.text and embedder.embed([]) == []
        [short] = embedder.embed(TEXTS[:1], dimensions=4)
        assert np.allclose(short, expected[0, :4] / np.linalg.norm(expected[0, :4]), atol=1e-4)
        for wrong, advice in ([*TEXTS, LONG], "text 4 as 0: Text 1 has 42"), ("a", "list of texts"):
            with pytest.raises(localmla.InputError, match=advice):
                embedder.embed(wrong)
    with pytest.raises(localmla.LocalmlaError, match="closed"):
        embedder.embed(TEXTS)
    with pytest.raises(localmla.ModelError, match=r"localmla\.load_embedder"):
        localmla.load(folder)


def test_documents_come_best_first(tmp_path, tiny_original):
    from sentence_transformers import CrossEncoder

    folder = tiny_bert(tmp_path / "reranker", "BertForSequenceClassification")
    pairs = [("a", text) for text in TEXTS]
    scores = CrossEncoder(str(folder)).predict(pairs, activation_fn=torch.nn.Sigmoid())
    reranker = localmla.load_reranker(folder)
    with pytest.raises(localmla.InputError, match="Give the query as a string"):
        reranker.rerank(None, TEXTS)
    best = reranker.rerank("a", TEXTS, top_n=3)
    assert [(each.position, each.text) for each in best] == [
        (n, TEXTS[n]) for n in np.argsort(-scores)[:3]
    ]
    assert [each.score for each in best] == pytest.approx(sorted(scores)[::-1][:3], abs=1e-4)
    with pytest.raises(localmla.ModelError, match=r"a chat model\. Load it with localmla\.load\."):
        localmla.load_reranker(tiny_original)
