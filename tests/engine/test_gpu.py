"""The engine on a real GPU: graphs, running ahead, memory and offloading."""

import contextlib
import dataclasses
import json
import random
import signal
import subprocess
import sys
import time

import pytest
import torch

from localmla import Token
from localmla.engine.engine import Engine
from localmla.engine.options import Options
from localmla.engine.planning.planner import CUDA_CONTEXT_BYTES
from localmla.engine.request import Request, Sampling
from localmla.engine.runner.executor import EagerExecutor
from localmla.engine.startup import start_engine
from localmla.errors import ResourceError
from localmla.reporting import Reporter
from localmla.sizes import GIB
from tests.support.cli import localmla
from tests.support.compare import typical_error
from tests.support.drafting import Oracle, drafting_with
from tests.support.engines import CountingGrammar, eager_copy
from tests.support.lifelike import LifelikeWeights
from tests.support.published import cut
from tests.support.shapes import SCHEMES, random_model

pytestmark = pytest.mark.gpu
TOKENS = random.Random(0).choices(range(30000), k=2**17)


def started(source, device="cuda", **options):
    return contextlib.closing(start_engine(source, Options(device, **options), Reporter()))


def replies(engine, requests):
    sequences = [engine.submit(request) for request in requests]
    for sequence in sequences:
        list(engine.events(sequence))
    return sequences


@contextlib.contextmanager
def compiling_nothing():
    import triton

    compiled = []
    triton.knobs.runtime.jit_cache_hook = lambda **details: compiled.append(details["repr"])
    try:
        yield
    finally:
        triton.knobs.runtime.jit_cache_hook = None
    assert not compiled


def best_logprobs(engine, request):
    sequence = engine.submit(request)
    tokens = [event for event in engine.events(sequence) if isinstance(event, Token)]
    return torch.tensor([token.logprobs.top[0][1] for token in tokens]), sequence


@pytest.mark.parametrize("shape", ["v2-lite", "qwen3-30b-a3b"])
def test_graphs_and_batches_agree_with_the_cpu_and_nothing_compiles_later(shape):
    source = random_model(shape, 3)
    with started(source, "cpu", context=256) as engine:
        expected = engine.logits(TOKENS[:140])
    with started(source, context=5000, max_sequences=6) as engine, compiling_nothing():
        assert typical_error(engine.logits(TOKENS[:140]), expected) < 0.02
        assert typical_error(engine.logits(TOKENS[:140], 1), expected) < 0.02
        scored = Request(TOKENS[:30], 111, forced_tokens=TOKENS[30:140], keep_logits=True)
        sampling = Sampling(0.9, 50, 0.9, 0.01, 1.2, seed=1)
        lengths = (1, 3, 8, 9, 77, 4500, 600, 2, 17, 1029)
        others = [Request(TOKENS[n : 2 * n], 5 + n % 60, sampling) for n in lengths]
        batched = torch.cat(replies(engine, [scored, *others])[0].logits)
        assert typical_error(batched, expected) < 0.02


FAMILIES = {  # by shape: its layers, scheme and tolerance, and changes to its config
    "qwen3.6-35b-a3b": (3, "int4", 0.02, {}),
    "gpt-oss-20b": (3, "fp4", 0.02, {"num_local_experts": 12}),
    "gemma-4-26b-a4b": (3, "int4", 0.02, {"sliding_window": 100}),
    # Every sum is normed, so with random weights each visit magnifies the rounding before it, and
    # one other pick would change everything. So there are few visits, and all experts are picked.
    "inkling-2-mini": (
        2,
        "int4",
        0.04,
        {
            "n_routed_experts": 8,
            "route_scale": 1.0,
            "sliding_window_size": 100,
            "unpadded_vocab_size": 30000,
        },
    ),
    "nemotron-3-nano": (3, "int4", 0.02, {}),
    "nemotron-3-super": (3, "int4", 0.02, {"n_routed_experts": 64}),
    # An indexer's rounding swaps keys that nearly tie, which shows more with so small a budget.
    "qwen3.8-flash-next": (3, "int4", 0.05, {"num_experts": 64, "indexer_budget": 128}),
    "glm-5.2": (2, "int4", 0.05, {"n_routed_experts": 16, "index_topk": 128}),
    "glm-5.3-flash": (2, "int4", 0.05, {"n_routed_experts": 16, "index_topk": 128}),
    "v4-flash": (3, "int4", 0.05, {"n_routed_experts": 16, "index_topk": 32}),
}


