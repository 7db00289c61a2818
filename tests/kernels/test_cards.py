"""Every kernel compiles for every kind of card, within its shared memory. No GPU is needed."""

import json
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
# Between them, these have the widest tiles, and launch every kernel but one.
MODELS = [("glm-4.7-flash", "spill"), ("qwen3-30b-a3b", "fp8-cache")]
MORE_MODELS = {
    80: [("granite", "nf4")],
    86: [("minicpm3", "fp8-cache", "fp8"), ("v3", "none")],
    89: [("v2-lite", "fp8")],
    90: [("granite", "gptq")],
    120: [("mixtral", "w8a8")],
}


@pytest.mark.parametrize("capability", [80, 86, 89, 90, 120])
def test_all_kernels_fit(capability, tmp_path):
    compiled = set()
    for model in MODELS + MORE_MODELS.get(capability, []):
        program = [sys.executable, "-m", "tests.kernels.compile_for", str(capability), *model]
        variables = environment(TRITON_CACHE_DIR=str(tmp_path))
        report = json.loads(subprocess.check_output(program, env=variables))
        assert not [k for k in report["kernels"] if k["shared_bytes"] > report["limit"]], model
        compiled |= {kernel["name"] for kernel in report["kernels"]}
    assert EVERY_KERNEL - compiled == (set() if capability == 90 else {"_sort_columns"})
