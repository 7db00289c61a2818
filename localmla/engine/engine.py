"""The loop that every front end drives: submit, step, read events."""

import time
from collections.abc import Generator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from localmla.engine.events import (
    Event,
    Finished,
    FinishReason,
    Load,
    Logprobs,
    PromptProgress,
    Token,
)
from localmla.engine.kernels.interface import NOT_FINITE
from localmla.engine.request import Request, check_length
from localmla.engine.runner.runner import Outcome, Pending, Runner, StepLostError, spans_of
from localmla.engine.sampling.state import allowed_by, logprobs_of
from localmla.engine.scheduler.scheduler import Scheduler
from localmla.engine.scheduler.sequence import Job, Work
from localmla.engine.speculation.speculator import Speculator
from localmla.errors import InputError, LocalmlaError, ModelError, ResourceError
from localmla.sizes import ceil_div

if TYPE_CHECKING:
    from localmla.engine.cache.disk.keeper import Keeper


class Engine:
    """For use by one thread at a time."""

    def __init__(self, runner: Runner) -> None:
        self.architecture = runner.decoder.architecture
        self.plan = runner.plan
        self.scheduler = Scheduler(runner.plan)
        self.speculator = Speculator.for_runner(runner)
        self.keeper: Keeper | None = None  # of the prefix cache on disk
        self._runner: Runner | None = runner
        self._in_flight: tuple[list[Work], Pending] | None = None

    @property
    def runner(self) -> Runner:
        if self._runner is None:
            raise LocalmlaError("This model is closed. Use it inside its `with` block.")
        return self._runner

    def submit(self, request: Request) -> Job:
        count, context = len(request.prompt), self.plan.context
        check_length(count, context, self.architecture.max_context)
        vocabulary = self.architecture.vocabulary
        for token in (*request.prompt, *request.script, *request.logit_bias):
            if type(token) is not int or not 0 <= token < vocabulary:
                raise InputError(f"{token!r} is no token id. They run from 0 to {vocabulary - 1}.")
        room = max(1, context - count)
        job = Job(request, min(request.max_tokens or room, room))
        self._consult_guide(job)
        self.scheduler.add(job)
        if self.keeper:
            self.keeper.watch(self.scheduler, job)
        return job

    def cancel(self, job: Job) -> None:
        job.ended = True
        self.scheduler.remove(job)

    def load(self) -> Load:
        return self.scheduler.load()

    def step(self) -> None:
        """Launch a step, and add the events of one that has run to its jobs."""
        runner = self.runner
        try:
            if self._in_flight and self._awaits(self._in_flight[0]):
                awaited, self._in_flight = self._in_flight, None
                self._receive(*awaited)
            if self.keeper:
                self.keeper.advance(self.scheduler)
            step = self.scheduler.next_step()
            if self.speculator:
                step = self.speculator.with_guesses(step, self.scheduler)
            launched = (step, runner.launch(step)) if step else None
            if runner.runs_ahead:
                launched, self._in_flight = self._in_flight, launched
            if launched:
                self._receive(*launched)
        except BaseException as error:
            self._start_afresh()
            if isinstance(error, torch.OutOfMemoryError):
                raise ResourceError(
                    "The GPU ran out of memory: another program has taken some since the model "
                    "loaded. Close it, or start again with a lower --vram."
                ) from None
            raise

    def events(self, job: Job) -> Generator[Event, None, None]:
        """Step until the job ends. Closing the generator cancels the job."""
        try:
            while job.events or not job.ended:
                if not job.events:
                    self.step()
                elif isinstance(event := job.events.popleft(), LocalmlaError):
                    raise event
                else:
                    yield event
        finally:
            self.cancel(job)

    def logits(self, tokens: Sequence[int], prompt_tokens: int | None = None) -> Tensor:
        """Every token's logits. Those after the first `prompt_tokens` are fed one at a time."""
        prompt, script = tokens[:prompt_tokens], tokens[prompt_tokens or len(tokens) :]
        job = self.submit(Request(prompt, len(script) + 1, script=script, keep_logits=True))
        for _ in self.events(job):
            pass
        return torch.cat(job.logits)

    def close(self) -> None:
        try:
            if self.keeper:
                self.keeper.close(self.scheduler)
        finally:
            if self._runner:
                self._runner.close()
            self._runner = self._in_flight = self.keeper = self.speculator = None

    def _awaits(self, step: list[Work]) -> bool:
        """Whether the next step needs this one's tokens, for a guide's mask or for guesses."""
        guided = any(work.job.request.guide for work in step)
        return guided or bool(self.speculator and self.speculator.awaits(step))

    def _receive(self, step: list[Work], pending: Pending) -> None:
        """A lost step is tried once more, and so is the one after it. Ctrl-Z loses them."""
        try:
            outcome = pending()
        except StepLostError:
            self.runner.rewind()
            ahead, self._in_flight = self._in_flight[0] if self._in_flight else [], None
            for own in (step, ahead):
                if own := self.scheduler.still_seated(own):
                    self._deliver(own, self.runner.launch(own)())
        else:
            self._deliver(step, outcome)
            if self.speculator:
                self.speculator.saw_step(step)

    def _start_afresh(self) -> None:
        """After an interruption at any point, no page and no job under way can be trusted."""
        old, self.scheduler, self._in_flight = self.scheduler, Scheduler(self.plan), None
        self.scheduler.preemptions = old.preemptions
        for job in [*old.running, *old.waiting]:
            if job.cached_tokens is None:
                self.scheduler.add(job)
            else:
                self._fail(job, LocalmlaError("This reply was interrupted. Ask again."))

    def _deliver(self, step: list[Work], outcome: Outcome) -> None:
        tokens, kept = iter(outcome.tokens), iter(outcome.kept)
        now_s = time.perf_counter()
        for work, span in zip(step, spans_of(step), strict=True):
            job, request = work.job, work.job.request
            token = next(tokens) if work.params else None
            rows = next(kept) if request.keep_logits or work.is_scored else None
            if work.guess and not self._confirms(work):
                continue
            self.scheduler.finish(work)
            if job.ended or work.end <= job.reported:
                continue
            new = slice(max(0, job.reported - work.start), None)
            in_prompt = job.reported < len(request.prompt)
            job.reported, routed, logprobs = work.end, None, None
            if rows is not None and request.keep_logits:
                job.logits.append(rows[new])
            elif rows is not None:
                logprobs = logprobs_of(rows if work.params else rows[new])
            if request.keep_routing and outcome.routed is not None:
                routed = outcome.routed[span.rows][new].tolist()
            if in_prompt:
                _report_progress(work, routed, None if work.params else logprobs)
                routed = None
            if token == NOT_FINITE:
                problem = "The model produced a NaN or infinite logit. Its weights may be damaged: "
                self._fail(job, ModelError(problem + "remove it and pull it again."))
            elif token is not None:
                job.token_times_s.append(now_s)
                self._accept(job, token, routed, logprobs[0] if logprobs else None)

    def _confirms(self, guess: Work) -> bool:
        """Whether the job has sampled that very token, and every guess before it."""
        job = guess.job
        if job.ended or list(guess.tokens) != job.tokens[guess.start :]:
            return False
        job.accepted_tokens += 1
        self.scheduler.confirm(guess)
        self.runner.confirm(guess)
        return True

    def _accept(
        self, job: Job, token: int, routed: list[Any] | None, logprobs: Logprobs | None
    ) -> None:
        job.add_sampled(token)
        if self.speculator:
            self.speculator.saw_token(job)
        stopped = token in job.request.stop_tokens
        if not stopped:
            job.events.append(Token(token_id=token, routed_experts=routed, logprobs=logprobs))
        if stopped or len(job.output) == job.max_tokens:
            finished = summarize(job, "stop" if stopped else "length")
            job.events.append(replace(finished, routed_experts=routed if stopped else None))
            self.cancel(job)
        elif guide := job.request.guide:
            try:
                guide.accept(token)
                self._consult_guide(job)
            except LocalmlaError as error:
                self._fail(job, error)

    def _consult_guide(self, job: Job) -> None:
        if guide := job.request.guide:
            job.allowed = allowed_by(guide, ceil_div(self.architecture.vocabulary, 32))

    def _fail(self, job: Job, error: LocalmlaError) -> None:
        job.events.append(error)
        self.cancel(job)


def _report_progress(work: Work, routed: list[Any] | None, logprobs: list[Logprobs] | None) -> None:
    total = len(work.job.request.prompt)
    if work.end != total - 1 or routed or logprobs:  # the last token follows at once
        event = PromptProgress(done=work.end, total=total, routed_experts=routed, logprobs=logprobs)
        work.job.events.append(event)


def summarize(job: Job, reason: FinishReason) -> Finished:
    first_s, last_s = job.token_times_s[0], job.token_times_s[-1]
    cached = job.cached_tokens or 0
    return Finished(
        finish_reason=reason,
        prompt_tokens=len(job.request.prompt),
        completion_tokens=len(job.output),
        prefill_tps=(len(job.request.prompt) - cached) / (first_s - job.submitted_s),
        cached_tokens=cached,
        drafted_tokens=job.drafted_tokens,
        accepted_tokens=job.accepted_tokens,
        decode_tps=(len(job.output) - 1) / (last_s - first_s) if last_s > first_s else 0.0,
    )