@pytest.mark.parametrize("shape", FAMILIES)
def test_a_family_in_graphs_and_batches_with_drafts_and_spilled(shape):
    """Past its windows, against the CPU. One test has it all, so that it compiles only once."""
    layers, scheme, tolerance, changes = FAMILIES[shape]
    source = LifelikeWeights.like(random_model(shape, layers, scheme, vocab_size=30000, **changes))
    with started(source, "cpu", context=256, threads=2) as engine:
        expected = engine.logits(TOKENS[:200])
    scored = Request(TOKENS[:150], 51, forced_tokens=TOKENS[150:200], keep_logits=True)
    drafted = Request(TOKENS[:150], 50, forced_tokens=TOKENS[150:200], logprobs=1)
    others = [Request(TOKENS[n : 2 * n], 5 + n % 30) for n in (3, 9, 77)]
    wanted = expected[149:199].log_softmax(1).amax(1)  # events score the token that was sampled
    for placement in ({}, {"experts_in_vram": 0.3, "pcie_share": 0.4}):
        options = {"context": 256, "max_sequences": 3, "speculate": "lookup", "threads": 2}
        with started(source, **options, **placement) as engine, compiling_nothing():
            assert engine.runner.model.kernels.name.startswith("Triton")
            assert typical_error(engine.logits(TOKENS[:200]), expected) < tolerance
            alone = engine.logits(TOKENS[:200], 170)
            assert typical_error(alone[170:], expected[170:]) < tolerance
            batched = torch.cat(replies(engine, [scored, *others])[0].logits)
            assert typical_error(batched[150:], expected[150:]) < tolerance
            oracle = drafting_with(engine.runner, Oracle([TOKENS[:200]], 0.8))
            events = list(oracle.events(sequence := oracle.submit(drafted)))
            found = torch.tensor([e.logprobs.logprob for e in events if isinstance(e, Token)])
            assert sequence.accepted_tokens > 15
            assert (found - wanted).abs().median() < 1.5 * tolerance * expected.std()


@pytest.mark.parametrize(
    ("shape", "experts_in_vram"),
    [
        *(("glm-4.7-flash", None), ("glm-4.7-flash", 0.5), ("qwen3.6-35b-a3b", None)),
        *(("qwen3.8-flash-next", 0.5), ("v4-flash", None)),
    ],
)
def test_drafts_agree_with_plain_steps_and_nothing_compiles_later(shape, experts_in_vram):
    changes = {"v4-flash": {"n_routed_experts": 16}, "qwen3.8-flash-next": {"num_experts": 64}}
    model = random_model(shape, 3, vocab_size=30000, **changes.get(shape, {}))
    source = LifelikeWeights.like(model, with_mtp=True)
    request = Request(TOKENS[:50], 150, forced_tokens=TOKENS[50:200], logprobs=1)
    with started(source, context=256, speculate="off") as engine:
        expected, _ = best_logprobs(engine, request)
    options = {"context": 256, "speculate": "mtp", "experts_in_vram": experts_in_vram}
    with started(source, **options) as engine, compiling_nothing():
        found, sequence = best_logprobs(engine, request)
        assert sequence.drafted_tokens > 100 and (found - expected).abs().median() < 0.05
        oracle = drafting_with(engine.runner, Oracle([TOKENS[:200]], 0.8))
        found, sequence = best_logprobs(oracle, request)
        assert sequence.accepted_tokens > 70 and (found - expected).abs().median() < 0.05


