"""The families with state, windows or indexers, under all that the engine does to save work."""

import contextlib
import dataclasses
import functools
import os
import random

import pytest
import torch

from localmla.bench.measure import random_trace
from localmla.chat.request import ChatMessage
from localmla.checkpoint.reader import Checkpoint
from localmla.engine.cache.block_table import StateSlots
from localmla.engine.cache.disk import transfers
from localmla.engine.cache.disk.copier import Copier
from localmla.engine.cache.disk.identity import Stamp
from localmla.engine.cache.manager import CacheManager
from localmla.engine.options import Options
from localmla.engine.planning.footprint import Footprint
from localmla.engine.planning.plan import Plan
from localmla.engine.request import Request, Sampling
from localmla.engine.runner.assembly import Weights, eager_runner
from localmla.engine.startup import load_runner, start_engine
from localmla.reporting import Reporter
from tests.engine.test_disk_cache import answer as cached_and_scored
from tests.engine.test_disk_store import shared_start
from tests.support.chatting import VOCABULARY, WEATHER, answer, results_for
from tests.support.dialects import dialect_of, processor_with, rest_of
from tests.support.engines import TEXT, answers
from tests.support.mixing import mix_everything
from tests.support.mtp import Predicting
from tests.support.scripted import ScriptedRequest
from tests.support.shapes import random_model
from tests.support.tiny import tiny, write_model

QWEN, GPT_OSS, GEMMA_4 = "qwen3.6-35b-a3b", "gpt-oss-20b", "gemma-4-26b-a4b"
INKLING = "inkling-2-mini"
NEMOTRON = "nemotron-3-super"
FLASH_NEXT, GLM_5, DEEPSEEK_V4 = "qwen3.8-flash-next", "glm-5.2", "v4-flash"
GLM_5_3 = "glm-5.3-flash"
SPARSE = FLASH_NEXT, "v3.2", GLM_5, DEEPSEEK_V4, GLM_5_3


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @functools.cache
    def write(shape):
        folder = tmp_path_factory.mktemp("model")
        if shape in (QWEN, NEMOTRON, FLASH_NEXT, GLM_5, GLM_5_3, DEEPSEEK_V4):
            torch.manual_seed(0)
            return Predicting(shape, vocab_size=VOCABULARY).write(folder)
        unpadded = {"unpadded_vocab_size": VOCABULARY} if shape == INKLING else {}
        write_model(folder, tiny(shape, vocab_size=VOCABULARY, **unpadded))
        return folder

    return write


def mix(folder, seeds, monkeypatch):
    """On the C++ kernels: replayed, or else running ahead as a GPU does."""
    source = Checkpoint(folder)
    footprint = Footprint.of(source.architecture, source.format, bool(source.mtp_layers))

    def new_runner(plan, runs_ahead):
        plan = dataclasses.replace(plan, resident_experts=footprint.experts)
        runner = load_runner(source, footprint, plan, Options(threads=1), Reporter())
        if not runs_ahead:
            return runner
        decoder, mtp = runner.model.decoder, runner.mtp and runner.mtp._weights
        kernels = runner.model.kernels
        return eager_runner(Weights(decoder, mtp), plan, kernels, runs_ahead=True)

    # With experts in RAM, a step goes on past a snapshot.
    monkeypatch.setattr(Plan, "caches_experts", property(lambda plan: plan.chunk % 2 == 1))
    window = max(getattr(spec, "window", None) or 0 for spec in source.architecture.cache_specs)
    mix_everything(new_runner, window, seeds, folder, monkeypatch, bool(source.mtp_layers))


@pytest.mark.parametrize("shape", [QWEN, GPT_OSS, GEMMA_4, INKLING, NEMOTRON, *SPARSE])
def test_every_reply_is_that_of_the_same_request_alone(shape, folder_of, monkeypatch):
    mix(folder_of(shape), range(3 * int(os.environ.get("LOCALMLA_TEST_ROUNDS", 1))), monkeypatch)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("shape", [QWEN, GPT_OSS])
def test_a_snapshot_in_memory_or_on_disk_gives_the_very_same_reply(shape, device, folder_of):
    source = Checkpoint(folder_of(shape)) if device == "cpu" else random_model(shape, 4)
    options = Options(device, 1, context=32768, speculate="off", keeps_history=False)
    request, runs = Request(TEXT[:300], 8, Sampling(1.0, seed=1), logprobs=0), []
    for count in (2, 1):
        engine = start_engine(source, options, Reporter(), Stamp.of(folder_of(shape)))
        with contextlib.closing(engine):
            runs += [cached_and_scored(engine, request) for _ in range(count)]
    assert runs == [(cached, runs[0][1]) for cached in (0, 256, 256)]


@pytest.mark.parametrize("shape", [INKLING, FLASH_NEXT, DEEPSEEK_V4])
def test_with_experts_in_ram_a_snapshot_takes_no_step_of_its_own(shape, folder_of, monkeypatch):
    monkeypatch.setattr(Plan, "caches_experts", True)
    options = Options("cpu", 1, context=32768, speculate="off")
    engine, steps = start_engine(Checkpoint(folder_of(shape)), options, Reporter()), []
    launch = engine.runner.launch
    engine.runner.launch = lambda s: steps.append([e.end for e in s.entries]) or launch(s)
    first, second = (answers(engine, Request(TEXT[:100], 1, logprobs=1))[0] for _ in range(2))
    assert steps == [[64, 100], [100]]
    assert first[-2].logprobs.top[0] == pytest.approx(second[-2].logprobs.top[0], abs=1e-4)


