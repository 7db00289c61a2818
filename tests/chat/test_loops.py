"""A reply with no limit of its own ends soon after it falls into an exact loop, and says why."""

import asyncio
import json
import random

import pytest
from safetensors.torch import load_file, save_file

import localmla
from localmla.chat import loops
from localmla.chat.loops import LOOP_TOKENS, MIN_REPEATS, WORDLESS_LOOP_TOKENS, LoopDetector
from localmla.chat.request import GenerationRequest
from localmla.engine.cache.disk.store import Store
from localmla.engine.options import Options
from localmla.engine.request import Sampling
from localmla.reporting import Reporter
from localmla.store.runnable import Runnable
from localmla.worker import Worker
from tests.support.chatting import USER, answer, processor_for, stand_in_engine
from tests.support.cli import localmla_here
from tests.support.tiny import TEMPLATE

SLACK = 32  # tokens between two checks
A = ord("a") - 33  # the tiny model's token


def found_after(tokens, decode=lambda tokens: "word"):
    detector = LoopDetector(decode)
    return next((count for count, token in enumerate(tokens, 1) if detector.add(token)), None)


def found_in(text):
    """With a token for each character, which is more than any real tokenizer needs."""
    return found_after(map(ord, text), lambda tokens: "".join(map(chr, tokens)))


@pytest.mark.parametrize("period", [1, 2, 7, 32, 374, 376, 1200, 4096])
def test_a_loop_is_found_soon_and_no_sooner(period):
    chance = random.Random(period)
    lead = [chance.randrange(100) for _ in range(chance.randrange(3000))]
    unit = [chance.randrange(100, 200_000) for _ in range(period)]
    due = len(lead) + max(LOOP_TOKENS, MIN_REPEATS * period)
    assert due <= found_after(lead + unit * (20_000 // period + 1)) < due + SLACK


def test_whatever_is_found_is_a_loop(monkeypatch):
    monkeypatch.setattr(loops, "LOOP_TOKENS", 40)
    chance, found = random.Random(0), 0
    for _ in range(500):
        tokens = []
        for _ in range(8):
            tokens += chance.choices(range(3), k=chance.randint(1, 14)) * chance.randint(1, 7)
        if count := found_after(tokens):
            found += 1
            tails = ((p, tokens[:count][-max(40, MIN_REPEATS * p) :]) for p in range(1, count // 3))
            assert any(len(t) >= max(40, MIN_REPEATS * p) and t[p:] == t[:-p] for p, t in tails)
    assert 50 < found < 450


@pytest.mark.parametrize(
    "text",
    [
        json.dumps([0] * 1000),
        json.dumps([[0] * 32] * 32),
        json.dumps([[int(row == column) for column in range(64)] for row in range(64)]),
        json.dumps([None] * 200),
        "|   |   |   |   |\n" * 200,
        "=" * 2000,
        "".join(f"| {row} | none | none | none |\n" for row in range(2000)),
        "".join(f"{n} bottles of beer on the wall, {n} bottles of beer.\n" for n in range(999)),
        "I will not talk.\n" * 80,
    ],
    ids=lambda text: text[:12],
)
def test_repetition_of_a_sensible_length_passes(text):
    assert found_in(text) is None


@pytest.mark.parametrize(
    ("unit", "due"),
    [('"glad", ', LOOP_TOKENS), ("快乐", LOOP_TOKENS), ("0, ", WORDLESS_LOOP_TOKENS)],
)
def test_words_may_repeat_for_less_long_than_numbers(unit, due):
    assert due <= found_in(unit * 3000) < due + SLACK


@pytest.fixture
def processor(tmp_path):
    return processor_for(tmp_path, TEMPLATE)


@pytest.mark.parametrize("limit", [None, -1])
def test_a_reply_that_loops_keeps_its_text_and_says_why_it_ended(processor, limit):
    reply = answer(processor, script="Well: " + "gladS" * 1000, stop=["STOP"], max_tokens=limit)
    done = reply.done
    assert (done.reason, done.looped) == ("length", True)
    assert done.completion_tokens == len(reply.text) < LOOP_TOKENS + 2 * SLACK


def test_a_reply_with_a_limit_of_its_own_may_loop(processor):
    done = answer(processor, script="glad" * 500, max_tokens=1900).done
    assert (done.reason, done.looped, done.completion_tokens) == ("length", False, 1900)


def test_lifting_the_limit_of_a_running_reply_lets_its_loop_be_cut(processor):
    engine = stand_in_engine(lambda _: A)
    generation = processor.prepare(GenerationRequest(messages=[USER], max_tokens=5))
    updates = generation.begin(engine)
    generation.retune(engine, Sampling(), None)
    while not getattr(updates[-1], "reason", None):
        engine.step()
        updates += generation.read(engine)
    assert updates[-1].looped


def test_a_loop_does_not_fill_the_disk_cache(tiny_original):
    async def scene():
        worker = await Worker.start(
            Runnable(tiny_original), Options("cpu", 1, context=8192), Reporter()
        )
        updates = [
            each
            async for each in worker.generate(GenerationRequest(prompt="b", logit_bias={A: 100}))
        ]
        await worker.close()
        return updates[-1]

    assert asyncio.run(scene()).looped and 0 < Store().usage().tokens < LOOP_TOKENS + 2 * SLACK


@pytest.fixture
def looping(tiny_chat, monkeypatch):
    """A model that can write nothing but `a`, and soon counts as looping."""
    monkeypatch.setattr(loops, "LOOP_TOKENS", 64)
    weights = load_file(path := tiny_chat / "model.safetensors")
    weights["lm_head.weight"].zero_()  # every logit is equal, so token 0 wins
    save_file(weights, path)
    vocabulary = json.loads((tiny_chat / "tokenizer.json").read_text())
    vocabulary["model"]["vocab"].update({"a": 0, "!": A})
    (tiny_chat / "tokenizer.json").write_text(json.dumps(vocabulary))
    return tiny_chat


def test_python_says_why(looping):
    with localmla.load(looping, threads=1, context=1024) as model:
        events = list(model.chat([{"role": "user", "content": "Hello"}]))
    assert "".join(event.text for event in events) == "a" * 64
    assert (events[-1].finish_reason, events[-1].looped) == ("length", True)


def test_run_says_why(looping):
    command = "run", looping, "Hello", "--threads", "1", "--context", "1024"
    document = localmla_here(*command, "--json", "--max-tokens", "-1").json()
    assert (document["finish_reason"], document["looped"]) == ("length", True)
    assert "cut because it kept repeating" in localmla_here(*command).err
