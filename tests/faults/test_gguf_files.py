"""A GGUF file that cannot run is refused with its cause, and no damage ends in a traceback."""

import contextlib
import struct

import pytest
import torch

from localmla.checkpoint.gguf.file import open_gguf
from localmla.checkpoint.gguf.header import MAX_HEADER_BYTES, read_header
from localmla.checkpoint.gguf.shape import gguf_shape
from localmla.checkpoint.reader import Checkpoint
from localmla.engine.options import Options
from localmla.engine.startup import start_engine
from localmla.errors import LocalmlaError, ModelError
from localmla.formats.blocks import BLOCKS
from localmla.reporting import Reporter
from tests.faults.support import cut, flip, seeded
from tests.support.cli import localmla_here
from tests.support.gguf_cases import CASES, FIXTURES
from tests.support.gguf_files import Contents, Raw, random_model

MODEL = random_model(width=64)
KEYS = "blk.0.attn_k.weight"
_ODD_VALUES = (
    None,
    0,
    1,
    2,
    3,
    31,
    33,
    2**24,
    2**32 - 1,
    2**62,
    -1,
    True,
    "",
    "x",
    [],
    [1, 2],
    ["a"],
)
_ODD_VALUES += (0.0, -1.0, 1e-40, 1e38, float("nan"), float("inf"), [0] * 600)


def refusal(path):
    """`plan` reads no weight, so what it refuses is refused before anything is loaded."""
    message = localmla_here("plan", path, "--device", "cpu").refusal()
    with pytest.raises(LocalmlaError):
        Checkpoint(path)
    return " ".join(message.split())


def keys_as(**fields):
    return {KEYS: MODEL.tensors[KEYS]._replace(**fields)}


@pytest.mark.parametrize(
    ("metadata", "tensors", "named"),
    [
        ({"general.architecture": "mamba"}, {}, "architecture 'mamba', which localmla does not"),
        ({"general.architecture": None}, {}, "general.architecture is missing"),
        ({"general.architecture": "clip"}, {}, "(mmproj), not a model"),
        ({"general.type": "adapter"}, {}, "a LoRA adapter, not a model"),
        ({"general.type": "imatrix", "general.architecture": None}, {}, "(imatrix), not a model"),
        ({"general.alignment": 48}, {}, "a power of two"),
        ({"qwen3moe.pooling_type": 3}, {}, "not one for embeddings"),
        ({"qwen3moe.attention.head_count": [2, 1]}, {}, "attention.head_count is [2, 1]"),
        ({"qwen3moe.rope.scaling.type": "dynamic"}, {}, 'rope.scaling.type is "dynamic"'),
        ({"prism.hadamard.version": 1}, {}, "weights that are not rotated"),
        ({}, keys_as(type=200), "'blk.0.attn_k.weight' in the type number 200, which"),
        ({}, keys_as(type=31), "in the type Q4_0_4_4, which localmla does not support"),
        ({}, keys_as(type=12), "rows of 64 weights, which do not fill Q4_K's blocks of 256"),
        ({}, keys_as(shape=(32, 64)), "has the shape [32, 64] in place of [64, 64]"),
        ({}, keys_as(shape=(1, 1, 1, 64, 64)), "has 5 axes"),
        ({}, keys_as(shape=(2**40, 2**40)), f"has the shape [{2**40}, {2**40}]"),
        ({}, keys_as(type=0), "overlap"),
        ({}, {KEYS: None}, "blk.0.attn_k.weight is missing"),
        ({}, {"blk.0.ffn_up.bias": Raw.of([1.0])}, "blk.0.ffn_up.bias has no place"),
        ({}, {"blk.0.attn_k.scale": Raw.of([1.0, 2.0])}, "attn_k.scale has the shape [2]"),
        ({}, {"rope_freqs.weight": Raw.of([1.0, 2.0])}, "a list of 16 numbers above 0"),
        ({}, dict.fromkeys(MODEL.tensors), "no whole model"),
    ],
)
def test_the_header_shows_the_cause(metadata, tensors, named, tmp_path):
    assert named in refusal(MODEL.changed(metadata, tensors).write(tmp_path / "model"))


@pytest.mark.parametrize(
    ("offset", "named"), [(0, "overlap"), (8, "not aligned to 32"), (2**40, "is truncated")]
)
def test_offsets(offset, named, tmp_path):
    assert named in refusal(MODEL.write(tmp_path / "model", offsets={KEYS: offset}))


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (lambda whole: whole[:-40], "is truncated: it has"),
        (lambda whole: whole[:500], "is truncated: it ends inside its header"),
        (lambda whole: b"", "is truncated"),
        (lambda whole: b"<html>" + whole, "is no GGUF file"),
        (lambda whole: b"GGUF\0\0\0\3" + whole[8:], "big-endian"),
        (lambda whole: b"GGUF\1\0\0\0" + whole[8:], "version 1 of GGUF"),
        (lambda whole: whole.replace(b"blk.1.attn_k.", b"blk.0.attn_k."), "attn_k.weight' twice"),
    ],
)
def test_damaged_files(damage, named, tmp_path):
    path = MODEL.write(tmp_path / "model.gguf")
    path.write_bytes(damage(path.read_bytes()))
    assert named in refusal(path)


