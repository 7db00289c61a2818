"""The engine on a real GPU: graphs, running ahead, memory and the hand-off."""

import contextlib
import dataclasses
import json
import random

import pytest
import torch

from benchmarks.shapes import cut
from localmla.engine.options import Options
from localmla.engine.plan import CUDA_CONTEXT_BYTES
from localmla.engine.request import Request, Sampling
from localmla.engine.startup import start_engine
from localmla.reporting import Reporter
from localmla.sizes import GIB
from tests.support.cli import localmla
from tests.support.compare import typical_error
from tests.support.shapes import random_model

pytestmark = pytest.mark.gpu
TOKENS = random.Random(0).choices(range(30000), k=2**17)


def started(source, device="cuda", **options):
    return contextlib.closing(start_engine(source, Options(device, **options), Reporter()))


def replies(engine, requests):
    jobs = [engine.submit(request) for request in requests]
    for job in jobs:
        list(engine.events(job))
    return jobs


@pytest.mark.parametrize("shape", ["v2-lite", "qwen3-30b-a3b"])
def test_graphs_and_batches_agree_with_the_cpu_and_nothing_compiles_later(shape):
    import triton

    source = random_model(shape, 3)
    with started(source, "cpu", context=256) as engine:
        expected = engine.logits(TOKENS[:140])
    with started(source, context=5000, lanes=6) as engine:
        compiled = []
        triton.knobs.runtime.jit_cache_hook = lambda **details: compiled.append(details["repr"])
        try:
            assert typical_error(engine.logits(TOKENS[:140]), expected) < 0.02
            assert typical_error(engine.logits(TOKENS[:140], 1), expected) < 0.02
            scored = Request(TOKENS[:30], 111, script=TOKENS[30:140], keep_logits=True)
            sampling = Sampling(0.9, 50, 0.9, 0.01, 1.2, seed=1)
            lengths = (1, 3, 8, 9, 77, 4500, 600, 2, 17, 1029)
            others = [Request(TOKENS[n : 2 * n], 5 + n % 60, sampling) for n in lengths]
            batched = torch.cat(replies(engine, [scored, *others])[0].logits)
            assert typical_error(batched, expected) < 0.02
        finally:
            triton.knobs.runtime.jit_cache_hook = None
        assert not compiled


def test_a_reply_feeds_on_its_own_tokens_and_repeats_with_its_seed():
    with started(random_model("v2-lite"), context=256) as engine:
        request = Request(TOKENS[:20], 60, Sampling(1.0, seed=3), keep_logits=True)
        first, second = (replies(engine, [request])[0] for _ in range(2))
        assert first.output == second.output and len(set(first.output)) > 50
        scripted = engine.logits(TOKENS[:20] + first.output[:-1], 20)
        assert torch.equal(scripted, torch.cat(first.logits))


@pytest.mark.parametrize("kv_cache", ["auto", "fp8"])
def test_a_prompt_of_128k_tokens_stays_within_the_plan(kv_cache):
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    with started(random_model("v2-lite"), context=2**17, kv_cache=kv_cache) as engine:
        [job] = replies(engine, [Request(TOKENS[:-1])])
        assert len(job.output) == 1
        used = torch.cuda.max_memory_reserved() - before
        assert used <= engine.plan.vram_bytes - CUDA_CONTEXT_BYTES


@pytest.fixture(scope="module")
def in_plenty():
    source = random_model("v2-lite", 6)
    with started(source, context=2048) as engine:
        return source, engine.logits(TOKENS[:400], 300)


@pytest.mark.parametrize(
    ("options", "pin_limit"),
    [
        ({"experts_in_vram": 0.0, "pcie_share": 0.0}, None),
        ({"experts_in_vram": 0.0, "pcie_share": 1.0}, None),
        ({"experts_in_vram": 0.3, "lanes": 8}, None),
        ({"experts_in_vram": 0.5}, "700MiB"),
        ({"vram": "3GiB", "ram": "2.9GiB"}, None),  # some experts in VRAM alone
        ({"vram": "2.2GiB", "ram": "2.2GiB"}, None),  # some on disk
        ({"vram": "1.3GiB"}, None),  # some layers on the CPU
    ],
)
def test_every_placement_gives_the_same_logits(in_plenty, options, pin_limit, monkeypatch):
    source, expected = in_plenty
    if pin_limit:
        monkeypatch.setenv("LOCALMLA_PIN_LIMIT", pin_limit)
    with started(source, context=2048, threads=3, **options) as engine:
        assert engine.plan.resident_experts < 64
        assert typical_error(engine.logits(TOKENS[:400]), expected) < 0.02
        scored = Request(TOKENS[:300], 101, script=TOKENS[300:400], keep_logits=True)
        others = [Request(TOKENS[n : 2 * n], 9 * n) for n in range(1, engine.plan.lanes)]
        actual = torch.cat(replies(engine, [scored, *others])[0].logits)
        assert typical_error(actual[:300], expected[:300]) < 0.02
        assert typical_error(actual[300:], expected[300:]) < 0.02


def test_v2_lite_in_4_gib_gives_the_same_logits_as_in_plenty():
    source, script = random_model("v2-lite", 27), TOKENS[:8000] + TOKENS[:3] * 60
    with started(source, context=8192) as engine:
        job = Request(script[:8000], 181, script=script[8000:])
        short = engine.logits(TOKENS[:100], 60)
        expected = last_logits(engine, job)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    with started(source, context=8192, vram="4GiB", threads=4) as engine:
        lent = engine.runner.offload.report()
        assert typical_error(engine.logits(TOKENS[:100], 60), short) < 0.02
        # The cache takes its pages back, and the repeated tokens draw their experts in.
        assert typical_error(last_logits(engine, job), expected) < 0.02
        report = engine.runner.offload.report()
        assert lent.in_vram.sum() > report.in_vram.sum() and report.uploads > lent.uploads + 50
        assert torch.cuda.max_memory_reserved() - before <= 4 * GIB - CUDA_CONTEXT_BYTES


def last_logits(engine, request):
    return torch.cat(
        replies(engine, [dataclasses.replace(request, keep_logits=True)])[0].logits[-180:]
    )


def test_bench_uses_the_gpu(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(cut("v2-lite", 2)))
    result = localmla("bench", tmp_path, "--random-weights", "--json").json()
    assert result["kernels"].startswith("Triton") and result["routing_evenness"] > 0.95
