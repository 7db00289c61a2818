"""Every kernel compiles for every kind of card, within its shared memory. No GPU is needed.

Desktop cards are also checked with each other Triton that a user's install may bring.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock

import localmla
from localmla.formats.blocks import BLOCKS
from localmla.sizes import KIB
from tests.support.cli import environment
from tests.support.pins import ROOT, pinned_versions

triton = pytest.importorskip("triton")
SOURCES = (Path(localmla.__file__).parent / "engine/kernels/gpu").glob("*.py")
EVERY_KERNEL = {
    name for path in SOURCES for name in re.findall(r"@kernel\ndef (\w+)", path.read_text())
}
# Each card's models launch every kernel between them, save those in RARE and of the families.
# GLM and Qwen3 have the widest tiles, which matter most on a desktop card.
MODELS = {
    80: ["v2-lite nf4 spill", "granite"],
    86: [
        "glm-4.7-flash spill",
        "qwen3-30b-a3b fp8-cache",
        "minicpm3 fp8 fp8-cache",
        "v3 none",
        "minimax-m2",
    ],
    89: ["v2-lite fp8 spill", "glm-4.5-air"],
    90: ["glm-4.7-flash gptq spill", "qwen3-30b-a3b fp8-cache biases", "v2-lite q4_k_m"],
    120: ["glm-4.7-flash mixed spill mtp", "mixtral w8a8"],
}
# By the one card that launches them: for act-order GPTQ, an output projection's bias, MLA from a
# GGUF file, and mixed formats.
RARE = {"_sort_columns": 90, "_add_bias": 90, "_join_kv_up": 90, "_gemv_side_by_side": 120}
# These have mixers or norms of their own, whose kernels are named below.
FAMILIES = "qwen3.6-35b-a3b,gpt-oss-20b,gemma-4-26b-a4b,inkling-2-mini,nemotron-3-nano"
OF_FAMILIES = {
    *("_step_states", "_convolve", "_solve_runs", "_scan_runs", "_norm_and_gate"),
    *("_add_normed", "_cap", "_prepare_relative", "_convolve_rows", "_convolve_prompt"),
    *("_mix_sums", "_mix_and_lower", "_lower_messages", "_blend_messages"),
}
SPARSE_FAMILIES = "qwen3.8-flash-next,glm-5.2,v4-flash,glm-5.3-flash"
OF_SPARSE_FAMILIES = {
    *("_keep_inputs", "_compress", "_rotate_heads", "_score_keys", "_keep_best"),
    *("_attend_listed", "_merge_listed", "_raise_values", "_repeat", "_normalize_streams"),
    *("_activate_low_rank", "_mean_of_gated", "_join_streams", "_gate_ngrams", "_add_silu"),
    *("_project_streams", "_project_one_row", "_weigh_streams"),
    *("_solve_channel_runs", "_scan_channel_runs"),
}
# A whole model takes 40 s to compile, so CI leaves out the products of a card's later ones.
LATER_EXTRAS = [] if os.environ.get("LOCALMLA_TEST_ALL_KERNELS") else ["attention"]
DESKTOP_CARDS = (86, 89, 120)
CASES = [(triton.__version__, capability) for capability in MODELS] + [
    (version, capability)
    for version in sorted(pinned_versions("triton") - {triton.__version__})
    for capability in DESKTOP_CARDS
]
# They take 40 s on each, so CI has only a desktop card with the oldest Triton.
FAMILY_CASES = [min(case for case in CASES if case[1] in DESKTOP_CARDS)] if LATER_EXTRAS else CASES


def search_path_for(triton_version):
    """A PYTHONPATH that leads to this Triton. One that is not installed is fetched into build/."""
    folders = [os.environ.get("PYTHONPATH", "")]
    if triton_version != triton.__version__:
        folders.insert(0, folder := ROOT / f"build/triton-{triton_version}")
        with FileLock(f"{folder}.lock"):
            if not folder.exists():
                pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--upgrade"]
                partial = Path(f"{folder}.partial")
                subprocess.check_call([*pip, "--target", partial, f"triton=={triton_version}"])
                partial.rename(folder)
    return os.pathsep.join(map(str, filter(None, folders)))


def kernels_that_fit(triton_version, capability, model, cache):
    """The names of all that the model launches."""
    variables = environment(TRITON_CACHE_DIR=str(cache), PYTHONPATH=search_path_for(triton_version))
    program = [sys.executable, "-m", "tests.kernels.compile_for", str(capability), *model]
    report = json.loads(subprocess.check_output(program, env=variables))
    assert report["triton"] == triton_version
    assert not [k for k in report["kernels"] if k["shared_bytes"] > report["limit"]], model
    return {kernel["name"] for kernel in report["kernels"]}


@pytest.mark.parametrize(("triton_version", "capability"), CASES)
def test_all_kernels_fit(triton_version, capability, tmp_path):
    first, *later = MODELS[capability]
    models = [first, *(word for model in later for word in ("+", model, *LATER_EXTRAS))]
    compiled = kernels_that_fit(triton_version, capability, models, tmp_path)
    elsewhere = {name for name, card in RARE.items() if card != capability}
    assert EVERY_KERNEL - compiled == OF_FAMILIES | OF_SPARSE_FAMILIES | elsewhere


@pytest.mark.parametrize(("triton_version", "capability"), FAMILY_CASES)
def test_each_familys_own_kernels_fit(triton_version, capability, tmp_path):
    models = [FAMILIES, *(LATER_EXTRAS and [*LATER_EXTRAS, "two-steps"])]
    assert kernels_that_fit(triton_version, capability, models, tmp_path) >= OF_FAMILIES


@pytest.mark.skipif(bool(LATER_EXTRAS), reason="it takes 50 s: set LOCALMLA_TEST_ALL_KERNELS")
@pytest.mark.parametrize(("triton_version", "capability"), CASES)
def test_the_sparse_families_kernels_fit(triton_version, capability, tmp_path):
    models = [SPARSE_FAMILIES, "attention", "two-steps"]
    assert kernels_that_fit(triton_version, capability, models, tmp_path) >= OF_SPARSE_FAMILIES


@pytest.mark.parametrize("triton_version", sorted({triton.__version__, *pinned_versions("triton")}))
def test_every_ggml_type_compiles_with_coalesced_loads(triton_version, tmp_path):
    variables = environment(
        TRITON_CACHE_DIR=str(tmp_path), PYTHONPATH=search_path_for(triton_version)
    )
    program = [sys.executable, "-m", "tests.kernels.compile_blocks"]
    needs = json.loads(subprocess.check_output(program, env=variables))
    assert set(needs["decode"]) == {*BLOCKS, "int4"}
    # More would mean that weights pass through shared memory, on the way to another layout.
    assert max(needs["decode"].values()) <= 2 * KIB
    assert max(needs["prefill"].values()) <= 99 * KIB
