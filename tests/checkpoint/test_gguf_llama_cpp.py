"""Files that llama.cpp's tools wrote, against what llama.cpp makes of them."""

import json

import numpy as np
import pytest
import torch

from localmla.checkpoint.families import FAMILIES
from localmla.checkpoint.gguf.families import GGUF_FAMILIES
from localmla.checkpoint.gguf.file import open_gguf
from localmla.checkpoint.gguf.types import ELEMENTS_BY_NUMBER, type_name
from localmla.checkpoint.reader import Checkpoint
from localmla.doctor.lockstep import operation_errors
from localmla.engine.options import Options
from localmla.engine.startup import cpu_kernels, start_engine
from localmla.reporting import Reporter
from tests.support.compare import typical_error, worst_row_error
from tests.support.expanded import Expanded
from tests.support.gguf_cases import CASES, FIXTURES, TOKENS, exact_digest
from tests.support.gguf_files import Raw, random_model

HYBRIDS = ("qwen3.5", "qwen3-next", "qwen4")
# These pass on more of the activations' rounding: by norms of 16 channels, and by seven visits.
BOUNDS = {"qwen3.5-moe": 0.05, "qwen3-next": 0.05, "inkling": 0.1}
TYPES = json.loads((FIXTURES / "blocks.json").read_text())


def engine_of(source):
    return start_engine(source, Options("cpu", 1, context=256), Reporter())


def test_every_family_has_a_row_and_a_case():
    assert {name for row in GGUF_FAMILIES.values() for name in row.families} == set(FAMILIES)
    converted = {
        FAMILIES[c.config["model_type"].removesuffix("_text")].model_class for c in CASES.values()
    }
    unknown = {"Qwen4MoeForCausalLM"}  # to the converter
    assert converted == {family.model_class for family in FAMILIES.values()} - unknown


@pytest.mark.parametrize("name", CASES)
def test_logits(name):
    """With the weights in float32 to see the maths, and as they are stored to see the kernels."""
    checkpoint = Checkpoint(FIXTURES / f"{name}.gguf")
    expected = torch.from_numpy(np.load(FIXTURES / f"{name}.npy"))
    assert worst_row_error(engine_of(Expanded(checkpoint)).logits(TOKENS), expected) < 1e-4
    engine, bound = engine_of(checkpoint), BOUNDS.get(name, 0.03)
    assert typical_error(engine.logits(TOKENS), expected) < bound
    assert typical_error(engine.logits(TOKENS, prompt_tokens=1), expected) < bound
    assert (
        len(checkpoint.mtp_layers) == name.startswith(("glm", "nemotron-latent", *HYBRIDS))
        and not checkpoint.notices
    )


@pytest.mark.parametrize("name", BOUNDS)
def test_a_wider_bound_hides_no_fault(name):
    """Each kernel gets the input of its reference, which rounds alike, so no error adds up."""
    errors = operation_errors(Checkpoint(FIXTURES / f"{name}.gguf"), cpu_kernels(1), TOKENS, 30)
    assert len(errors) >= 8 and max(errors.values()) < 2e-3, errors


def test_the_cases_have_each_layout():
    headers = [open_gguf(FIXTURES / f"{name}.gguf").header for name in CASES]
    names = {name.split(".", 2)[-1] for header in headers for name in header.tensors}
    assert names >= {"attn_qkv.weight", "attn_qkv.bias", "ffn_gate_up_exps.weight"}
    assert names >= {"attn_k_b.weight", "attn_kv_b.weight", "attn_q.scale", "ffn_up_exps.scale"}
    assert names >= {"attn_qkv_gate.weight", "ssm_beta_alpha.weight", "ssm_ba.weight"}
    types = {tensor.type_name for header in headers for tensor in header.tensors.values()}
    assert types == {"F32", "F16", "BF16", "Q8_0", "F8_E4M3", "NVFP4", "MXFP4", "I32"}


def test_the_types_are_those_of_libggml():
    theirs = {facts["number"]: name.upper() for name, facts in TYPES.items()} | {
        0: "F32",
        26: "I32",
    }
    assert theirs == {number: type_name(number) for number in ELEMENTS_BY_NUMBER}


@pytest.mark.parametrize("name", TYPES)
def test_a_type_is_decoded_exactly_as_by_libggml(name, tmp_path):
    octets, number = np.load(FIXTURES / "blocks.npz")[name].tobytes(), TYPES[name]["number"]
    keys = Raw((64, 256), number, octets * 8)
    contents = random_model().changed(tensors={"blk.0.attn_k.weight": keys})
    checkpoint = Checkpoint(contents.write(tmp_path / "model.gguf"))
    matrix = checkpoint.matrix(checkpoint.inventory.mixer(0)["k_proj"])
    assert matrix.format.element == ELEMENTS_BY_NUMBER[number]
    assert exact_digest(matrix.expand()[:8].numpy()) == TYPES[name]["sha256"]
    row_factors = 4 * 64 * (name in ("nvfp4", "f8_e4m3"))
    assert matrix.format.stored_bytes(64, 256) == len(keys.octets) + row_factors
