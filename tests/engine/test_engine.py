"""Batching, formats and the Python interface."""

import gc
import random
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch

import localmla
from localmla.checkpoint.config import parse_architecture
from localmla.checkpoint.reader import Checkpoint
from localmla.checkpoint.settings import Settings
from localmla.engine.cache.disk.identity import Stamp
from localmla.engine.kernels.cpu.backend import CpuKernels
from localmla.engine.options import Options
from localmla.engine.request import Request, Sampling
from localmla.engine.startup import start_engine
from localmla.quant.random_weights import RandomWeights
from localmla.reporting import Reporter
from tests.support.compare import error
from tests.support.expanded import Expanded
from tests.support.shapes import SCHEMES, formats
from tests.support.tiny import tiny, write_model

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.mark.parametrize("shape", ["v3", "qwen3-30b-a3b"])
def test_a_sequence_is_the_same_alone_and_in_a_batch(shape, tmp_path):
    write_model(tmp_path, tiny(shape))
    engine = start_engine(
        Checkpoint(tmp_path), Options("cpu", context=800, max_sequences=3), Reporter()
    )
    requests = [
        Request(
            random.Random(n).choices(range(261), k=n),
            3 + n % 11,
            Sampling(1.0, seed=n),
            keep_logits=True,
        )
        for n in (700, 1, 65, 5, 130)
    ]
    together = [engine.submit(request) for request in requests]
    for sequence in together:
        list(engine.events(sequence))
    for request, batched in zip(requests, together, strict=True):
        list(engine.events(alone := engine.submit(request)))
        assert batched.output == alone.output
        assert error(torch.cat(batched.logits), torch.cat(alone.logits)) < 1e-5


def test_chat_streams_events(tiny_original):
    with localmla.load(tiny_original, device="cpu") as model:
        first, second, other = (
            list(model.chat(HELLO, max_tokens=10, temperature=1, seed=seed)) for seed in (1, 1, 2)
        )
    assert [type(event) for event in first] == [
        localmla.PromptProgress,
        *[localmla.Token] * 10,
        localmla.Finished,
    ]
    assert (first[-1].finish_reason, first[-1].completion_tokens) == ("length", 10)
    assert first[:-1] == second[:-1] != other[:-1]


def test_leaving_a_reply_stops_its_work_and_frees_its_place(tiny_original):
    with localmla.load(tiny_original, device="cpu") as model:
        reply = model.chat([{"role": "user", "content": "x" * 2000}])
        assert next(reply).done == 512
        reply.close()
        assert not model._engine.scheduler.running
        assert list(model.chat(HELLO, max_tokens=2))[-1].completion_tokens == 2


def test_a_reply_that_is_left_open_does_not_hold_up_the_next(tiny_original):
    with localmla.load(tiny_original, device="cpu", context=200) as model:
        left_open = model.chat(HELLO)
        next(left_open)
        assert list(model.chat(HELLO, max_tokens=2))[-1].completion_tokens == 2
        assert list(left_open)[-1].finish_reason in ("stop", "length")


def test_the_context_is_used_to_its_last_token_and_never_cut(tiny_original):
    with localmla.load(tiny_original, device="cpu", context=26) as model:
        finished = list(model.chat(HELLO))[-1]
        assert (finished.prompt_tokens, finished.completion_tokens) == (25, 1)
        assert model.logits(range(26)).shape == (26, 261)
        with pytest.raises(localmla.InputError, match=r"27 tokens.* holds 26"):
            model.logits(range(27))


@pytest.mark.parametrize("tokens", [[], [261], [-1], [1.5], [[1]], "hi", 7])
def test_bad_token_ids(tiny_original, tokens):
    with localmla.load(tiny_original, device="cpu") as model, pytest.raises(localmla.InputError):
        model.logits(tokens)


def test_a_closed_model_says_so(tiny_original):
    with localmla.load(tiny_original, device="cpu") as model:
        pass
    with pytest.raises(localmla.LocalmlaError, match="closed"):
        model.logits([1])


def test_close_frees_the_weights_and_the_cache_without_the_garbage_collector(tiny_original):
    stamp, checkpoint = Stamp.of(tiny_original), Checkpoint(tiny_original)
    engine = start_engine(checkpoint, Options("cpu", 1, context=512), Reporter(), stamp)
    events = engine.events(engine.submit(Request([1, 2, 3] * 100, 50)))
    for _ in range(10):
        next(events)
    model = engine.runner.model
    tensors = list(map(weakref.ref, (model.decoder.head.codes, model.storage.caches[0].rows)))
    del model
    gc.disable()
    try:
        engine.close()
        assert all(tensor() is None for tensor in tensors)
    finally:
        gc.enable()


def test_the_light_modules_import_no_torch():
    code = "import localmla.cli.main, localmla.cli.plan, sys; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_routed_experts_cover_every_token_fed(tiny_original):
    with localmla.load(tiny_original, device="CPU") as model:
        events = list(model.chat(HELLO, max_tokens=5, return_routed_experts=True))
        usage = torch.tensor(model._engine.runner.expert_report().uses[1])
        assert not any(event.routed_experts for event in model.chat(HELLO, max_tokens=2))
    routed = torch.tensor([token for event in events for token in event.routed_experts or ()])
    assert routed.shape == (25 + 4, 2, 3)
    assert torch.equal(routed[:, 1].flatten().bincount(minlength=6), usage)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("shape", ["v3", "qwen3-30b-a3b"])
def test_every_format_gives_the_logits_of_its_values(shape, scheme):
    config = tiny(shape, hidden_size=160, moe_intermediate_size=160, kv_lora_rank=160)
    architecture = parse_architecture(Settings(config, shape))
    source, logits = RandomWeights(architecture, formats(architecture, scheme)), []
    source.vector = lambda entry: torch.linspace(0.5, 1.5, *entry.shape)
    for weights in (source, Expanded(source)):
        options, trace = Options("cpu", context=128, threads=1), np.zeros((1, 3, 3), np.int32)
        engine = start_engine(weights, options, Reporter(), trace=trace + np.int32([0, 1, 2]))
        logits.append(engine.logits(range(110), 100))
    assert error(*logits) < 0.01


def test_a_torch_operation_in_a_replayed_layer_is_an_error(tiny_original, monkeypatch):
    engine = start_engine(Checkpoint(tiny_original), Options("cpu", 1, context=64), Reporter())
    project = CpuKernels.project
    monkeypatch.setattr(CpuKernels, "project", lambda *arguments: project(*arguments) * 1)
    engine.logits(range(5))
    with pytest.raises(RuntimeError, match="mul cannot be replayed"):
        engine.logits(range(5), 4)
