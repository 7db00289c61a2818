"""Draft tokens change no reply, and `auto` makes them only while they pay."""

import collections
import itertools
import json
import random
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import localmla
from localmla import Token
from localmla.chat.processor import ChatProcessor
from localmla.checkpoint.reader import Checkpoint
from localmla.engine.engine import Engine
from localmla.engine.kernels.cpu.backend import instruction_sets
from localmla.engine.options import Options
from localmla.engine.request import Request, Sampling
from localmla.engine.speculation import speculator
from localmla.engine.speculation.lookup import PromptLookup
from localmla.engine.speculation.speculator import Speculator
from localmla.engine.startup import start_engine
from localmla.quant.random_weights import RandomWeights
from localmla.reporting import Reporter
from tests.support import chatting
from tests.support.cli import localmla_here
from tests.support.drafting import Oracle, drafting_with
from tests.support.engines import TEXT, answers, eager_copy, lose_steps, tokens_of
from tests.support.shapes import formats
from tests.support.sources import inventory_of
from tests.support.tiny import tiny, write_model

PENALIZED = Sampling(1.0, 50, 0.95, 0.01, 1.5, 0.3, 0.5, seed=1)


@given(st.lists(st.integers(0, 2), min_size=2, max_size=60), st.integers(1, 59))
def test_lookup_goes_on_from_a_longest_match(tokens, prompt_size):
    lookup = PromptLookup(tokens[:prompt_size])
    for token in tokens[prompt_size:]:
        lookup.add(token)

    def matched(end):
        pairs = zip(reversed(tokens[:end]), reversed(tokens), strict=False)
        return min(16, len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))))

    lengths = {end: matched(end) for end in range(len(tokens))}
    longest = max(lengths.values())
    assert len(lookup.chances(7)) == (7 if longest >= 2 else 0)
    if longest >= 2:
        ends = [end for end, length in lengths.items() if length == longest]
        assert lookup.draft(7) in [(tokens[end:] * 7)[:7] for end in ends]


def test_lookup_learns_what_a_match_is_worth():
    copying, misled = PromptLookup(TEXT), PromptLookup(TEXT)
    for number in range(60):
        copying.add(TEXT[number])
        for token in (*TEXT[3 * number : 3 * number + 2], 300 + number):
            misled.add(token)
    for token in TEXT[200:202]:
        misled.add(token)
    assert copying.chances(1)[0] > 0.98 and misled.chances(1)[0] < 0.05


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    write_model(folder := tmp_path_factory.mktemp("model"), tiny("v3"))
    return Checkpoint(folder)


def engine_for(weights, speculate, context=512, max_sequences=3):
    options = Options(
        "cpu",
        1,
        context=context,
        max_sequences=max_sequences,
        shares_context=True,
        speculate=speculate,
    )
    return start_engine(weights, options, Reporter())


def speculating(runner):
    return Engine(runner, Speculator.for_plan(runner.plan, runner.draft, runner.is_draft_invariant))


class SameParity:
    """Allows only tokens that are odd if the one before the last was."""

    def __init__(self):
        self.last = 0, 1

    def allowed(self):
        return torch.full([9], [0x55555555, -0x55555556][self.last[0] % 2]).int().numpy()

    def accept(self, token):
        self.last = self.last[1], token // 2


def mixed_requests():
    return [
        Request(TEXT[:50], 90, logprobs=2, keep_routing=True),
        Request(TEXT[1:60], 100, PENALIZED, logit_bias={7: 2}),
        Request(TEXT[2:40], 80, Sampling(1.0, seed=2), grammar=SameParity()),
        Request(TEXT[3:70], 200, PENALIZED, stop_tokens=frozenset(range(8))),
    ]


