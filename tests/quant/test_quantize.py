import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32
from safetensors.torch import load_file, save_file

import localmla
from localmla.checkpoint.manifest import read_manifest
from localmla.checkpoint.reader import Checkpoint
from localmla.errors import ModelError, ResourceError
from localmla.files import sha256
from localmla.formats.format import Format
from localmla.quant.rounding import quantize
from localmla.reporting import Reporter
from localmla.store.install import quantize_into
from localmla.store.making import Order
from tests.support.compare import error, typical_error
from tests.support.tiny import change_json, logits_of, tiny, write_model

INT4, INT8 = Format("int4", 32), Format("int8", 64)
TOKENS = list(range(3, 250, 5))
FORMAT_1 = Path(__file__).parents[1] / "fixtures/format-1"


def quantized(source, name="int4"):
    quantize_into(Order(source), source.parent / name, Reporter(), print)
    return source.parent / name


def logits(folder):
    with localmla.load(folder, device="cpu") as model:
        return model.logits(TOKENS)


def test_the_search_beats_plain_rounding():
    weights = torch.randn(300, 1408)
    groups = weights.view(-1, 32)
    peak = groups.gather(1, groups.abs().argmax(1, keepdim=True)) / -8
    plain = ((groups / peak).round().clamp(-8, 7) * peak).view_as(weights)
    assert error(quantize(weights, INT4).expand(), weights) < 0.97 * error(plain, weights)
    assert error(quantize(weights, INT8).expand(), weights) < 0.007


@pytest.mark.parametrize("format", [INT4, INT8])
@pytest.mark.parametrize("size", [0.0, 1e-30, 1e30])
def test_groups_of_any_size(format, size):
    weights = torch.randn(2, 10944)
    weights[0] *= size
    expanded = quantize(weights, format).expand()
    assert ((expanded - weights).abs().amax(1) <= 0.2 * weights.abs().amax(1)).all()


@pytest.mark.parametrize("format", [INT4, INT8])
def test_compressed_tensors_unpacks_the_same_weights(format):
    matrix = quantize(torch.randn(5, 192), format)
    levels = unpack_from_int32(matrix.codes, format.bits, torch.Size([5, 192]))
    assert torch.equal(
        levels * matrix.scales.float().repeat_interleave(format.group, 1), matrix.expand()
    )


@pytest.mark.parametrize(
    "shape", ["v2-lite", "v3", "minicpm3", "mixtral", "granite", "qwen3-30b-a3b"]
)
def test_a_quantized_model_stays_near_its_original(shape, tmp_path):
    reference = write_model(tmp_path / "source", tiny(shape), torch.bfloat16)
    out = quantized(tmp_path / "source")
    assert typical_error(logits(out), logits_of(reference, TOKENS)) < 0.2
    checkpoint = Checkpoint(out)
    formats = {(e.role, checkpoint.format(e).element) for e in checkpoint.inventory}
    four_bit = "mlp" if shape == "minicpm3" else "expert"
    assert {role for role, element in formats if element == "int4"} == {four_bit}
    assert {role for role, element in formats if "float" in element} <= {
        "vector",
        "router",
        "embedding",
    }


@pytest.mark.parametrize("shape", ["v2-lite", "qwen3-30b-a3b"])
def test_transformers_opens_the_folder(shape, tmp_path):
    write_model(tmp_path / "source", tiny(shape), torch.bfloat16)
    out = quantized(tmp_path / "source")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(out, dtype=torch.bfloat16)
    assert typical_error(logits(out), logits_of(theirs, TOKENS)) < 0.05


def test_quantizing_twice_changes_nothing(tiny_chat):
    once = quantized(tiny_chat)
    assert read_manifest(quantized(once, "again")) == read_manifest(once)


def test_prediction_layers_are_kept_without_their_copies(tmp_path):
    source = tmp_path / "source"
    write_model(source, tiny("v3", num_hidden_layers=4), torch.bfloat16)
    change_json(source / "config.json", num_hidden_layers=3)
    tensors = load_file(source / "model.safetensors")
    extras = {
        "eh_proj": torch.randn(64, 128),
        "embed_tokens": tensors["model.embed_tokens.weight"].clone(),
        "shared_head.head": torch.randn(261, 64),
        **{norm: torch.rand(64) for norm in ("enorm", "hnorm", "shared_head.norm")},
    }
    tensors.update({f"model.layers.3.{name}.weight": t.bfloat16() for name, t in extras.items()})
    save_file(tensors, source / "new")
    (source / "new").replace(source / "model.safetensors")
    checkpoint = Checkpoint(quantized(source))
    assert checkpoint.mtp_layers == range(3, 4)
    assert [entry in checkpoint for entry in checkpoint.inventory.mtp_tables(3)] == [
        False,
        True,
    ]
    assert logits(checkpoint.folder).isfinite().all()


def test_a_nan_weight_is_named_and_leaves_nothing_behind(tiny_chat):
    tensors = load_file(tiny_chat / "model.safetensors")
    tensors["model.layers.2.self_attn.o_proj.weight"][3, 4] = torch.nan
    save_file(tensors, tiny_chat / "new")
    (tiny_chat / "new").replace(tiny_chat / "model.safetensors")
    with pytest.raises(ModelError, match=r"layers\.2\.self_attn\.o_proj"):
        quantized(tiny_chat)
    assert list(tiny_chat.parent.iterdir()) == [tiny_chat]
    with pytest.raises(ModelError, match="NaN"):
        logits(tiny_chat)


def test_space_is_checked_first(tiny_chat, monkeypatch):
    usage = shutil.disk_usage(tiny_chat)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(ResourceError, match="Free some space"):
        quantized(tiny_chat)


def test_format_1_keeps_opening():
    """The fixture was written by the first release, and must never be written again."""
    manifest = read_manifest(FORMAT_1)
    assert all(sha256(FORMAT_1 / name) == digest for name, digest in manifest.sha256.items())
    expected = torch.tensor(json.loads(FORMAT_1.with_suffix(".json").read_text()))
    assert typical_error(logits(FORMAT_1)[:, :8], expected) < 0.03
    with localmla.load(FORMAT_1, device="cpu") as model:
        events = list(model.chat([{"role": "user", "content": "Hi"}], max_tokens=3))
    assert events[-1].prompt_tokens == 22


def test_an_empty_folder_is_filled_and_not_replaced(tiny_chat):
    (out := tiny_chat.parent / "mounted").mkdir()
    (out / ".partial").mkdir()  # as a killed run leaves it
    before = out.stat().st_ino
    names = {path.name for path in quantized(tiny_chat, "mounted").iterdir()}
    assert out.stat().st_ino == before and names == {*read_manifest(out).sha256, "localmla.json"}
