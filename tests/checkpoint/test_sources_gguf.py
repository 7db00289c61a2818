"""GGUF files that llama.cpp's tools wrote, against the weights that they were made from."""

import functools
import shutil

import gguf
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from localmla.checkpoint import opening
from localmla.checkpoint.sources import kind_of
from localmla.errors import LocalmlaError, ModelError
from localmla.formats.format import Format
from tests.support.compare import error
from tests.support.sources import FIXTURES, GGUF_MODELS, entries_of, read_all, weights_of
from tests.support.tiny import write_json

open_source = functools.partial(opening.open_source, to_convert=True)
PARTS = sorted(FIXTURES.glob("granite-bf16-*"))


def base_of(shape, folder, **changes):
    write_json(folder / "config.json", {**GGUF_MODELS[shape], **changes})
    return folder


def worst_error(checkpoint, shape):
    weights = read_all(checkpoint)
    return max(error(weights[e], weights_of(e)) for e in entries_of(GGUF_MODELS[shape]))


@pytest.mark.parametrize("shape", GGUF_MODELS)
def test_every_family(shape, tmp_path):
    checkpoint = open_source(FIXTURES / f"{shape}.gguf", base_of(shape, tmp_path))
    assert worst_error(checkpoint, shape) < 0.01
    assert len(checkpoint.mtp_layers) == shape.startswith("glm")
    matrices = [e for e in checkpoint.inventory if e.role not in ("vector", "router")]
    lost = {e.name.split(".")[-1] for e in matrices if not checkpoint.keeps_values(e)}
    transposed = shape in ("v2-lite", "v3", "glm-4.7-flash")
    assert (
        lost == ({"kv_b_proj"} if transposed else set()) and len(checkpoint.notices) == transposed
    )


def test_q4_0_and_q8_0_keep_their_values(tmp_path):
    path = FIXTURES / "mixtral-q4_0.gguf"
    checkpoint = open_source(path, base_of("mixtral", tmp_path))
    theirs = {t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(path).tensors}
    expert, head = checkpoint.inventory.experts(0)[1].up, checkpoint.inventory.head
    assert np.array_equal(checkpoint.matrix(expert).expand(), theirs["blk.0.ffn_up_exps.weight"][1])
    assert np.array_equal(checkpoint.matrix(head).expand(), theirs["output.weight"])
    assert checkpoint.format(expert) == Format("int4", 32, "float16")
    assert checkpoint.format(head) == Format("int8", 32, "float16")
    assert worst_error(checkpoint, "mixtral") < 0.12 and not checkpoint.notices


def test_other_types_are_expanded_with_a_notice(tmp_path):
    checkpoint = open_source(FIXTURES / "mixtral-q4_k_m.gguf", base_of("mixtral", tmp_path))
    assert worst_error(checkpoint, "mixtral") < 0.06
    assert not checkpoint.keeps_values(checkpoint.inventory.experts(0)[0].up)
    assert "Q5_0 weights" in checkpoint.notices[0] and "quantized again" in checkpoint.notices[0]


def test_split_files(tmp_path):
    base, copies = base_of("granite", tmp_path), [shutil.copy(p, tmp_path) for p in PARTS]
    for path in (tmp_path, PARTS[0], PARTS[2]):
        assert kind_of(path) == "gguf" and worst_error(open_source(path, base), "granite") < 0.004
    shutil.move(copies[1], tmp_path / "other.GGUF")
    with pytest.raises(LocalmlaError, match=r"several.*00001-of-00003.gguf, other.GGUF"):
        open_source(tmp_path, base)
    with pytest.raises(ModelError, match=r"00002-of-00003.gguf is missing"):
        open_source(tmp_path / PARTS[0].name, base)
    with pytest.raises(ModelError, match="part 2 of 3"):
        open_source(tmp_path / "other.GGUF", base)


def test_gate_and_up_in_one_stack(tmp_path):
    tensors = {t.name: t for t in gguf.GGUFReader(FIXTURES / "v3.gguf").tensors}
    gate, up = (tensors.pop(f"blk.0.ffn_{name}_exps.weight") for name in ("gate", "up"))
    tensors["blk.0.ffn_gate_up_exps.weight"] = gate._replace(data=np.hstack([gate.data, up.data]))
    writer = gguf.GGUFWriter(tmp_path / "fused.gguf", "deepseek2")
    for name, tensor in tensors.items():
        writer.add_tensor(name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.add_token_list(list("abcdefgh"))
    writer.add_token_types([1] * 8)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    base = base_of("v3", tmp_path, num_nextn_predict_layers=1, quantization_config={"any": 1})
    checkpoint = open_source(tmp_path / "fused.gguf", base)
    assert not checkpoint.mtp_layers and "quantization_config" not in checkpoint.config
    weights = {e: checkpoint.matrix(e).expand() for e in checkpoint.inventory}
    assert max(error(weights[entry], weights_of(entry)) for entry in weights) < 0.01


@pytest.mark.parametrize(
    ("shape", "changes", "named"),
    [
        ("mixtral", {}, "deepseek_v2 or .*, not mixtral"),
        ("v2-lite", {"vocab_size": 9}, r"token_embd.weight has the shape \[8, 32\]"),
        ("v2-lite", {"num_hidden_layers": 1}, r"blk\.1\..* has no place"),
        ("v2-lite", {"num_hidden_layers": 3}, r"blk\.2\..* is missing"),
        ("v2-lite", {"rope_theta": 5e4}, "freq_base is 10000"),
        ("v2-lite", {"num_experts_per_tok": 2}, "expert_used_count is 1"),
    ],
)
def test_a_base_that_does_not_match(shape, changes, named, tmp_path):
    with pytest.raises(ModelError, match=f"{named}.*--base"):
        open_source(FIXTURES / "v2-lite.gguf", base_of(shape, tmp_path, **changes))


def test_a_head_in_the_file_is_used_though_the_base_ties_it(tmp_path):
    base = base_of("mixtral", tmp_path, tie_word_embeddings=True)
    assert worst_error(open_source(FIXTURES / "mixtral.gguf", base), "mixtral") < 0.01


@pytest.mark.parametrize("name", ["mixtral-q4_0.gguf", "mixtral-q4_k_m.gguf"])
def test_a_nan_scale(name, tmp_path):
    path = shutil.copy(FIXTURES / name, tmp_path)
    [tensor] = (t for t in gguf.GGUFReader(path, "r+").tensors if "ffn_up" in t.name)
    tensor.data[1, 3, :2] = 0xFF
    with pytest.raises(ModelError, match=r"experts.1.w3 has a NaN"):
        read_all(open_source(tmp_path / name, base_of("mixtral", tmp_path)))


@settings(max_examples=150)
@given(st.integers(0, 1900), st.binary(max_size=8))
def test_any_damage_to_the_header_is_harmless_or_refused(tmp_path_factory, place, octets):
    folder = base_of("mixtral", tmp_path_factory.mktemp("damaged"))
    whole = (FIXTURES / "mixtral-q4_0.gguf").read_bytes()
    rest = whole[place + len(octets) :] if octets else b""
    (folder / "model.gguf").write_bytes(whole[:place] + octets + rest)
    try:
        weights = read_all(open_source(folder, folder))
    except ModelError as refusal:
        assert "model.gguf" in str(refusal) or "damaged" in str(refusal)
    else:
        assert rest and all(map(torch.is_tensor, weights.values()))
