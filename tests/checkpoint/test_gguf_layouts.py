"""What the converter changes in families with state, sinks or post-norms, and Ollama's files."""

import pytest
import torch

from localmla.chat.gguf.pre_tokenizers import PRE_TOKENIZERS
from localmla.chat.gguf.vocabulary import GgufVocabulary
from localmla.checkpoint.gguf.file import open_gguf
from localmla.checkpoint.reader import Checkpoint
from localmla.checkpoint.sources import read_architecture
from localmla.errors import ModelError
from tests.checkpoint.test_gguf_metadata import fixture, same_weights, weights_in
from tests.support.cli import localmla_here
from tests.support.compare import error
from tests.support.gguf_cases import CASES, FIXTURES, original_weights
from tests.support.gguf_files import Contents, Raw, byte_tokenizer
from tests.support.sources import entries_of, write_folder

STRAY = Raw.of(torch.ones(4))


@pytest.mark.parametrize(
    "name", ["qwen3.5", "qwen3.5-moe", "qwen3-next", "gemma-4-moe", "inkling", "nemotron-latent"]
)
def test_converting_undoes_what_the_converter_did(name):
    checkpoint = Checkpoint(FIXTURES / f"{name}.gguf", to_convert=True)
    for entry in entries_of(CASES[name].config):
        original = original_weights(entry)
        is_exact = entry.role == "vector" and not entry.name.endswith("weight_proj")
        bound = 0.001 if is_exact else 0.01  # the rest went through Q8_0
        assert error(checkpoint.matrix(entry).expand(), original) < bound, entry


def ollamas_qwen(sound):
    kind = "qwen35moe"
    keys = {"attention.head_count_kv": [0, 2], "feed_forward_length": 0, "block_count": 2}
    keys |= {"attention.recurrent_layers": None, "nextn_predict_layers": None}
    keys |= {"ssm.v_head_reordered": True, "rope.dimension_sections": [2, 1, 1]}
    tensors = dict.fromkeys(name for name in sound.tensors if name.startswith("blk.2."))
    tensors |= {"blk.0.ssm_dt.bias": None, "blk.0.ssm_dt": sound.tensors["blk.0.ssm_dt.bias"]}
    tensors |= {"v.blk.0.attn_q.weight": STRAY, "mtp.fc.weight": STRAY}
    return sound.changed({f"{kind}.{key}": value for key, value in keys.items()}, tensors)


def ollamas_gpt_oss(sound):
    def spelt(name):
        name = name.replace("attn_output", "attn_out").replace("sinks.weight", "sinks")
        return name.replace("post_attention_norm", "ffn_norm")

    metadata = {key.replace("gpt-oss.", "gptoss."): value for key, value in sound.metadata.items()}
    changes = dict.fromkeys(["gptoss.rope.scaling.type", "gptoss.expert_feed_forward_length"])
    changes |= {"general.architecture": "gptoss", "tokenizer.ggml.pre": "default"}
    return Contents(metadata, {spelt(n): t for n, t in sound.tensors.items()}).changed(changes)


def ollamas_gemma(sound):
    scales = "blk.1.ffn_down_exps.scale"
    tensors = {scales: None, "blk.1.ffn_gate_inp.per_expert_scale": sound.tensors[scales]}
    tensors |= dict.fromkeys(("a.conv1d.0.weight", "mm.input_projection.weight"), STRAY)
    return sound.changed({"tokenizer.ggml.model": "llama", "tokenizer.ggml.pre": "gemma4"}, tensors)


def ollamas_nemotron(sound):
    tensors = {
        name.replace("latent_down", "latent_in").replace("latent_up", "latent_out"): tensor
        for name, tensor in sound.tensors.items()
    }
    changes = {"nemotron_h_moe.moe_latent_size": None}
    return Contents(sound.metadata, tensors).changed(changes, {"mtp.layers.0.enorm.weight": STRAY})


