"""Every kernel compiles for every kind of card, within its shared memory. No GPU is needed."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import localmla
from tests.support.cli import environment

pytest.importorskip("triton")
SOURCES = (Path(localmla.__file__).parent / "engine/kernels/gpu").glob("*.py")
EVERY_KERNEL = {
    name for path in SOURCES for name in re.findall(r"@kernel\ndef (\w+)", path.read_text())
}
# Each card's models launch every kernel between them, save one that only act-order GPTQ needs.
# GLM and Qwen3 have the widest tiles, which matter most on a desktop card.
MODELS = {
    80: ["v2-lite nf4 spill", "granite"],
    86: ["glm-4.7-flash spill", "qwen3-30b-a3b fp8-cache", "minicpm3 fp8 fp8-cache", "v3 none"],
    89: ["v2-lite fp8 spill", "qwen3-30b-a3b"],
    90: ["glm-4.7-flash gptq spill", "qwen3-30b-a3b fp8-cache"],
    120: ["glm-4.7-flash spill mtp", "mixtral w8a8"],
}
# A whole model takes 40 s to compile, so CI leaves out the products of a card's later ones.
LATER_EXTRAS = [] if os.environ.get("LOCALMLA_TEST_ALL_KERNELS") else ["attention"]


@pytest.mark.parametrize("capability", MODELS)
def test_all_kernels_fit(capability, tmp_path):
    compiled = set()
    first, *later = map(str.split, MODELS[capability])
    for model in [first, *(model + LATER_EXTRAS for model in later)]:
        program = [sys.executable, "-m", "tests.kernels.compile_for", str(capability), *model]
        variables = environment(TRITON_CACHE_DIR=str(tmp_path))
        report = json.loads(subprocess.check_output(program, env=variables))
        assert not [k for k in report["kernels"] if k["shared_bytes"] > report["limit"]], model
        compiled |= {kernel["name"] for kernel in report["kernels"]}
    assert EVERY_KERNEL - compiled == (set() if capability == 90 else {"_sort_columns"})