def test_parts(tmp_path):
    first = MODEL.write(tmp_path / "a.gguf", parts=3)
    last = first.with_name("a-00003-of-00003.gguf")
    last.write_bytes(last.read_bytes()[:-40])
    assert "a-00003-of-00003.gguf is truncated" in refusal(first)
    MODEL.changed(tensors={KEYS: None}).write(tmp_path / "b.gguf", parts=3)
    last.with_name("b-00003-of-00003.gguf").replace(last)
    assert "do not belong together" in refusal(first)
    last.unlink()
    assert "a-00003-of-00003.gguf is missing" in refusal(first)
    assert "is part 1 of 3" in refusal(first.rename(tmp_path / "renamed.gguf"))


@pytest.mark.parametrize(
    "value",
    [
        struct.pack("<IQ", 8, 2**40),
        struct.pack("<IIQ", 9, 8, 2**40),
        struct.pack("<IIQ", 9, 0, MAX_HEADER_BYTES),
        struct.pack("<IIQ", 9, 9, 1),
    ],
)
def test_a_length_is_refused_before_it_is_followed(value):
    start, asked = b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 1) + b"k" + value, []

    def fill(offset, buffer):
        asked.append(len(buffer))
        buffer[: len(start[offset:])] = start[offset:]

    with pytest.raises(ModelError, match="is damaged"):
        read_header(fill, 2**50, "far away", "a.gguf")
    assert sum(asked) <= 2**16


@pytest.mark.parametrize("element", [*BLOCKS, "fp8"])
def test_nan_scales(element, tmp_path):
    contents = random_model(lambda name: element if "attn_k" in name else "q4_0")
    sound = contents.tensors[KEYS]
    changes = {KEYS: sound._replace(octets=sound.octets[:-256] + b"\xff" * 256)}
    if element == "nvfp4":  # every byte is a finite scale to libggml
        changes = {"blk.0.attn_k.scale": Raw.of([torch.nan])}
    checkpoint = Checkpoint(contents.changed(tensors=changes).write(tmp_path / "model"))
    with pytest.raises(ModelError, match=r"layers.0.self_attn.k_proj .* a NaN"):
        checkpoint.matrix(checkpoint.inventory.mixer(0)["k_proj"])


def run_unless_refused(path):
    """Returns whether it ran. Any error but our own fails the test."""
    with contextlib.suppress(LocalmlaError):
        gguf_shape(open_gguf(path).header)
        checkpoint = Checkpoint(path)
        with contextlib.closing(
            start_engine(checkpoint, Options("cpu", 1, context=64), Reporter())
        ) as engine:
            assert engine.logits([0, 1, 2], 2).shape == (3, checkpoint.architecture.vocabulary)
        return True
    return False


@seeded(4)
def test_flipped_bits_and_cuts(random, tmp_path):
    path = FIXTURES / f"{random.choice(list(CASES))}.gguf"
    whole, end = (
        path.read_bytes(),
        min(t.span.start for t in open_gguf(path).header.tensors.values()),
    )
    assert run_unless_refused(path)
    for number in range(25):
        flipped = flip(whole[:end], random) + whole[end:] if number % 5 else flip(whole, random)
        (damaged := tmp_path / f"{number}.gguf").write_bytes(flipped)
        run_unless_refused(damaged)
        damaged.write_bytes(cut(whole[:-32], random))
        assert not run_unless_refused(damaged)


@seeded(4)
def test_odd_values_and_tensors(random, tmp_path):
    sound = Contents.read(FIXTURES / f"{random.choice(list(CASES))}.gguf")
    keys = [key for key in sound.metadata if not key.startswith(("general.", "tokenizer."))]
    for number in range(40):
        name, raw = random.choice(list(sound.tensors.items()))
        shape = tuple(random.choice([side, side, 0, 1, side // 2]) for side in raw.shape)
        other = Raw(random.choice([raw.shape, shape]), random.randrange(45), raw.octets * 4)
        changed = sound.changed(tensors={name: random.choice([other, other, None])})
        if number % 2:
            changed = sound.changed({random.choice(keys): random.choice(_ODD_VALUES)})
        run_unless_refused(changed.write(tmp_path / f"{number}.gguf"))
