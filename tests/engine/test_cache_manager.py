"""The scheduler and the cache manager, with every kind of cache, on a make-believe device."""

import dataclasses
import itertools
import random
from types import SimpleNamespace

import pytest

from localmla.checkpoint.cache_specs import PAGE_TOKENS, PagedSpec, StateSpec
from localmla.engine.cache import manager
from localmla.engine.cache.layout import INITIAL_STATE, PADDING_STATE, CacheLayout
from localmla.engine.engine import Engine
from localmla.engine.offload.errors import StepLostError
from localmla.engine.planning.plan import Plan
from localmla.engine.request import Request
from localmla.engine.runner.runner import StepOutput
from localmla.engine.scheduler.sequence import LAST_SAMPLED
from tests.support.drafting import Oracle, drafting_with
from tests.support.engines import answers, tokens_of
from tests.support.interrupts import interrupted_at

TEXT = random.Random(0).choices(range(256), k=6000)
FULL, STATE = PagedSpec(1, (8, 8)), StateSpec(((4,),))
NARROW, WIDE = (dataclasses.replace(FULL, window=window) for window in (5, 65))
MODELS = {
    "full": (FULL,),
    "windows": (NARROW, FULL, WIDE),
    "state": (STATE,),
    "all": (STATE, NARROW, FULL, WIDE),
}


def prefix_hashes(tokens):
    """Of the prefixes of each length, from the empty one on."""
    hashes = [0]
    for token in tokens:
        hashes.append(hash((hashes[-1], token)))
    return hashes