@pytest.mark.parametrize(("runs_ahead", "lost"), [(False, ()), (True, ()), (True, (5, 20, 41))])
def test_replies_are_the_same_whatever_is_drafted(weights, runs_ahead, lost):
    """In fp32, in a cache so small that sequences are preempted."""
    expected = answers(engine_for(weights, "off"), *mixed_requests())
    loaded = engine_for(weights, "lookup", context=320).runner
    lose_steps(runner := eager_copy(loaded, runs_ahead=runs_ahead), lost)
    texts = [[*r.prompt, *tokens_of(e)] for r, e in zip(mixed_requests(), expected, strict=True)]
    engine = drafting_with(runner, Oracle(texts, 0.75))
    found = answers(engine, *mixed_requests())
    assert engine.load().preemptions > 0 and engine.load().used_pages == 0
    for own, plain in zip(found, expected, strict=True):
        assert tokens_of(own) == tokens_of(plain)
        assert own[-1].finish_reason == plain[-1].finish_reason
    assert all(0 < own[-1].accepted_tokens < own[-1].drafted_tokens for own in found[:3])
    scored = ([e for e in events[0] if isinstance(e, Token)] for events in (found, expected))
    for own, plain in zip(*scored, strict=True):
        assert own.logprobs.logprob == pytest.approx(plain.logprobs.logprob, abs=1e-4)
        assert own.routed_experts == plain.routed_experts
    [again] = answers(engine, Request(texts[1], 5))
    assert tokens_of(again) == tokens_of(
        answers(engine_for(weights, "off"), Request(texts[1], 5))[0]
    )


@pytest.mark.parametrize(
    ("shape", "scheme", "instruction_set"),
    [("granite", "fp8", instruction_sets()[0])]
    + [("v2-lite", "int4", own) for own in instruction_sets()],
)
def test_on_the_cpu_is_draft_invariant(shape, scheme, instruction_set, monkeypatch):
    monkeypatch.setenv("LOCALMLA_INSTRUCTION_SET", instruction_set)
    architecture = inventory_of(tiny(shape, hidden_size=256)).architecture
    source = RandomWeights(architecture, formats(architecture, scheme))
    request = Request(TEXT[:280], 40, PENALIZED, logprobs=5)
    [plain] = answers(engine_for(source, "off"), request)
    engine = drafting_with(
        engine_for(source, "lookup").runner, Oracle([TEXT[:280] + tokens_of(plain)], 0.9)
    )
    [own] = answers(engine, request)
    assert own[:-1] == plain[:-1] and own[-1].accepted_tokens > 20


def test_sampled_replies_keep_their_distribution(weights):
    """Pearson's test on the tokens after a draft token, against the model's own chances."""
    engine, prompt, tokens, runs = engine_for(weights, "lookup"), [1, 2], (10, 11), 600
    engine = drafting_with(engine.runner, Oracle([[*prompt, *[10] * 5]], 1.0))
    bias, replies = dict.fromkeys(tokens, 60), collections.Counter()
    drafted = accepted = 0
    for seed in range(runs):
        [events] = answers(engine, Request(prompt, 4, Sampling(2.0, seed=seed), logit_bias=bias))
        replies[tuple(tokens_of(events))] += 1
        drafted, accepted = (
            drafted + events[-1].drafted_tokens,
            accepted + events[-1].accepted_tokens,
        )
    statistic = 0
    for reply in itertools.product(tokens, repeat=4):
        chances = (engine.logits([*prompt, *reply[:-1]])[1:, tokens] / 2).softmax(1)
        expected = runs * float(chances[range(4), torch.tensor(reply) - 10].prod())
        statistic += (replies[reply] - expected) ** 2 / expected
    assert statistic < 37.7  # of 15 degrees of freedom, exceeded once in 1,000
    assert runs < drafted and 0.2 < accepted / drafted < 0.8


def copying_speed(engine, monkeypatch, rightness, step_s, sampling=Sampling()):  # noqa: B008
    """Tokens a second and drafts a step, by a clock that `step_s(drafts)` moves on."""
    clock = SimpleNamespace(now_s=0.0, steps=0, perf_counter=lambda: clock.now_s)
    launch, chance = engine.runner.launch, random.Random(0)

    def timed(step):
        clock.now_s, clock.steps = clock.now_s + step_s(len(step.drafts)), clock.steps + 1
        return launch(step)

    copy = [token if chance.random() < rightness else chance.randrange(256) for token in TEXT]
    with monkeypatch.context() as patch:
        patch.setattr(speculator, "time", clock)
        patch.setattr(engine.runner, "launch", timed)
        [events] = answers(engine, Request(TEXT, len(copy), sampling, forced_tokens=copy))
    return len(copy) / clock.now_s, events[-1].drafted_tokens / clock.steps


