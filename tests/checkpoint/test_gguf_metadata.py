"""From a GGUF file's header to an architecture, for today's files and for earlier ones."""

import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from localmla.checkpoint.config import parse_architecture
from localmla.checkpoint.gguf.config import gguf_config
from localmla.checkpoint.gguf.file import open_gguf
from localmla.checkpoint.reader import Checkpoint
from localmla.checkpoint.sources import kind_of, read_architecture, read_config
from tests.support import sources
from tests.support.gguf_cases import CASES, FIXTURES
from tests.support.gguf_files import Contents, Raw, random_model

_VALUES = st.booleans(), st.integers(0, 2**32 - 1), st.text(max_size=40), st.floats(0, 8, width=16)


def fixture(name):
    return Contents.read(FIXTURES / f"{name}.gguf")


def weights_in(path, **options):
    checkpoint = Checkpoint(path, **options)
    return {entry: checkpoint.matrix(entry).expand() for entry in checkpoint.inventory}


def same_weights(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[e], second[e]) for e in first)


@settings(max_examples=25)
@given(st.dictionaries(st.text(max_size=9), st.one_of(st.lists(v) for v in _VALUES), max_size=4))
def test_lists_are_read_as_written(tmp_path_factory, lists):
    lists["long"] = [f"token {number}" for number in range(9000)]  # past the first read
    path = Contents(lists, {}).write(tmp_path_factory.mktemp("lists") / "blob")
    metadata = open_gguf(path).header.metadata
    for key, items in lists.items():
        is_text = items and isinstance(items[0], str)
        read = [s.decode() for s in metadata.byte_strings(key)] if is_text else metadata.array(key)
        assert read == items and metadata.values.get(key) == (None if key == "long" else items)


def test_the_header_needs_neither_torch_nor_numpy():
    script = (
        "import pathlib, sys\n"
        "from localmla.checkpoint.gguf.file import open_gguf\n"
        "from localmla.checkpoint.gguf.shape import gguf_shape\n"
        "gguf_shape(open_gguf(pathlib.Path(sys.argv[1])).header)\n"
        "assert not {'torch', 'numpy', 'gguf'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, FIXTURES / "deepseek-v3.gguf"], check=True)


@pytest.mark.parametrize("name", sorted(set(CASES) - {"llama-factors"}))
def test_the_architecture_is_the_originals(name, tmp_path):
    """GLM-4.7-Flash is known by its tokenizer, which the fixtures lack."""
    tokenizer = {"tokenizer.ggml.pre": "glm4" if name.startswith("glm") else None}
    config = read_config(fixture(name).changed(tokenizer).write(tmp_path / "blob"))
    if name == "minicpm3":
        scaling = config.values["rope_scaling"]
        scaling["short_factor"] = [round(factor, 6) for factor in scaling["short_factor"]]
    assert parse_architecture(config) == sources.inventory_of(CASES[name].config).architecture


def test_early_files_of_deepseek(tmp_path):
    """They have `kv_b_proj` whole, and other meanings for the keys' and values' lengths."""
    new, whole = fixture("kimi-k2"), weights_in(FIXTURES / "kimi-k2.gguf", to_convert=True)
    lengths = {
        "key_length": 40,
        "value_length": 16,
        "key_length_mla": None,
        "value_length_mla": None,
    }
    metadata = {f"deepseek2.attention.{key}": value for key, value in lengths.items()}
    kv_ups = [weights for entry, weights in whole.items() if "kv_b_proj" in entry.name]
    both = {f"blk.{n}.attn_kv_b.weight": Raw.of(w, "bfloat16") for n, w in enumerate(kv_ups)}
    halves = dict.fromkeys(name for name in new.tensors if "_k_b." in name or "_v_b." in name)
    for number, tensors in enumerate((both | halves, both)):
        path = new.changed(metadata, tensors).write(tmp_path / f"{number}.gguf")
        assert not read_architecture(path).layers[0].mixer.split_kv_up
        assert same_weights(weights_in(path), whole)
    assert read_architecture(FIXTURES / "kimi-k2.gguf").layers[0].mixer.split_kv_up


def test_keys_that_early_files_lack(tmp_path):
    def mixture(name, **changes):
        contents = fixture(name).changed({f"deepseek2.{k}": v for k, v in changes.items()})
        config = gguf_config(open_gguf(contents.write(tmp_path / name)).header)
        return parse_architecture(config).mixture

    assert mixture("glm-4.7-flash", expert_gating_func=None).sigmoid
    assert not mixture("deepseek-v2", expert_gating_func=None).sigmoid
    no_groups = {"expert_group_count": None, "expert_group_used_count": None, "block_count": 61}
    v3, kimi = (mixture("deepseek-v3", **no_groups, expert_count=n) for n in (256, 384))
    assert (v3.groups, v3.kept_groups, kimi.groups) == (8, 4, 1)


def test_early_files_of_mixtral(tmp_path):
    """They have a tensor for each expert, another key for rope's stretch, and no `vocab_size`."""
    new, tensors = fixture("mixtral"), {}
    for name, (shape, type, octets) in new.tensors.items():
        if "_exps" in name:
            step, tensors[name] = len(octets) // shape[0], None
            for n in range(shape[0]):
                own = octets[n * step : (n + 1) * step]
                tensors[name.replace("_exps", f".{n}")] = Raw(shape[1:], type, own)
    gone = dict.fromkeys(
        f"llama.{k}" for k in ("rope.scaling.type", "rope.scaling.factor", "vocab_size")
    )
    path = new.changed({**gone, "llama.rope.scale_linear": 2.0}, tensors).write(tmp_path / "old")
    assert read_architecture(path) == read_architecture(FIXTURES / "mixtral.gguf")
    assert same_weights(weights_in(path), weights_in(FIXTURES / "mixtral.gguf"))


def test_a_window_and_sizes_for_each_layer(tmp_path):
    keys = {"llama.attention.sliding_window": 16, "llama.attention.head_count_kv": [2, 2]}
    architecture = read_architecture(fixture("mixtral").changed(keys).write(tmp_path / "blob"))
    assert {(layer.mixer.window, layer.mixer.kv_heads) for layer in architecture.layers} == {
        (16, 2)
    }


@pytest.mark.parametrize("gone", ["nextn.shared_head_norm", ""])
def test_an_mtp_layer_may_lack_its_norm_or_be_left_out(gone, tmp_path):
    contents = fixture("glm-4.5")
    tensors = dict.fromkeys(name for name in contents.tensors if name.startswith(f"blk.2.{gone}"))
    checkpoint = Checkpoint(contents.changed(tensors=tensors).write(tmp_path / "blob"))
    assert len(checkpoint.architecture.layers) == 2 and len(checkpoint.mtp_layers) == bool(gone)
    if gone:
        own = checkpoint.vector(checkpoint.inventory.mtp_parts(2)["shared_head.norm"])
        assert torch.equal(own, checkpoint.vector(checkpoint.inventory.final_norm))


def test_a_model_is_found_by_any_part_or_by_its_folder(tmp_path):
    contents = random_model(width=64)
    whole = weights_in(contents.write(tmp_path / "sha256-0a1b"))
    contents.write(tmp_path / "model.gguf", parts=3)
    Contents({"general.architecture": "clip"}, {}).write(tmp_path / "mmproj-F16.gguf")
    for path in (tmp_path, tmp_path / "model-00003-of-00003.gguf"):
        assert same_weights(weights_in(path), whole)
    for name in ("config.json", "gptq_model-4bit-128g.safetensors"):
        (tmp_path / name).touch()
    assert kind_of(tmp_path) == "model"
