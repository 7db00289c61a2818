"""Damaged and odd models run, or are refused. scripts/sanitize.py watches their every access.

Each model must run before it is damaged, so refusing everything does not pass.
"""

import json
import os
import shutil
import subprocess
import sys
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

import localmla
from localmla.checkpoint.reader import Checkpoint
from localmla.doctor.lockstep import operation_errors
from localmla.engine.kernels.cpu.backend import CpuKernels, instruction_sets
from localmla.errors import LocalmlaError
from tests.faults.support import EVERY_FORMAT, add_tokenizer, flip, mutated, seeded, worked
from tests.support.cli import localmla_here
from tests.support.compare import error
from tests.support.published import SHAPES
from tests.support.sources import (
    CASES,
    FIXTURES,
    GGUF_MODELS,
    PACKED_MODEL,
    fixture_tensors,
    micro,
    write_folder,
)
from tests.support.tiny import tiny

_SIZES = (
    *("hidden_size", "intermediate_size", "moe_intermediate_size", "vocab_size"),
    *("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "v_head_dim"),
)
# Families whose layers differ, with the settings that their kernels take on trust.
_DELTA = (
    *("linear_key_head_dim", "linear_value_head_dim", "linear_conv_kernel_dim"),
    *("linear_num_key_heads", "linear_num_value_heads", "shared_expert_intermediate_size"),
)
_MAMBA = "mamba_head_dim", "ssm_state_size", "moe_latent_size"
_HYBRIDS = {
    "qwen3.6-35b-a3b": _DELTA,
    "qwen3-coder-next": _DELTA,
    "gpt-oss-20b": ("num_local_experts", "num_attention_heads", "intermediate_size"),
    "gemma-4-26b-a4b": ("global_head_dim", "num_global_key_value_heads", "num_experts"),
    "inkling-2-mini": ("d_rel", "rel_extent", "sconv_kernel_size", "swa_num_key_value_heads"),
    "nemotron-3-super": (*_MAMBA, "mamba_num_heads", "n_groups", "conv_kernel"),
}
# With another size, these may be a sound matrix in another of the config's schemes.
_SHAPES_TELL_THE_SCHEME = ("weight_scale", "weight_packed", "scale", "scales", "qweight", "absmax")


def exercise(folder, random):
    """Runs a short prompt, a long one and some decode steps, which take different kernels."""
    options = {"kv_cache": random.choice(["auto", "fp8"]), "threads": random.randint(1, 2)}
    with (
        mock.patch.dict(os.environ, LOCALMLA_INSTRUCTION_SET=random.choice(instruction_sets())),
        localmla.load(folder, device="cpu", context=192, **options) as model,
    ):
        for count in (random.choice([2, 4, 8]), 130):
            assert len(model.logits([0] * count)) == count
        if (folder / "tokenizer.json").exists():
            knobs = {"temperature": 1, "top_k": 5, "top_p": 0.9, "repetition_penalty": 2}
            list(model.chat([{"role": "user", "content": "Hi"}], max_tokens=3, seed=0, **knobs))


def first_logits(folder):
    with localmla.load(folder, device="cpu", context=192, threads=1) as model:
        return torch.as_tensor(model.logits([0, 1, 2]))


def refused(folder, random):
    try:
        exercise(folder, random)
    except LocalmlaError:
        return True
    return False


def any_model(folder, random):
    if random.random() < 0.3:
        return shutil.copytree(EVERY_FORMAT, folder)
    if random.random() < 0.5:
        config = micro(random.choice(sorted(SHAPES)), vocab_size=261)
        return add_tokenizer(write_folder(folder, config))
    case = random.choice(sorted(CASES))
    config = {**PACKED_MODEL, "quantization_config": CASES[case]["config"]}
    return write_folder(folder, config, fixture_tensors(case))


def spoiled(tensor, random):
    octets = tensor.flatten().view(torch.uint8).clone()
    match random.randrange(4):
        case 0:
            octets.random_(generator=torch.Generator().manual_seed(random.getrandbits(32)))
        case 1:
            octets.fill_(random.choice([0, 0x7E, 0x7F, 0x80, 0xFE, 0xFF]))
        case _:
            octets[random.randrange(len(octets))] = random.choice([0x7F, 0x80, 0xFF])
    return octets.view(tensor.dtype).view(tensor.shape)


def misshapen(tensor, random):
    match random.randrange(5):
        case 0:
            return tensor.flatten()[0]
        case 1:
            return tensor[..., None]
        case 2:
            return tensor.flatten()
        case 3:
            return tensor[..., : random.randrange(tensor.shape[-1])].contiguous()
    return tensor.float().to(random.choice([torch.int8, torch.int32, torch.int64, torch.float32]))


@seeded(12)
@pytest.mark.parametrize("change", [spoiled, misshapen])
def test_tensors(change, random, tmp_path):
    [path] = any_model(tmp_path / "model", random).glob("*.safetensors")
    before, sound = first_logits(path.parent), load_file(path)
    assert before.isfinite().all()
    tensors = {name: tensor.clone() for name, tensor in sound.items()}
    shapes = {name: tensor.squeeze().shape for name, tensor in sound.items()}
    kind = random.choice(sorted({name.rpartition(".")[2] for name in tensors}))
    names = sorted(name for name in tensors if name.endswith(f".{kind}"))
    for name in random.sample(names, random.choice([1, 1, len(names)])):
        tensors[name] = change(tensors[name], random)
    save_file(tensors, path)
    resized = any(tensor.squeeze().shape != shapes[name] for name, tensor in tensors.items())
    if not refused(path.parent, random) and resized and kind not in _SHAPES_TELL_THE_SCHEME:
        # Then the tensor must be one that is never read.
        assert torch.equal(first_logits(path.parent), before)


@seeded(6)
def test_other_finite_weights_run_and_change_the_result(random, tmp_path):
    [path] = any_model(tmp_path / "model", random).glob("*.safetensors")
    before = first_logits(path.parent)
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    inventory = Checkpoint(path.parent).inventory
    name, offset = inventory.final_norm.name, inventory.gain_offset(inventory.final_norm)
    tensors[name] = -(tensors[name] + offset) - offset
    save_file(tensors, path)
    assert not refused(path.parent, random)
    assert error(first_logits(path.parent), -before) < 0.02


@seeded(20)
def test_settings(random, tmp_path):
    folder = any_model(tmp_path / "model", random)
    path = random.choice([folder / "config.json", random.choice(sorted(folder.glob("*.json")))])
    assert first_logits(folder).isfinite().all()
    path.write_text(json.dumps(mutated(json.loads(path.read_text()), random)))
    refused(folder, random)  # any other error fails the test


_INDEXED = [shape for shape, config in SHAPES.items() if any("index" in key for key in config)]


@seeded(1)
@pytest.mark.parametrize("shape", _INDEXED)
def test_indexed_models_of_sizes_that_fill_no_vector(shape, random, tmp_path):
    config, sizes = micro(shape, num_hidden_layers=2), [7, 31, 33]
    odd = "hidden_size", "q_lora_rank", "kv_lora_rank", "o_lora_rank", "hc_lowrank", "index_n_heads"
    config |= {key: random.choice(sizes) for key in (*odd, "v_head_dim") if key in config}
    config |= {"index_head_dim": 66, "linear_attn_config": {"num_heads": 3, "head_dim": 7}}
    config |= {"full_attention_interval": 2, "hidden_size": random.choice([14, 33])}
    exercise(write_folder(tmp_path / "model", config), random)


@seeded(8)
def test_sizes_that_fill_no_vector(random, tmp_path):
    config = micro(random.choice(sorted(SHAPES.keys() - set(_INDEXED))))
    sizes = [1, 2, 7, 31, 32, 32, 33, 96, 96, 160]
    config |= {key: random.choice(sizes) for key in _SIZES if config.get(key)}
    config |= {key: random.choice([2, 6, 34]) for key in ("head_dim", "qk_rope_head_dim")}
    config["partial_rotary_factor"] = 1.0  # half of such a head would be an odd number
    for key in ("rope_parameters", "rotary_dim"):
        config.pop(key, None)
    if "unpadded_vocab_size" in config:
        config["unpadded_vocab_size"] = config["vocab_size"]
    if "long_factor" in (config.get("rope_scaling") or {}):
        del config["rope_scaling"]
    folder = write_folder(tmp_path / "model", config)
    exercise(folder, random)
    scheme = random.choice(["int4", "w8a8", "fp8", "nf4"])
    localmla_here(
        "quantize", folder, "--out", tmp_path / "out", "--scheme", scheme, "--json"
    ).json()
    exercise(tmp_path / "out", random)


@seeded(2)
@pytest.mark.parametrize("shape", _HYBRIDS)
def test_hybrids_of_sizes_that_fill_no_vector(shape, random, tmp_path):
    config, sizes = tiny(shape), [1, 7, 16, 31, 33, 48]
    widths = (*_SIZES[:3], *_DELTA[:2], *_MAMBA, "shared_expert_intermediate_size")
    key_heads = random.randint(1, 3)
    odd = {key: random.choice(sizes) for key in widths} | {
        "hidden_size": random.choice(sizes[1:]),
        "head_dim": random.choice([8, 24, 40]),
        "global_head_dim": random.choice([8, 56]),
        "linear_conv_kernel_dim": random.choice([2, 3, 8]),
        "swa_head_dim": random.choice(sizes),
        "d_rel": random.choice(sizes),
        "rel_extent": random.choice(sizes),
        "sliding_window_size": random.choice(sizes),
        "sconv_kernel_size": random.choice([2, 3, 8]),
        "conv_kernel": random.choice([2, 3, 8]),
        "n_groups": key_heads,
        "mamba_num_heads": key_heads * random.randint(1, 3),
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": key_heads * random.randint(1, 3),
    }
    folder = write_folder(tmp_path, config | {key: odd[key] for key in odd.keys() & config.keys()})
    exercise(folder, random)
    kernels = CpuKernels(2, random.choice(instruction_sets()))
    errors = operation_errors(Checkpoint(folder), kernels, [1, 2, 3, 4, 5, 6, 7] * 2, 12)
    assert max(errors.values()) < 0.01, errors


@pytest.mark.parametrize("shape", _HYBRIDS)
def test_a_hybrids_sizes_must_be_those_of_its_tensors(shape, tmp_path):
    config = tiny(shape)
    folder = write_folder(tmp_path, config)
    assert first_logits(folder).isfinite().all()
    for key in _HYBRIDS[shape]:
        for size in (0, config[key] + 1, config[key] * 2, 2**31):
            (folder / "config.json").write_text(json.dumps(config | {key: size}))
            with pytest.raises(LocalmlaError):
                first_logits(folder)


@seeded(6)
def test_gguf(random, tmp_path):
    path = random.choice(sorted(set(FIXTURES.glob("*.gguf")) - set(FIXTURES.glob("*-of-*"))))
    base = write_folder(tmp_path / "base", GGUF_MODELS[path.stem.partition("-q4")[0]])
    assert worked(localmla_here("quantize", path, "--base", base, "--out", tmp_path / "sound"))
    assert first_logits(tmp_path / "sound").isfinite().all()
    data = path.read_bytes()
    for _ in range(random.choice([1, 3, 30])):
        data = flip(data, random)
    (damaged := tmp_path / "damaged.gguf").write_bytes(data)
    if worked(localmla_here("quantize", damaged, "--base", base, "--out", tmp_path / "out")):
        refused(tmp_path / "out", random)  # any other error fails the test


@pytest.mark.skipif("LOCALMLA_TEST_EXTENSION" not in os.environ, reason="for scripts/sanitize.py")
def test_the_sanitizer_would_notice():
    overrun = (
        "import tests.faults.sanitized, torch\n"
        "from localmla.engine.kernels.cpu.backend import CpuKernels\n"
        "from localmla.platform.allocation import Arena\n"
        "piece = Arena(2**20, torch.device('cpu')).take(2**13)\n"
        "CpuKernels(1).machine.read_memory(piece.data_ptr(), 2**10 + 1)"
    )
    done = subprocess.run([sys.executable, "-c", overrun], capture_output=True, text=True)
    assert done.returncode and "heap-buffer-overflow" in done.stderr
