"""Compares a model folder's float32 logits with those of transformers."""

import random

from localmla.checkpoint.reader import Checkpoint
from localmla.engine.engine import Engine
from localmla.engine.kernels.reference import ReferenceKernels
from localmla.engine.options import Options
from localmla.engine.startup import start_engine
from localmla.reporting import Reporter
from tests.support.compare import error
from tests.support.engines import eager_copy
from tests.support.tiny import logits_of

TOKENS = random.Random(0).choices(range(261), k=131)


def check_parity(folder, reference, bound=1e-4):
    """In prefill and token by token on the C++ kernels, and both ways on the reference kernels."""
    expected = logits_of(reference, TOKENS)
    engine = start_engine(Checkpoint(folder), Options("cpu", 1, context=256), Reporter())
    torch_engine = Engine(eager_copy(engine.runner, ReferenceKernels()))
    assert error(engine.logits(TOKENS), expected) < bound
    assert error(engine.logits(TOKENS, prompt_tokens=1), expected) < bound
    assert error(torch_engine.logits(TOKENS, prompt_tokens=120), expected) < bound
