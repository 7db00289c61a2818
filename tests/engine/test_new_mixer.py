"""A recurrent mixer that the engine has never seen runs with no edit to the engine."""

import collections
import dataclasses
import random

import pytest
import torch

from localmla.checkpoint.cache_specs import PagedSpec, StateSpec
from localmla.engine.cache import manager
from localmla.engine.cache.layout import CacheLayout
from localmla.engine.engine import Engine
from localmla.engine.model.loading import Loader
from localmla.engine.planning.budget import Budget
from localmla.engine.planning.footprint import Footprint, rope_bytes
from localmla.engine.planning.plan import Plan
from localmla.engine.planning.planner import PlanRequest, make_plan
from localmla.engine.request import Request, Sampling
from localmla.engine.runner.assembly import Weights, eager_runner, one_stage, split_stages
from localmla.platform.allocation import Arena
from localmla.quant import walk
from localmla.quant.backends import Backend
from localmla.sizes import GIB
from tests.support.compare import worst_row_error
from tests.support.drafting import Oracle, drafting_with
from tests.support.engines import TEXT, answers, lose_steps, tokens_of
from tests.support.recurrent import HybridWeights, RecurrentKernels, add_hybrid_family

CPU, CONTEXT = torch.device("cpu"), 320


@pytest.fixture
def source(monkeypatch):
    add_hybrid_family(monkeypatch)
    return HybridWeights()


def load(source, context=CONTEXT):
    """Into exactly the bytes that the planner counts."""
    arena = Arena(Footprint.of(source.architecture, source.format).weight_bytes, CPU)
    return Loader(source, arena, arena, 4).load(context, 1, lambda: None)


def runner_for(decoder, sequences=1, chunk=512, runs_ahead=False, **fields):
    plan = Plan(CONTEXT, sequences, chunk, "float32", 4, **fields)
    stages = one_stage(decoder, RecurrentKernels())
    return eager_runner(Weights(decoder), plan, stages, runs_ahead=runs_ahead)


def test_each_visit_has_its_caches_and_the_plan_counts_them(source):
    architecture = source.architecture
    kinds = [getattr(spec, "window", "state") for spec in architecture.cache_specs]
    assert kinds == ["state", "state", 20, "state", "state", 20, None]
    footprint = Footprint.of(architecture, source.format)
    plan = make_plan(footprint, Budget(None, 4 * GIB, 0), PlanRequest(16384, 2, "float32"))
    decoder = load(source, plan.context)
    storage = eager_runner(Weights(decoder), plan, one_stage(decoder, None)).model.storage
    held = collections.defaultdict(list)
    for spec, cache in zip(architecture.cache_specs, storage.caches, strict=True):
        held[type(spec)].append(sum(tensor.nbytes for tensor in cache.tensors))
    first_window, second_window, full = held[PagedSpec]
    assert first_window == second_window < full / 10
    planned = storage.layout.nbytes("float32")
    assert 0.99 * planned < sum(held[PagedSpec]) + sum(held[StateSpec]) <= planned
    window_table, full_table = (layer.mixer.heads.rope_table for layer in decoder.layers[1:])
    assert window_table is full_table and full_table.nbytes == rope_bytes(architecture, 16384)


