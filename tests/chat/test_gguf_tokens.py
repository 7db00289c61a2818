"""A GGUF file's vocabulary gives llama.cpp's token ids, or a clear error."""

import json
import math
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from localmla.chat.encoder import Encoder
from localmla.chat.gguf import pipeline, vocabulary
from localmla.chat.gguf.pre_tokenizers import PRE_TOKENIZERS
from localmla.chat.gguf.source import GgufSource
from localmla.errors import ModelError
from tests.support.llama_vocabulary import CHECKOUT, llama_vocabulary, with_llama_cpp
from tests.support.vocabularies import (
    CONTROL,
    NORMAL,
    awkward_texts,
    byte_level,
    gemma_like,
    labelled,
    sentencepiece,
    summary,
    write_vocabulary,
)

RECORDED = json.loads(
    (Path(__file__).parents[1] / "fixtures/vocabularies/llama-cpp.json").read_text()
)
WITH_OWN_TESTS = [
    *("command-r", "deepseek-coder", "deepseek-llm", "falcon", "gemma-4", "gpt-2", "llama-bpe"),
    *("llama-spm", "mpt", "phi-3", "qwen2", "qwen35", "refact", "starcoder"),
]
SEPARATOR = "\n__ggml_vocab_test__\n"
TINY = {"model": "gpt2", "pre": "gpt-2", "tokens": ["a", "b", "c", "ab", "bc"], "merges": ["a b"]}
TINY_SENTENCEPIECE = {**TINY, "model": "llama", "merges": None}


@pytest.fixture
def source_of(tmp_path_factory):
    def make(keys, others=None, **changes):
        path = tmp_path_factory.mktemp("vocabulary") / "model.gguf"
        return GgufSource(write_vocabulary(path, keys, others, **changes))

    return make


@pytest.mark.parametrize("name", sorted({*RECORDED, *PRE_TOKENIZERS}))
def test_ids_ends_and_bos_are_those_recorded_from_llama_cpp(name, source_of):
    ours = source_of(labelled(name))
    assert summary(ours.tokenizer.encode, ours.end_tokens(), ours.adds_bos) == RECORDED[name]


def test_the_recording_tells_every_two_rules_apart():
    rules = {name: rule._replace(adds_bos=False) for name, rule in PRE_TOKENIZERS.items()}
    assert len({RECORDED[name].split(",")[0] for name in rules}) == len(set(rules.values()))


@with_llama_cpp
@pytest.mark.parametrize("name", [*WITH_OWN_TESTS, "aquila", "baichuan", "gpt-neox"])
def test_real_vocabularies_against_llama_cpp(name):
    ours = GgufSource(path := CHECKOUT / f"models/ggml-vocab-{name}.gguf")
    if name in WITH_OWN_TESTS:
        joined = Path(f"{path}.inp").read_bytes().decode()
        texts = joined.removesuffix(SEPARATOR).split(SEPARATOR)
        lines = Path(f"{path}.out").read_text().splitlines()
        assert len(texts) > 40
        assert list(map(ours.tokenizer.encode, texts)) == [[*map(int, n.split())] for n in lines]
    # After Phi-3's special tokens, its maker and localmla drop any space; llama.cpp only ASCII's.
    specials = ["<s>"] if name == "phi-3" else list(ours.tokenizer.added)[:30]
    with llama_vocabulary(path) as theirs:
        assert (ours.end_tokens(), ours.adds_bos) == (theirs.ends(), theirs.adds_bos)
        for text in awkward_texts(300, 1, specials):
            assert (tokens := ours.tokenizer.encode(text)) == theirs.encode(text), ascii(text)
            assert list(map(ours.tokenizer.piece, tokens)) == list(map(theirs.piece, tokens))