def test_a_loop_reads_its_layers_and_is_traced_for_each_pass(folder_of):
    source = Checkpoint(folder_of(INKLING))
    sizes = Footprint.of(source.architecture, source.format)
    trace = random_trace(sizes)
    engine = start_engine(source, Options("cpu", 1, context=64), Reporter(), trace=trace)
    with contextlib.closing(engine):
        [events] = answers(engine, Request(TEXT[:5], 3, keep_routing=True))
    picks = [token for event in events for token in event.routed_experts or []]
    assert picks == trace[:7].tolist() and len(picks[0]) == 7
    assert sizes.routed_bytes(1) == pytest.approx(7 * 3 * sizes.one_expert_bytes)
    outer = sizes.outer_bytes - sizes.lookup_bytes
    assert sizes.step_bytes(0) == outer + sizes.layer_bytes[0] + 3 * sum(sizes.layer_bytes[1:])


def draft_from_the_old_state(monkeypatch):
    schedule = CacheManager.schedule_draft

    def faulty(cache, table, end):
        read, write = schedule(cache, table, end)
        return StateSlots(table.state if end > table.scheduled else read, write)

    monkeypatch.setattr(CacheManager, "schedule_draft", faulty)


def restore_no_snapshot(monkeypatch):
    monkeypatch.setattr(Copier, "write_snapshot", lambda *_: None)


@pytest.mark.parametrize(
    ("shape", "plant"),
    [
        (QWEN, draft_from_the_old_state),
        *((shape, restore_no_snapshot) for shape in (QWEN, GPT_OSS, DEEPSEEK_V4)),
    ],
)
def test_a_planted_fault_is_found(shape, plant, folder_of, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match="a reply differs"):
        mix(folder_of(shape), range(1), monkeypatch)


def prose(chance, least, most):
    words = chance.choices(["a", "cold", "wind", "blows", "over", "Oslo"], k=most)
    return " ".join(words)[: chance.randint(least, most)].strip()


def agent_requests(dialect, reply_to):
    """Ten turns of up to five calls each. Now and then another chat asks something in between."""
    chance = random.Random(0)
    chat = [system := ChatMessage("system", prose(chance, 1200, 1200))]
    for calls in (1, 5, 0, 2, 1, 0, 4, 1, 0, 1):
        chat.append(ChatMessage("user", prose(chance, 20, 200)))
        for _ in range(calls):
            # As a model may write it, which is not quite as the template does.
            call = dialect.call.replace("Oslo", prose(chance, 80, 160)).replace("2", " 2")
            chat.append(reply_to(chat, dialect.thought.format(prose(chance, 150, 300)) + call))
            chat += [r._replace(content=prose(chance, 20, 200)) for r in results_for(chat[-1])]
        said = dialect.answer.format(prose(chance, 20, 200))
        chat.append(reply_to(chat, dialect.thought.format(prose(chance, 150, 300)) + said))
        if calls == 4:
            reply_to([system, ChatMessage("user", "Name this chat.")], said)


@pytest.mark.parametrize("restarts", [False, True], ids=["running", "restarted"])
@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("qwen", QWEN),
        ("qwen3.5", QWEN),
        ("qwen3.6", QWEN),
        ("qwen3.8", QWEN),
        ("gpt-oss", GPT_OSS),
        ("gemma-4", GEMMA_4),
        ("gemma-4-latest", GEMMA_4),
        ("inkling-2", INKLING),
        ("nemotron", NEMOTRON),
    ],
)
def test_an_agent_computes_little_of_its_prefix_again(
    name, shape, restarts, folder_of, tmp_path, monkeypatch, record_property
):
    """With no disk, or else with a restart before every request. Drafts take state slots too."""
    dialect = dialect_of(name)
    folder, processor = folder_of(shape), processor_with(dialect, tmp_path)
    monkeypatch.setattr(transfers, "SNAPSHOT_BYTES_PER_PAGE", 1)  # as if they were of full size
    options, stamp = Options("cpu", 1, context=32768, speculate="lookup"), Stamp.of(folder)
    computed, again = [], []

    def start():
        engine = start_engine(Checkpoint(folder), options, Reporter(), stamp if restarts else None)
        return engines.enter_context(contextlib.closing(engine))

    def reply_to(chat, said):
        nonlocal engine
        if restarts:
            engines.close()
            engine = start()
        request = {"messages": chat, "tools": [WEATHER], "thinking": True}
        prompt = processor.tokenize(ScriptedRequest(**request))
        said = rest_of(said, processor.tokenizer.decode(prompt))
        reply = answer(processor, engine, script=said, **request)
        shared = max((shared_start(prompt, each) for each in computed), default=0)
        again.append(shared - reply.done.cached_tokens)
        computed.append(prompt + processor.encoder.encode_continuation(said)[:-1])
        return reply.message

    with contextlib.ExitStack() as engines:
        engine = start()
        assert engine.takes_snapshots
        agent_requests(dialect, reply_to)
    record_property("most tokens computed again", max(again))
    assert len(computed[-1]) > 5000 and max(again) <= (1024 if restarts else 128)