@pytest.mark.parametrize("shape", ["v2-lite", *FAMILIES])
def test_short_prompts_in_graphs_give_the_logits_of_eager_steps(shape, monkeypatch):
    layers, scheme, tolerance, changes = FAMILIES.get(shape, (3, "int4", 0.02, {}))
    source = LifelikeWeights.like(random_model(shape, layers, scheme, vocab_size=30000, **changes))
    requests = [Request(TOKENS[n : 2 * n], 1, keep_logits=True) for n in (3, 9, 37)]
    with started(source, context=256, max_sequences=3) as engine, compiling_nothing():
        eager = Engine(eager_copy(engine.runner))
        expected = [torch.cat(sequence.logits) for sequence in replies(eager, requests)]
        monkeypatch.delattr(EagerExecutor, "forward")
        for sequence, logits in zip(replies(engine, requests), expected, strict=True):
            assert typical_error(torch.cat(sequence.logits), logits) < tolerance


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
        [sequence] = replies(engine, [Request(TOKENS[:-1])])
        assert len(sequence.output) == 1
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
        ({"experts_in_vram": 0.3, "max_sequences": 8}, None),
        ({"experts_in_vram": 0.5}, "700MiB"),
        ({"vram": "3GiB", "ram": "2.9GiB"}, None),  # some experts in VRAM alone
        ({"vram": "2.2GiB", "ram": "2.6GiB"}, None),  # some on disk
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
        scored = Request(TOKENS[:300], 101, forced_tokens=TOKENS[300:400], keep_logits=True)
        others = [Request(TOKENS[n : 2 * n], 9 * n) for n in range(1, engine.plan.max_sequences)]
        actual = torch.cat(replies(engine, [scored, *others])[0].logits)
        assert typical_error(actual[:300], expected[:300]) < 0.02
        assert typical_error(actual[300:], expected[300:]) < 0.02


def test_the_cpus_part_in_a_long_prompt_changes_no_logit(in_plenty, monkeypatch):
    source, expected = in_plenty
    monkeypatch.setattr("localmla.engine.offload.prefill._SLOW_UPLOADS_S", 0)
    monkeypatch.setattr("localmla.engine.planning.planner._RING_BYTES", 0)
    with started(source, context=2048, experts_in_vram=0.0) as engine:
        assert typical_error(engine.logits(TOKENS[:400]), expected) < 0.02
        assert engine.runner.offload.prefill.mailbox.served()[1] > 0


def test_v2_lite_in_4_gib_gives_the_same_logits_as_in_plenty():
    source, forced_tokens = random_model("v2-lite", 27), TOKENS[:8000] + TOKENS[:3] * 60
    with started(source, context=8192) as engine:
        sequence = Request(forced_tokens[:8000], 181, forced_tokens=forced_tokens[8000:])
        short = engine.logits(TOKENS[:100], 60)
        expected = last_logits(engine, sequence)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    with started(source, context=8192, vram="4GiB", threads=4) as engine:
        lent = engine.runner.offload.report()
        assert typical_error(engine.logits(TOKENS[:100], 60), short) < 0.02
        # The cache takes its pages back, and the repeated tokens draw their experts in.
        assert typical_error(last_logits(engine, sequence), expected) < 0.02
        report = engine.runner.offload.report()
        assert lent.in_vram.sum() > report.in_vram.sum() and report.uploads > lent.uploads + 50
        assert len(replies(engine, [Request(TOKENS[1:8192])])[0].output) == 1
        assert torch.cuda.max_memory_reserved() - before <= 4 * GIB - CUDA_CONTEXT_BYTES


def last_logits(engine, request):
    return torch.cat(
        replies(engine, [dataclasses.replace(request, keep_logits=True)])[0].logits[-180:]
    )


def test_bench_uses_the_gpu(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(cut("v2-lite", 2)))
    result = localmla("bench", tmp_path, "--random-weights", "--json").json()
    assert result["kernels"].startswith("Triton") and result["routing_evenness"] > 0.95


@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_scheme_agrees_with_the_cpu_in_vram_and_spilled(scheme):
    source = random_model("v2-lite", 3, scheme, vocab_size=30000)
    with started(source, "cpu", context=512, threads=2) as engine:
        expected = engine.logits(TOKENS[:400])
    for options in ({}, {"experts_in_vram": 0.3, "pcie_share": 0.5}):
        with started(source, context=512, threads=2, **options) as engine:
            assert engine.runner.model.kernels.name.startswith("Triton")
            assert typical_error(engine.logits(TOKENS[:400]), expected) < 0.02
            assert typical_error(engine.logits(TOKENS[:140], 100), expected[:140]) < 0.02