def test_smollm2_as_a_gguf_gives_the_ids_of_its_own_tokenizer(source_of):
    folder = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json"])
    original = Encoder(Path(folder)).tokenizer
    model = json.loads(Path(folder, "tokenizer.json").read_text("utf-8"))["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    types = [CONTROL if token in original.added else NORMAL for token in tokens]
    keys = {"pre": "smollm", "tokens": tokens, "token_type": types, "merges": model["merges"]}
    ours = source_of(TINY, **keys).tokenizer
    assert ours.added == original.added
    for text in awkward_texts(1000, 2, original.added):
        text = text.replace("\4", "")  # SmolLM2 has no token for it, and llama.cpp cuts there
        assert ours.encode(text) == original.encode(text), ascii(text)


@pytest.mark.parametrize("keys", [byte_level, sentencepiece, gemma_like])
def test_text_comes_back_whole_and_piece_by_piece(keys, source_of):
    tokenizer = source_of(keys(), add_space_prefix=False).tokenizer
    padding = len(keys()["tokens"]) - 1
    for text in awkward_texts(200, 3):
        text = text.replace("\4", "").replace("\u2581", "")
        tokens = [*tokenizer.encode(text), padding, padding + 1]
        assert tokenizer.decode(tokens) == b"".join(map(tokenizer.piece, tokens)).decode() == text


def test_an_unused_token_among_others_stands_for_nothing(source_of):
    tokenizer = source_of(TINY, token_type=[1, 1, vocabulary.UNUSED, 1, 1]).tokenizer
    assert tokenizer.decode([0, 2, 1]) == "ab" and tokenizer.piece(2) == b""


def test_a_long_text_is_tokenized_in_windows_alike(source_of):
    source = source_of(labelled("deepseek-llm"))
    text = "".join(awkward_texts(5000, 4)) + " " * 50_000 + "1"
    assert len(text) > 2**17
    assert source.tokenizer.encode(text) == source.pipeline.encode(text).ids


def test_which_merge_goes_first(source_of):
    assert source_of(TINY, merges=["b c", "a b", "b c"]).tokenizer.encode("abc") == [0, 4]
    assert source_of(TINY, merges=None).tokenizer.encode("abc") == [3, 2]


def test_a_space_may_lead_only_the_first_text(source_of):
    tokenizer = source_of({**gemma_like(), "metaspace.prepend_scheme": "first"}).tokenizer
    tokens = tokenizer.encode("a<s>a")
    assert b"".join(map(tokenizer.piece, tokens)) == b" a<s>a"
    assert tokenizer.decode(tokens) == "a<s>a"


ENDS = [
    (["<|eot_id|>", "<|eom_id|>", "<|start|>"], {}, ["<|eot_id|>", "<|eom_id|>"]),
    (["<|end|>", "</s>", "<fim_pad>", "<fim_prefix>"], {}, ["<|end|>", "</s>", "<fim_pad>"]),
    (["<|end|>", "<|return|>", "<|call|>"], {}, ["<|return|>", "<|call|>"]),
    (["</s>", "<turn|>", "<|tool_response>"], {}, ["<turn|>", "<|tool_response>"]),
    (["<x>", "<y>", "<z>"], {"eot_token_id": 5, "eom_token_id": 7}, ["<x>", "<z>"]),
    (["<x>", "<PAD>"], {"fim_pad_token_id": 5}, ["<x>"]),
]


@pytest.mark.parametrize(("specials", "keys", "ends"), ENDS)
def test_the_tokens_that_end_a_reply(specials, keys, ends, source_of):
    tokens = [*TINY["tokens"], *specials]
    source = source_of(TINY, tokens=tokens, **keys)
    assert {tokens[token] for token in source.end_tokens()} == set(ends)
    if not keys:  # although the file calls them ordinary
        assert source.tokenizer.added.keys() == set(ends)


def test_ollama_lists_its_end_tokens_and_some_files_write_none_as_a_number(source_of):
    source = source_of(TINY, eos_token_ids=[3, 4], eos_token_id=3, padding_token_id=2**32 - 1)
    assert source.end_tokens() == {3, 4} and source.names == {"eos_token": "ab"}


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"pre": "next-year"}, "uses the pre-tokenizer 'next-year'"),
        ({"pre": "\x1b[2J"}, r"pre-tokenizer '\x1b[2J'"),
        ({"model": "bert"}, "uses the tokenizer model 'bert'"),
        ({"model": "no_vocab"}, "holds no tokenizer"),
        ({"model": None}, "holds no tokenizer"),
        ({"tokens": None}, "it has no tokens"),
        ({"tokens": ["a", "b", "ab", "b"]}, "the token 'b' twice"),
        ({"tokens": [b"a", b"\xff"]}, r"b'\xff' among its tokens is not UTF-8"),
        ({"merges": [b"a \xc3"]}, "among its merges is not UTF-8"),
        ({"merges": ["a x"]}, "the merge 'a x' needs a token"),
        ({"merges": ["ab bc"]}, "the merge 'ab bc' needs a token"),
        ({"tokens": ["a", "b" * 40], "merges": ["a a"]}, "the merge 'a a' needs a token"),
        ({"merges": ["ab"]}, "the merge 'ab' needs a token"),
        ({"token_type": [1, 1]}, "token_type has 2 entries for 5 tokens"),
        ({"eos_token_id": 5}, "eos_token_id names 5, of 5 tokens"),
        ({"bos_token_id": "a"}, "bos_token_id names 'a'"),
        ({"eos_token_ids": [1, -7]}, "eos_token_ids names -7"),
        ({"tokens": ["a", "b" * 513], "token_type": [1, 3]}, "a special token has over 512"),
        (
            {"tokens": [f"{n:500}" for n in range(1100)], "token_type": [3] * 1100},
            "tokens have over",
        ),
        ({**TINY_SENTENCEPIECE, "scores": [math.nan] * 5}, "a score is not a number"),
        ({**TINY_SENTENCEPIECE, "tokens": ["a" * n for n in range(1, 999)]}, "far too long"),
    ],
)
def test_a_bad_vocabulary_is_named_with_the_fix(changes, complaint, source_of):
    with pytest.raises(ModelError, match=r"model\.gguf.*--base") as caught:
        source_of(TINY, **changes)
    assert complaint in str(caught.value)


@pytest.mark.parametrize(
    "changes", [{"tokens": [1, 2]}, {"merges": "a b"}, {"token_type": ["1"] * 5}, {"pre": 7}]
)
def test_a_value_of_the_wrong_kind_is_named(changes, source_of):
    with pytest.raises(ModelError, match=f"tokenizer.ggml.{min(changes)} is .* needs a"):
        source_of(TINY, **changes)


def test_too_many_tokens_or_merges_are_refused(source_of, monkeypatch):
    monkeypatch.setattr(pipeline, "MAX_MERGES", 1)
    for keys in ({**TINY, "merges": ["a b", "b c"]}, TINY_SENTENCEPIECE):
        with pytest.raises(ModelError, match="it has over 1 merges"):
            source_of(keys)
    monkeypatch.setattr(vocabulary, "MAX_TOKENS", 4)
    with pytest.raises(ModelError, match="it has over 4 tokens"):
        source_of(TINY)
