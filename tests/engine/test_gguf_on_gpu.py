"""A GGUF file gives the CPU's logits on a GPU, wherever its experts are."""

import contextlib
import zlib

import pytest

from localmla.checkpoint.reader import Checkpoint
from localmla.engine.options import Options
from localmla.engine.startup import start_engine
from localmla.reporting import Reporter
from tests.support.compare import typical_error
from tests.support.engines import TEXT
from tests.support.gguf_files import random_model

MIXED = ("q4_k", "q6_k", "iq3_xxs", "q5_0", "iq2_s", "mxfp4", "q2_k")
TYPES = {
    "float16": lambda name: "float16",
    "mixed": lambda name: MIXED[zlib.crc32(name.split(".")[-1].encode()) % len(MIXED)],
}
PROMPT, TOKENS = 150, 180


def logits_on(path, device, **options):
    options = Options(device, context=256, speculate="off", keeps_history=False, **options)
    with contextlib.closing(start_engine(Checkpoint(path), options, Reporter())) as engine:
        assert ("Triton" in engine.runner.model.kernels.name) == (device == "cuda")
        return engine.logits(TEXT[:TOKENS], PROMPT)


@pytest.mark.gpu
@pytest.mark.parametrize("experts_in_vram", [None, 0.5])
@pytest.mark.parametrize("types", TYPES)
def test_logits(tmp_path, types, experts_in_vram):
    path = random_model(TYPES[types], latent=True).write(tmp_path / "model.gguf")
    actual = logits_on(path, "cuda", experts_in_vram=experts_in_vram)
    expected = logits_on(path, "cpu")
    for rows in slice(PROMPT), slice(PROMPT, None):
        assert typical_error(actual[rows], expected[rows]) < 0.04