@pytest.mark.parametrize("options", [{}, {"vram": "2.6GiB"}])
def test_reuse_preemption_logprobs_and_grammars_through_the_graphs(options):
    source = random_model("v2-lite", 5)
    with started(
        source, context=512, max_sequences=4, shares_context=True, threads=2, **options
    ) as engine:
        texts = [TOKENS[-200:][: 70 + n] + TOKENS[n * 300 : n * 300 + 200] for n in range(3)]
        replies(engine, [Request(texts[0][:90], 1)])
        requests = [Request(t[:90], len(t) - 89, forced_tokens=t[90:], logprobs=1) for t in texts]
        guided = Request([1, 2], 3, Sampling(1.0), grammar=CountingGrammar())
        sequences = [engine.submit(request) for request in (*requests, guided)]
        events = [
            [e for e in engine.events(sequence) if isinstance(e, Token)] for sequence in sequences
        ]
        assert engine.load().preemptions and sequences[0].cached_tokens == 89
        assert sequences[-1].output == [30, 31, 32]
        for text, own in zip(texts, events, strict=False):
            expected = engine.logits(text).log_softmax(1)[89:]
            errors = [
                abs(e.logprobs.logprob - row[e.token_id])
                for e, row in zip(own, expected, strict=True)
            ]
            assert torch.stack(errors).median() < 0.03 and max(errors) < 1


SPILLED_REPLY = """
from tests.engine.test_gpu import *
with started(random_model("v2-lite", 4), context=4096, experts_in_vram=0, threads=2) as engine:
    job = engine.submit(Request(TOKENS[:9], 1500, forced_tokens=TOKENS[:1500]))
    rewind, rewinds = engine.runner.sampler.rewind, []
    engine.runner.sampler.rewind = lambda: rewinds.append(None) or rewind()
    try:
        for count, event in enumerate(engine.events(job)):
            if count == 50:
                print("replying", flush=True)
    except KeyboardInterrupt:
        job = replies(engine, [Request(TOKENS[:9], 5)])[0]
    print(json.dumps({"tokens": len(job.output), "lost_steps": len(rewinds)}))
"""


@pytest.mark.parametrize("key", ["Ctrl-C", "Ctrl-Z"])
def test_a_key_in_mid_step_hangs_nothing(key):
    command = [sys.executable, "-c", SPILLED_REPLY]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "replying\n"
        time.sleep(0.1)
        process.send_signal(signal.SIGINT if key == "Ctrl-C" else signal.SIGSTOP)
        if key == "Ctrl-Z":
            time.sleep(3)  # the GPU gives up after 1
            process.send_signal(signal.SIGCONT)
        result = json.loads(process.communicate(timeout=120)[0])
    assert result["tokens"] == (5 if key == "Ctrl-C" else 1500)
    assert key == "Ctrl-C" or result["lost_steps"] > 0


def test_a_dead_worker_is_an_error():
    with started(random_model("v2-lite"), context=256, experts_in_vram=0, threads=2) as engine:
        engine.runner.offload.decode.mailbox.close()
        engine.runner.offload.prefill.mailbox.close()
        with pytest.raises(ResourceError, match="no answer"):
            replies(engine, [Request(TOKENS[:9], 5)])


def test_a_refused_pin_costs_only_speed(in_plenty, monkeypatch, caplog):
    source, expected = in_plenty
    monkeypatch.setattr("localmla.platform.cuda.Cuda.pin", lambda *_: None)
    with started(source, context=2048, experts_in_vram=0.4, threads=2) as engine:
        assert engine.plan.embedding_in_ram and "refused to pin" in caplog.text
        assert typical_error(engine.logits(TOKENS[:400], 300), expected) < 0.02


def test_vram_that_goes_during_the_load_is_an_error():
    class Thief(Reporter):
        def task(self, *arguments):
            torch.cuda.set_per_process_memory_fraction(0.001)  # other tests may share the card
            return super().task(*arguments)

    try:
        with pytest.raises(ResourceError, match="ran out of memory while the model loaded"):
            start_engine(random_model("v2-lite", 3), Options("cuda"), Thief())
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