@pytest.mark.parametrize(
    ("rightness", "draft_s", "least_speed", "most_drafts"),
    [(1.0, 0.1, 4.2, 7), (0.9, 0.2, 1.5, 4), (0.7, 1.0, 0.95, 0.1), (0.0, 0.2, 0.97, 0.1)],
)
def test_auto_drafts_as_far_as_pays(
    weights, rightness, draft_s, least_speed, most_drafts, monkeypatch
):
    """Whatever steps took for an earlier request."""
    engine = engine_for(weights, "auto", 1024)
    copying_speed(engine, monkeypatch, 1.0, lambda drafts: 3.0)
    speed, drafts = copying_speed(engine, monkeypatch, rightness, lambda n: 1 + draft_s * n)
    assert speed >= least_speed and drafts <= most_drafts


def test_one_slow_step_does_not_stop_auto(weights, monkeypatch):
    stalls_s = [5]

    def step_s(drafts):
        return 1 + 0.2 * drafts + (stalls_s.pop() if drafts and stalls_s else 0)

    assert copying_speed(engine_for(weights, "auto", 1024), monkeypatch, 1.0, step_s)[0] > 2.8


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(1.0, seed=1), Sampling(1.0)])
def test_where_drafts_change_the_rounding_no_clock_changes_a_reply_that_repeats(
    weights, sampling, monkeypatch
):
    loaded = engine_for(weights, "auto", 1024).runner
    engines = (speculating(eager_copy(loaded)) for _ in range(2))
    cheap, dear = (
        copying_speed(next(engines), monkeypatch, 0.9, step_s, sampling)[1]
        for step_s in (lambda n: 1, lambda n: 1 + 2 * n)
    )
    assert cheap > 1 and (cheap == dear) == (sampling != Sampling(1.0))


def test_the_seed_may_change_while_drafts_are_checked(weights):
    loaded = engine_for(weights, "lookup").runner
    engine = speculating(eager_copy(loaded, runs_ahead=True))
    sequence = engine.submit(Request([1], 60, logit_bias={9: 100}))
    while not sequence.ended:
        engine.step()
        sequence.set_sampling(Sampling(1.0, seed=len(sequence.output)))
    assert sequence.output == [9] * 60 and sequence.accepted_tokens > 20


def test_a_grammar_holds_through_drafts(tiny_original):
    source = Checkpoint(tiny_original)
    item = {"type": "object", "properties": {"name": {"enum": ["left", "right"]}}}
    item |= {"required": ["name"], "additionalProperties": False}
    schema = {"type": "array", "items": item, "minItems": 5, "maxItems": 5}
    plain, own = (
        chatting.answer(
            ChatProcessor(tiny_original, source.architecture),
            engine_for(source, mode, 1200),
            schema=schema,
            sampling={"temperature": 1.0, "seed": 3},
            max_tokens=1000,
        )
        for mode in ("off", "lookup")
    )
    assert own.text == plain.text and len(json.loads(own.text)) == 5
    assert own.done.accepted_tokens > 10


def test_a_stop_string_ends_a_reply_among_drafts(tiny_original):
    def reply(mode, **settings):
        with localmla.load(tiny_original, speculate=mode, threads=1) as model:
            question = [{"role": "user", "content": "Hello"}]
            events = list(model.chat(question, max_tokens=120, **settings))
        return "".join(event.text for event in events), events[-1]

    whole, _ = reply("off")
    stop = whole[40:50]
    (text, end), (expected, plain) = (reply(mode, stop=stop) for mode in ("lookup", "off"))
    assert text == expected == whole[: whole.index(stop)] and end.finish_reason == "stop"
    assert end.completion_tokens == plain.completion_tokens and end.accepted_tokens


def test_run_tells_how_many_drafts_were_right(tiny_original):
    run = "run", tiny_original, "Hello", "--max-tokens", 120, "--json", "--speculate"
    plain, own = (localmla_here(*run, mode).json() for mode in ("off", " Lookup"))
    assert own["text"] == plain["text"]
    assert plain["drafted_tokens"] == 0 < own["accepted_tokens"] <= own["drafted_tokens"]
    assert "auto, off, lookup, mtp" in localmla_here(*run, "yes").refusal()
    assert "no layer for multi-token prediction" in localmla_here(*run, "mtp").refusal()