def right_reply(request):
    state, reply = prefix_hashes(request.prompt)[-1], []
    for _ in range(request.max_tokens):
        reply.append(state // 7 % 3)
        state = hash((state, reply[-1]))
    return reply


class MakeBelieveRunner:
    """A cached row, like a state, is the hash of the whole prefix that it was computed from.

    Each token checks every row that it would attend to, and the state that it starts from.
    """

    def __init__(self, specs, plan, runs_ahead=False, lost=()):
        architecture = SimpleNamespace(cache_specs=specs, max_context=10**6, vocabulary=256)
        self.layout = plan.cache_layout(architecture)
        self.model = SimpleNamespace(
            decoder=SimpleNamespace(architecture=architecture),
            storage=SimpleNamespace(layout=self.layout),
        )
        self.plan, self.runs_ahead, self.sampler = plan, runs_ahead, self
        self._has_state, self._lost, self.steps = STATE in specs, lost, 0
        self._rows = [[[None] * PAGE_TOKENS for _ in range(n)] for n in self.layout.group_pages]
        self._states = [0] * self.layout.state_slots
        self._inputs, self._sampled = {}, {}

    def accept(self, draft):
        """The step after draft tokens never runs ahead, so it has its input."""

    def rewind(self):
        self._inputs.clear()

    def recover(self):
        """It has no experts."""

    def launch(self, step):
        assert sum(len(entry.tokens) for entry in step.scheduled) <= self.plan.chunk
        assert len({entry.table.slot for entry in step.scheduled}) == len(step.scheduled)
        self.steps += 1
        is_lost = self.steps in self._lost
        tokens = [self._run(entry, step, is_lost) for entry in step.entries]
        sampled = [token for token, entry in zip(tokens, step.entries, strict=True) if entry.params]

        def output():
            if is_lost:
                raise StepLostError("lost")
            return StepOutput(sampled, {}, None)

        return output

    def _run(self, entry, step, is_lost):
        table, (read, write) = entry.table, entry.states
        if entry.copy:
            self._rows[0][entry.copy.target] = list(self._rows[0][entry.copy.source])
        before = self._inputs.get(table) or entry.sequence.tokens
        last = self._sampled.get(table.slot) if table in self._inputs else before[-1]
        inputs = [last if token == LAST_SAMPLED else token for token in entry.tokens]
        if entry.start > len(before) or not any(entry is draft for draft in step.drafts):
            before = entry.sequence.tokens + before[len(entry.sequence.tokens) :]
        tokens = self._inputs[table] = before[: entry.start] + inputs
        hashes = prefix_hashes(tokens)
        assert max(table.pages) < step.page_extent and write not in (
            read,
            INITIAL_STATE,
            PADDING_STATE,
        )
        is_spoilt = is_lost or self.steps - 1 in self._lost  # a step ahead reads the lost one's
        for held, window in zip(table.windows, self.layout.windows, strict=True):
            assert held.first_held * PAGE_TOKENS <= max(0, entry.start - window + 1)
        windows = (entry.end, *self.layout.windows)
        for rows, pages, window in zip(self._rows, table.page_lists, windows, strict=True):
            for position in range(max(0, entry.start - window + 1), entry.end):
                page, row = rows[pages[position // PAGE_TOKENS]], position % PAGE_TOKENS
                if position >= entry.start:
                    page[row] = None if is_lost else hashes[position + 1]
                assert is_spoilt or page[row] == hashes[position + 1]
        assert is_spoilt or not self._has_state or self._states[read] == hashes[entry.start]
        self._states[write] = None if is_lost else hashes[-1]
        self._sampled[entry.sampler_slot] = hashes[-1] // 7 % 3
        return self._sampled[entry.sampler_slot]


def plan_for(context, sequences=1, chunk=128, speculate="off"):
    return Plan(context, sequences, chunk, "float32", 0, shares_context=True, speculate=speculate)


def check_nothing_is_lost(engine):
    """Once every sequence has ended, only the prefix cache holds anything."""
    cache = engine.scheduler.cache
    assert engine.load()[:2] == (0, 0) and engine.load().used_pages == 0
    for node in list(cache.snapshots._by_node):
        cache.snapshots.drop(node)
    assert cache.states.free == cache.states.size - 2
    assert all(group.pool.free == group.pool.size for group in cache.windows)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("seed", range(12))
def test_every_sequence_sees_only_its_own_tokens_whatever_happens(model, seed, monkeypatch):
    """Prefix reuse, batching, preemption, drafts, running ahead, lost steps and cancels, mixed."""
    monkeypatch.setattr(manager, "SNAPSHOT_PERIOD", 256)
    # A cache that is small enough for preemption would keep its windows whole.
    windows = tuple(spec.window for spec in MODELS[model] if spec in (NARROW, WIDE))
    monkeypatch.setattr(CacheLayout, "windows", windows)
    chance = random.Random(seed)
    plan = plan_for(448, chance.randint(1, 4), chance.randint(8, 200), "lookup")
    plan = dataclasses.replace(plan, is_lean=seed % 4 > 1)
    lost = {40 * number + chance.randrange(30) for number in range(1, 50)}
    runner = MakeBelieveRunner(MODELS[model], plan, runs_ahead=seed % 2 == 1, lost=lost)
    requests = []
    for _ in range(8):
        prompt = TEXT[: chance.randint(0, 270)] + [chance.randrange(2)] * chance.randint(1, 40)
        if requests and chance.random() < 0.3:  # the next turn of an earlier conversation
            earlier = chance.choice(requests)
            prompt = [*earlier.prompt, *right_reply(earlier), 1][:340]
        points = [chance.randrange(len(prompt))]
        requests.append(
            Request(prompt, chance.randint(1, 100), branch_points=points, branch_token=2)
        )
    texts = [[*request.prompt, *right_reply(request)] for request in requests]
    engine = drafting_with(runner, Oracle(texts, 0.8)) if seed % 3 else Engine(runner)
    unsent, sequences = list(requests), []
    while unsent or engine.scheduler.running or engine.scheduler.waiting:
        if unsent and chance.random() < 0.15:
            sequences.append(engine.submit(unsent.pop(0)))
        if sequences and chance.random() < 0.01:
            engine.cancel(chance.choice(sequences))
        engine.step()
        assert runner.steps < 5000
    for sequence in sequences:
        assert sequence.output == right_reply(sequence.request)[: len(sequence.output)]
    assert sum(len(s.output) == s.max_tokens for s in sequences) >= 3
    check_nothing_is_lost(engine)


def two_sequences_before(moment):
    """They share three pages, so the second is preempted when both need another."""
    engine = Engine(MakeBelieveRunner(MODELS["full"], plan_for(192, 2), runs_ahead=True))
    sequences = [engine.submit(Request(TEXT[start : start + 63], 5)) for start in (0, 1)]
    while moment != "admission" and sequences[1].in_flight + len(sequences[1].output) < 2:
        engine.step()
    return engine, sequences


@pytest.mark.parametrize("moment", ["admission", "preemption", "cancel"])
def test_after_ctrl_c_at_any_line_every_reply_is_right_or_says_that_it_was_interrupted(moment):
    for line in itertools.count():
        engine, sequences = two_sequences_before(moment)
        with interrupted_at(line, "localmla/engine") as caught:
            engine.cancel(sequences.pop()) if moment == "cancel" else engine.step()
        if not caught:
            break
        sequences.append(engine.submit(Request(TEXT[:130], 2)))
        for _ in range(20):
            engine.step()
        for sequence in sequences:
            is_right = sequence.output == right_reply(sequence.request)
            assert is_right or "interrupted" in str(sequence.events), line
        check_nothing_is_lost(engine)
    assert line > 20 and engine.load().preemptions == (moment == "preemption")


def cached_tokens(engine, prompt, reply=1, **fields):
    request = Request(prompt, reply, **fields)
    [events] = answers(engine, request)
    assert tokens_of(events) == right_reply(request)
    return events[-1].cached_tokens


@pytest.mark.parametrize("model", ["windows", "state"])
def test_snapshots_lie_where_the_next_request_branches(model):
    engine = Engine(MakeBelieveRunner(MODELS[model], plan_for(16384, chunk=512)))
    system, first = TEXT[:300], Request(TEXT[:1000], 150)
    assert engine.takes_snapshots
    assert cached_tokens(engine, first.prompt, 150, branch_points=[len(system)]) == 0
    assert cached_tokens(engine, first.prompt) == 960  # the same again
    assert cached_tokens(engine, [*first.prompt, *right_reply(first), 9]) == 1088  # its next turn
    assert cached_tokens(engine, [*system, 9, 9]) == 256  # another conversation
    assert [cached_tokens(engine, [*TEXT[:700], *[n] * 200]) for n in (8, 9)] == [256, 640]
    assert cached_tokens(engine, TEXT) == 960
    assert cached_tokens(engine, [*TEXT[:5000], 9]) == 4096  # a long text, edited
    check_nothing_is_lost(engine)


def test_a_window_layer_holds_only_its_window():
    runner = MakeBelieveRunner((FULL, WIDE), plan_for(16384))
    engine, held = Engine(runner), []
    sequence = engine.submit(Request(TEXT[:3000], 200))
    while not sequence.ended:
        engine.step()
        held += [
            len(t.windows[0].pages) - t.windows[0].first_held
            for t in engine.scheduler.running.values()
        ]
    assert max(held) == 2 and runner.layout.group_pages == (256, 20)
    whole = dataclasses.replace(runner.layout, specs=(FULL, FULL))
    assert runner.layout.nbytes("bfloat16") < 0.55 * whole.nbytes("bfloat16")


def test_a_window_that_would_save_little_is_kept_whole_and_reused_to_the_token():
    engine = Engine(MakeBelieveRunner((WIDE,), plan_for(1024)))
    assert not engine.takes_snapshots
    assert [cached_tokens(engine, [*TEXT[:333], n]) for n in (8, 9)] == [0, 333]
