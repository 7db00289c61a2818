"""Prefix reuse, the disk, restarts, batching, preemption, drafts and lost steps, at random."""

import collections
import random

import torch

from localmla import Token
from localmla.engine.cache import manager
from localmla.engine.cache.disk import cache as disk
from localmla.engine.cache.disk.identity import Stamp
from localmla.engine.cache.layout import CacheLayout
from localmla.engine.engine import Engine
from localmla.engine.planning.plan import Plan
from localmla.engine.request import Request, Sampling
from localmla.engine.speculation.costs import StepCosts
from localmla.engine.speculation.drafters import LookupDrafter, MtpDrafter
from localmla.engine.speculation.speculator import Speculator
from localmla.engine.startup import disk_cache
from localmla.reporting import Reporter
from tests.support.drafting import Oracle
from tests.support.engines import TEXT, answers, lose_steps, tokens_of

CONTEXT = 320
_FEATURES = {"batches", "preemptions", "accepted", "rejected", "from memory", "from the disk"}


def mix_everything(new_runner, window, seeds, scratch, monkeypatch, uses_mtp=False):
    """Checks each reply against the same request alone, and that every feature took part.

    `new_runner` takes a plan, and whether steps are to run ahead.
    """
    alone = new_runner(Plan(CONTEXT, 1, 512, "float32", 0), False)
    cases = {seed: _random_requests(random.Random(seed), alone) for seed in seeds}
    rivals = _rivals(alone)
    monkeypatch.setattr(manager, "SNAPSHOT_PERIOD", 128)
    monkeypatch.setattr(disk, "SHORTEST_TOKENS", 64)
    # A cache that is small enough for preemption would otherwise keep its windows whole.
    monkeypatch.setattr(CacheLayout, "windows", (window,) if window else ())
    monkeypatch.setattr(Stamp, "is_current", True)
    monkeypatch.setattr(StepCosts, "relative", _steady_costs)
    seen = collections.Counter()
    for seed, case in cases.items():
        chance, stamp = random.Random(seed), Stamp(scratch, [("weights", seed, 0, 0, 0)])
        texts = [[*request.prompt, *tokens_of(events)] for request, events in case]
        for life, requests in enumerate([case[:5], case[:2:-1]]):
            runner = new_runner(_random_plan(chance, uses_mtp), (seed + life) % 2 == 1)
            _note_batches(runner, seen)
            lose_steps(runner, {15 * number + chance.randrange(10) for number in range(50)})
            speculator = Speculator(_drafters(runner, texts, seed, life), runner.plan.used_drafts)
            engine = Engine(runner, speculator, disk_cache(runner, stamp, Reporter()))
            try:
                sequences = _run(engine, [request for request, _ in requests], chance)
                for sequence, (_, expected) in zip(sequences, requests, strict=True):
                    _check(list(engine.events(sequence)), expected, seen)
                if life:
                    replies = answers(engine, *(request for request, _ in rivals))
                    for events, (_, expected) in zip(replies, rivals, strict=True):
                        _check(events, expected, seen)
            finally:
                engine.close()
            seen["preemptions"] += engine.load().preemptions
            seen["from the disk"] += sequences[0].cached_tokens
            seen["from memory"] += 0 if life else sum(s.cached_tokens for s in sequences)
    assert set(+seen) == _FEATURES, seen


def _steady_costs(self, sequences, drafter, most):
    """Measured costs would let the clock decide the drafts, and with them who is preempted."""
    return [1 + 0.1 * drafts for drafts in range(most + 1)]


def _random_requests(chance, alone):
    """With the events that each gives when it runs alone. Some continue an earlier one."""
    done = []
    for seed in range(7):
        prompt = TEXT[: chance.randint(60, 200)] + [chance.randrange(2)] * chance.randint(1, 20)
        if done and chance.random() < 0.4:
            earlier, events = chance.choice(done)
            prompt = [*earlier.prompt, *tokens_of(events), 1][:260]
        sampling = Sampling(chance.choice([0.0, 1.0]), seed=seed)
        points = [chance.randrange(len(prompt))]
        request = Request(prompt, chance.randint(5, 55), sampling, logprobs=1, branch_points=points)
        done.append((request, answers(Engine(alone), request)[0]))
    return done


def _rivals(alone):
    """Both prompts fit in the cache and both replies do not, so one is sure to be preempted."""
    requests = [Request(TEXT[first : first + 120], 30, logprobs=1) for first in (1, 2)]
    return [(request, answers(Engine(alone), request)[0]) for request in requests]


def _random_plan(chance, uses_mtp):
    sizes = chance.randint(2, 4), chance.randint(20, 150)
    options = {"shares_context": True, "is_lean": chance.random() < 0.5, "uses_mtp": uses_mtp}
    return Plan(CONTEXT, *sizes, "float32", 0, speculate="auto", **options)


def _drafters(runner, texts, seed, life):
    """The real ones are seldom right about random weights, so every other engine has an oracle."""
    if (seed // 2 + life) % 2 == 0:
        return {"oracle": Oracle(texts, 0.7)}
    if runner.plan.uses_mtp:
        return {"mtp": MtpDrafter(runner.draft)}
    return {"lookup": LookupDrafter()}


def _run(engine, requests, chance):
    sequences = []
    while len(sequences) < len(requests) or not all(s.ended for s in sequences):
        if len(sequences) < len(requests) and chance.random() < 0.3:
            sequences.append(engine.submit(requests[len(sequences)]))
        engine.step()
        while engine.has_transfers:  # so that the disk's speed decides nothing
            engine.scheduler.cache.advance_transfers(is_idle=True)
    return sequences


def _check(events, expected, seen):
    assert tokens_of(events) == tokens_of(expected), "a reply differs"
    is_close = torch.allclose(_logprobs_of(events), _logprobs_of(expected), atol=1e-4)
    assert is_close, "a reply differs in its logprobs"
    seen["accepted"] += events[-1].accepted_tokens
    seen["rejected"] += events[-1].drafted_tokens - events[-1].accepted_tokens


def _logprobs_of(events):
    return torch.tensor([event.logprobs.top[0][1] for event in events if isinstance(event, Token)])


def _note_batches(runner, seen):
    launch = runner.launch

    def noted(step):
        seen["batches"] += len(step.scheduled) > 1
        return launch(step)

    runner.launch = noted