def test_a_loop_computes_what_its_layers_written_out_would(source):
    class WrittenOut(HybridWeights):
        def matrix(self, entry):
            return super().matrix(self._in_the_loop(entry))

        def vector(self, entry):
            return super().vector(self._in_the_loop(entry))

        def _in_the_loop(self, entry):
            parts = entry.name.split(".")
            if "layers" in parts:
                parts[2] = str(looped.visits[int(parts[2])])
            return entry._replace(name=".".join(parts))

    looped, plain = source.architecture, WrittenOut()
    layers = tuple(looped.layers[number] for number in looped.visits)
    plain.architecture = dataclasses.replace(looped, layers=layers, visits=tuple(range(5)))
    expected = Engine(runner_for(load(plain))).logits(TEXT[:150])
    decoder, kernels = load(source), RecurrentKernels()
    in_chunks = Engine(runner_for(decoder, chunk=37))
    assert worst_row_error(in_chunks.logits(TEXT[:150], prompt_tokens=100), expected) < 1e-4

    stages = split_stages(decoder, 1, kernels, kernels)
    assert [list(stage.visits) for stage in stages] == [[0], [1], [2], [3, 4]]
    split = Engine(eager_runner(Weights(decoder), in_chunks.plan, stages))
    assert worst_row_error(split.logits(TEXT[:150]), expected) < 1e-4

    passages = walk.Walk(source, [TEXT[:150], TEXT[:9]], Backend(CPU, RecurrentKernels, "float32"))
    for number in looped.visits:
        passages.run_layer(number)
    walked = decoder.logits(kernels, passages.residual)
    assert worst_row_error(walked, torch.cat([expected[:9], expected])) < 1e-4


def random_requests(chance, alone):
    """With the events that each gives when it runs alone. Some continue an earlier one."""
    done = []
    for seed in range(6):
        prompt = TEXT[: chance.randint(60, 200)] + [chance.randrange(2)] * chance.randint(1, 20)
        if done and chance.random() < 0.4:
            earlier, events = chance.choice(done)
            prompt = [*earlier.prompt, *tokens_of(events), 1][:260]
        sampling = Sampling(chance.choice([0.0, 1.0]), seed=seed)
        points = [chance.randrange(len(prompt))]
        request = Request(prompt, chance.randint(5, 45), sampling, logprobs=1, branch_points=points)
        done.append((request, answers(Engine(alone), request)[0]))
    return done


def logprobs_of(events):
    return torch.tensor([event.logprobs.top[0][1] for event in events[:-1] if is_token(event)])


def is_token(event):
    return bool(tokens_of([event]))


def test_every_reply_is_that_of_the_same_request_alone(source, monkeypatch):
    """Prefix reuse, batching, preemption, drafts, running ahead and lost steps, mixed at random."""
    decoder, seen = load(source), collections.Counter()
    cases = [random_requests(random.Random(seed), runner_for(decoder)) for seed in range(4)]
    monkeypatch.setattr(manager, "SNAPSHOT_PERIOD", 128)
    # A cache that is small enough for preemption would otherwise keep its windows whole.
    monkeypatch.setattr(CacheLayout, "windows", (20,))
    for seed, case in enumerate(cases):
        chance = random.Random(seed)
        sizes = chance.randint(2, 4), chance.randint(20, 150)
        runner = runner_for(decoder, *sizes, seed % 2 == 1, shares_context=True, speculate="lookup")
        note_steps(runner, seen)
        lose_steps(runner, {15 * number + chance.randrange(10) for number in range(50)})
        texts = [[*request.prompt, *tokens_of(events)] for request, events in case]
        engine = drafting_with(runner, Oracle(texts, 0.7)) if seed else Engine(runner)
        sequences, ran = [], set()
        while len(sequences) < len(case) or not all(s.ended for s in sequences):
            if len(sequences) < len(case) and chance.random() < 0.3:
                sequences.append(engine.submit(case[len(sequences)][0]))
            engine.step()
            seen["preemptions"] += any(s in ran for s in engine.scheduler.waiting)
            ran.update(engine.scheduler.running)
        for sequence, (_, expected) in zip(sequences, case, strict=True):
            events = list(engine.events(sequence))
            assert tokens_of(events) == tokens_of(expected)
            assert torch.allclose(logprobs_of(events), logprobs_of(expected), atol=1e-4)
            seen["reused prefixes"] += events[-1].cached_tokens > 0
    assert len(seen) == 4 and min(seen.values()) > 0, seen


def note_steps(runner, seen):
    launch = runner.launch

    def noted(step):
        seen["batches"] += len(step.scheduled) > 1
        seen["drafts"] += len(step.drafts)
        return launch(step)

    runner.launch = noted
