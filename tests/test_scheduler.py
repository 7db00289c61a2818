"""Continuous batching, the prefix cache and preemption, on a make-believe cache and a real one."""

import itertools
import random
from collections import deque

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from localmla import Finished, InputError, PromptProgress, ResourceError, Token
from localmla.checkpoint.cache_specs import PAGE_TOKENS
from localmla.checkpoint.reader import Checkpoint
from localmla.engine.engine import Engine
from localmla.engine.options import Options
from localmla.engine.planning.plan import Plan
from localmla.engine.request import Request, Sampling
from localmla.engine.runner.runner import Runner, StepLostError
from localmla.engine.scheduler import scheduler as scheduling
from localmla.engine.scheduler.scheduler import Scheduler
from localmla.engine.scheduler.sequence import LAST_SAMPLED, Job
from localmla.engine.startup import start_engine
from localmla.reporting import Reporter
from tests.support.tiny import tiny, write_model

TEXT = random.Random(0).choices(range(256), k=400)


def next_token(tokens):
    return hash(tuple(tokens)) % 2


class MakeBelieveDevice:
    """A cached row is the whole prefix that it was computed from."""

    def __init__(self):
        self.rows, self.last_sampled = {}, {}

    def run(self, work):
        job, seat = work.job, work.seat
        if work.copy:
            self.rows[work.copy[1]] = dict(self.rows[work.copy[0]])

        def page(position):
            assert seat.pages[position // PAGE_TOKENS] < work.extent
            return self.rows.setdefault(seat.pages[position // PAGE_TOKENS], {})

        fed = [self.last_sampled[seat.slot] if t == LAST_SAMPLED else t for t in work.tokens]
        tokens = (*job.tokens[: work.start], *fed)
        for position in range(work.end):
            if position >= work.start:
                page(position)[position % PAGE_TOKENS] = tokens[: position + 1]
            assert page(position)[position % PAGE_TOKENS] == tokens[: position + 1]
        self.last_sampled[seat.slot] = next_token(tokens)
        return next_token(tokens)


JOBS = st.lists(
    st.tuples(st.integers(0, 200), st.integers(1, 40), st.integers(1, 80), st.integers(0, 150)),
    max_size=7,
)


@settings(max_examples=120)
@given(JOBS, st.integers(1, 4), st.integers(4, 200), st.booleans())
def test_every_job_sees_its_own_tokens_and_no_page_is_lost(sizes, slots, chunk, runs_ahead):
    plan = Plan(320, slots, chunk, "float32", 0, shares_context=True)
    scheduler, device, in_flight = Scheduler(plan), MakeBelieveDevice(), deque()
    patience = {
        Job(Request(TEXT[:shared] + [own % 2] * own), reply): cancel_after or 10**6
        for shared, own, reply, cancel_after in sizes
    }
    for job in patience:
        scheduler.add(job)
    for clock in range(5000):
        step = scheduler.next_step()
        assert sum(len(work.tokens) for work in step) <= chunk
        assert len({work.seat.slot for work in step}) == len(step)
        in_flight.append([(work, device.run(work)) for work in step])
        for work, token in in_flight.popleft() if len(in_flight) > runs_ahead else ():
            scheduler.finish(work)
            if work.params and not work.job.ended:
                work.job.add_sampled(token)
        for job in patience:
            if len(job.output) == job.max_tokens or clock > patience[job]:
                job.ended = True
                scheduler.remove(job)
        seats = scheduler.running.values()
        held = {page for seat in seats for page in seat.pages}
        held |= {seat.template.page for seat in seats if seat.template}
        assert len(held) == scheduler.load().used_pages
        if all(job.ended for job in patience):
            break
    assert scheduler.load()[:2] == (0, 0) and len(scheduler.free_slots) == slots
    for job in patience:
        count = len(job.request.prompt)
        assert job.output == [next_token(job.tokens[:n]) for n in range(count, len(job.tokens))]


@pytest.fixture(scope="module", params=["v3", "qwen3-30b-a3b"])
def weights(request, tmp_path_factory):
    write_model(folder := tmp_path_factory.mktemp("model"), tiny(request.param))
    return Checkpoint(folder)


def engine_for(weights, context=512, max_sequences=4):
    options = Options(
        "cpu", 1, context=context, max_sequences=max_sequences, shares_context=True, speculate="off"
    )
    return start_engine(weights, options, Reporter())


def answers(engine, *requests):
    jobs = [engine.submit(request) for request in requests]
    return [list(engine.events(job)) for job in jobs]


def tokens_of(events):
    return [event.token_id for event in events if isinstance(event, Token)]


def test_a_prefix_is_reused_to_the_token_and_changes_no_reply(weights):
    engine = engine_for(weights)
    [first] = answers(engine, Request(TEXT[:150], 20))
    prompts = {
        149: TEXT[:150],
        169: [*TEXT[:150], *tokens_of(first), 1, 2],
        100: [*TEXT[:100], 260, *TEXT[101:150]],
        7: [*TEXT[:7], 260],
        0: [260, *TEXT[:99]],
    }
    for cached, prompt in prompts.items():
        [again], [alone] = (answers(e, Request(prompt, 9)) for e in (engine, engine_for(weights)))
        assert (again[-1].cached_tokens, tokens_of(again)) == (cached, tokens_of(alone))


def test_equal_prompts_that_come_together_are_read_once(weights):
    replies = answers(engine_for(weights), *[Request(TEXT[:200], 3)] * 3)
    assert [events[-1].cached_tokens for events in replies] == [0, 192, 192]


@pytest.mark.parametrize("last_alone", [True, False])
def test_preempted_replies_go_on_as_if_nothing_had_happened(weights, last_alone, monkeypatch):
    monkeypatch.setattr(Scheduler, "_feeds_last_alone", lambda *_: last_alone)
    sampling = Sampling(1.0, repetition_penalty=1.5, frequency_penalty=0.5, seed=1)
    requests = [Request(TEXT[n : n + 50], 150, sampling, logprobs=0) for n in range(3)]
    engine = engine_for(weights, context=320)
    together = answers(engine, *requests)
    assert engine.load().preemptions > 0 and engine.load().used_pages == 0
    for request, events in zip(requests, together, strict=True):
        assert [type(event) for event in events] == [PromptProgress, *[Token] * 150, Finished]
        assert [event.logprobs.token_id for event in events[1:-1]] == tokens_of(events)
        assert tokens_of(events) == tokens_of(answers(engine_for(weights), request)[0])


def test_a_long_prompt_holds_up_no_reply_and_no_short_prompt(weights):
    engine = engine_for(weights, context=4096)
    reply = engine.submit(Request([1], 50))
    engine.step()
    long, _twin, short = (engine.submit(Request(p, 1)) for p in (TEXT * 8, TEXT * 8, [2] * 9))
    for _ in range(3):
        engine.step()
    assert len(reply.output) == 4 and short.ended and long.events[-1].done < 400


def test_short_prompts_do_not_starve_a_long_one(weights):
    engine = engine_for(weights, context=4096)
    long = engine.submit(Request(TEXT * 2, 1))
    for first in range(40):
        engine.submit(Request([260, *TEXT[first : first + 300]], 1))
    for _ in range(30):
        engine.step()
    assert long.ended and engine.load().waiting > 10


@pytest.mark.parametrize("lost", [{0}, {1}, {4, 9}, *({n} for n in range(33, 37))])
def test_a_lost_step_is_tried_again_and_changes_no_token(weights, lost):
    """Around the 35th, a job is preempted while its step is under way."""
    loaded = engine_for(weights, context=320).runner

    def replies(lost):
        engine = Engine(runner := Runner(loaded.decoder, loaded.kernels, loaded.plan))
        launch, numbers = runner.launch, itertools.count()

        def lose():
            raise StepLostError("lost")

        def unreliable(step):
            pending = launch(step)
            if next(numbers) not in lost:
                return pending
            runner.last_sampled.fill_(7)
            runner.sampler.seen.add_(1)
            return lose

        runner.runs_ahead, runner.launch = True, unreliable
        sampling = Sampling(1.0, repetition_penalty=3.0, frequency_penalty=2.0, seed=1)
        requests = [
            Request(TEXT[n : n + size], 42, sampling) for n, size in enumerate((30, 40, 36))
        ]
        found = list(map(tokens_of, answers(engine, *requests)))
        assert engine.load().preemptions
        return found

    assert replies(lost) == replies(set())
    with pytest.raises(ResourceError, match="lost"):
        replies(range(min(lost), 99))


def test_the_prefix_cache_shrinks_to_its_limit(weights, monkeypatch):
    monkeypatch.setattr(scheduling, "MOST_IDLE_PAGES", 4)
    engine = engine_for(weights, context=4096)
    answers(engine, Request(TEXT[::-1] * 4, 1))
    for first in range(12):
        answers(engine, Request(TEXT[first : first + 100], 1))
    assert engine.scheduler.pages.extent <= 6
    assert answers(engine, Request(TEXT[11:111], 1))[0][-1].cached_tokens == 99


def test_logprobs_are_the_models_own(weights):
    engine, sampling = engine_for(weights), Sampling(2.0, repetition_penalty=2.0, seed=0)
    answers(engine, Request(TEXT[:90], 1))
    request = Request(TEXT[:90], 5, sampling, logprobs=3, scores_prompt=True, logit_bias={7: 4})
    [events] = answers(engine, request)
    found = [own for e in events if isinstance(e, PromptProgress) for own in e.logprobs or ()]
    found += [event.logprobs for event in events if isinstance(event, Token)]
    tokens = TEXT[:90] + tokens_of(events)
    assert [own.token_id for own in found] == tokens[1:]
    for own, row in zip(found, engine.logits(tokens[:-1]).log_softmax(1), strict=True):
        assert own.logprob == pytest.approx(float(row[own.token_id]), abs=1e-4)
        ids, values = zip(*own.top, strict=True)
        assert list(ids) == row.topk(3).indices.tolist()
        assert torch.allclose(torch.tensor(values), row[list(ids)], atol=1e-4)


class Counting:
    """Allows only the token after the last, and fails after 33."""

    token = 30

    def allowed(self):
        bits = torch.zeros(2, dtype=torch.int32)
        bits[self.token // 32] = torch.tensor(1 << self.token % 32).int()
        return bits.numpy()

    def accept(self, token):
        if token == 33:
            raise InputError("too far")
        self.token = token + 1


def test_a_guide_and_a_bias_steer_only_their_own_reply(weights):
    engine = engine_for(weights)
    guided = engine.submit(Request([1, 2], 9, Sampling(1.0), logit_bias={9: 100}, guide=Counting()))
    biased, plain = answers(engine, Request([1, 2], 6, logit_bias={9: 100}), Request([1, 2], 6))
    assert guided.output == [30, 31, 32, 33] and str(guided.events[-1]) == "too far"
    assert tokens_of(biased) == [9] * 6 != tokens_of(plain)
    assert tokens_of(answers(engine, Request([1, 2], 6))[0]) == tokens_of(plain)


def test_knobs_change_in_mid_reply(weights):
    engine = engine_for(weights)
    [greedy] = answers(engine, Request([1, 2], 12))
    job = engine.submit(Request([1, 2], 12))
    while len(job.output) < 4:
        engine.step()
    job.set_sampling(Sampling(100.0, seed=1))
    changed = tokens_of(list(engine.events(job)))
    assert changed[:4] == tokens_of(greedy)[:4] and changed[4] != tokens_of(greedy)[4]