@pytest.mark.parametrize(
    ("name", "rewritten", "rule"),
    [
        ("qwen3.5-moe", ollamas_qwen, "gpt-2"),
        ("gpt-oss", ollamas_gpt_oss, "gpt-4o"),
        ("gemma-4-moe", ollamas_gemma, "gemma4"),
        ("nemotron-latent", ollamas_nemotron, "gpt-2"),
    ],
)
def test_ollamas_files_are_the_same_models(name, rewritten, rule, apps):
    blob = apps.ollama("theirs/1b", rewritten(fixture(name).changed(byte_tokenizer())))
    assert read_architecture(blob) == read_architecture(FIXTURES / f"{name}.gguf")
    assert same_weights(weights_in(blob), weights_in(FIXTURES / f"{name}.gguf"))
    assert GgufVocabulary(open_gguf(blob).header.metadata).rule is PRE_TOKENIZERS[rule]
    assert localmla_here("list", "--json").json()["held"][0]["problem"] is None


def test_early_files_of_qwen3_next_group_the_rows_by_key_head(tmp_path):
    whole = weights_in(FIXTURES / "qwen3-next.gguf", to_convert=True)
    [grouped] = [weights for entry, weights in whole.items() if entry.name.endswith("qkvz")]
    tensors = dict.fromkeys(("blk.0.attn_qkv.weight", "blk.0.attn_gate.weight"))
    tensors["blk.0.ssm_in.weight"] = Raw.of(grouped)
    path = fixture("qwen3-next").changed(tensors=tensors).write(tmp_path / "early.gguf")
    assert read_architecture(path).layers[0].mixer.fused_qkvz
    assert same_weights(weights_in(path, to_convert=True), whole)


def test_rows_that_pad_inklings_vocabulary_are_left_out(tmp_path):
    padded = fixture("inkling").changed({"inkling2_loop.vocab_size_unpadded": 21})
    whole = {entry.name: w for entry, w in weights_in(FIXTURES / "inkling.gguf").items()}
    cropped = {e.name: w for e, w in weights_in(padded.write(tmp_path / "model.gguf")).items()}
    for name in ("model.embed_tokens", "lm_head"):
        assert torch.equal(cropped[name], whole[name][:21])


def test_gpt_oss_does_not_round_yarn_unless_its_file_says_so(tmp_path):
    silent = fixture("gpt-oss").changed({"gpt-oss.rope.scaling.yarn_truncate": None})
    paths = FIXTURES / "gpt-oss.gguf", silent.write(tmp_path / "early.gguf")
    assert [read_architecture(path).ropes[0].scaling.truncate for path in paths] == [True, False]


@pytest.mark.parametrize(
    "name", ["qwen3.5-moe", "qwen3-next", "gemma-4-moe", "gpt-oss", "inkling", "nemotron"]
)
def test_the_original_serves_as_a_base(name, tmp_path):
    base, file = write_folder(tmp_path, CASES[name].config), FIXTURES / f"{name}.gguf"
    assert Checkpoint(file, base=base).architecture == Checkpoint(file).architecture


@pytest.mark.parametrize(
    ("name", "metadata", "tensors", "words"),
    [
        ("gemma-4", {"gemma4.attention.shared_kv_layers": 1}, {}, "their own keys"),
        ("gemma-4", {"gemma4.embedding_length_per_layer_input": 256}, {}, "for each layer"),
        ("gemma-4", {}, {"rope_freqs.weight": Raw.of(torch.full((16,), 2))}, "rope is stretched"),
        ("qwen3.5", {}, {"blk.0.ssm_a": Raw.of(torch.ones(6))}, "make the state grow"),
    ],
)
def test_what_cannot_run_is_named(name, metadata, tensors, words, tmp_path):
    with pytest.raises(ModelError, match=words):
        weights_in(fixture(name).changed(metadata, tensors).write(tmp_path / "model.gguf"))
