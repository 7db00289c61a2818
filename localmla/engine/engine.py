"""The loop that every front end drives: submit, step, read events."""

import time
from collections.abc import Generator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from localmla.engine.events import Event, Finished, FinishReason, PromptProgress, Token
from localmla.engine.kernels.interface import NOT_FINITE
from localmla.engine.request import Request, check_length
from localmla.engine.runner import Outcome, Pending, Runner, StepLostError, spans_of
from localmla.engine.scheduler import Job, Scheduler, Work
from localmla.errors import InputError, LocalmlaError, ModelError, ResourceError


class Engine:
    """For use by one thread at a time."""

    def __init__(self, runner: Runner) -> None:
        self.architecture = runner.decoder.architecture
        self.plan = runner.plan
        self.scheduler = Scheduler(runner.plan)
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
        for token in (*request.prompt, *request.script):
            if type(token) is not int or not 0 <= token < vocabulary:
                raise InputError(f"{token!r} is no token id. They run from 0 to {vocabulary - 1}.")
        room = max(1, context - count)
        job = Job(request, min(request.max_tokens or room, room))
        self.scheduler.add(job)
        return job

    def cancel(self, job: Job) -> None:
        job.ended = True
        self.scheduler.remove(job)

    def step(self) -> None:
        """Launch a step, and add the events of one that has run to its jobs."""
        runner = self.runner
        try:
            step = self.scheduler.next_step()
            launched = (step, runner.launch(step)) if step else None
            if runner.runs_ahead:
                launched, self._in_flight = self._in_flight, launched
            if launched:
                self._deliver(launched[0], self._await(*launched))
        except BaseException as error:
            # Their tokens are counted as fed, and the cache may not hold them.
            for job in list(self.scheduler.running):
                self._fail(job, LocalmlaError("This reply was interrupted. Ask again."))
            self._in_flight = None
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
        if self._runner:
            self._runner.close()
        self._runner = self._in_flight = None

    def _await(self, step: list[Work], pending: Pending) -> Outcome:
        """A lost step is tried once more, and so is the one after it. Ctrl-Z loses them."""
        try:
            return pending()
        except StepLostError:
            ahead = self._in_flight[0] if self._in_flight else []
        self.runner.rewind(ahead + step)
        outcome = self.runner.launch(step)()
        self._in_flight = (ahead, self.runner.launch(ahead)) if ahead else None
        return outcome

    def _deliver(self, step: list[Work], outcome: Outcome) -> None:
        tokens, logits = iter(outcome.tokens), iter(outcome.logits)
        now_s = time.perf_counter()
        for (job, start, fed, knobs), span in zip(step, spans_of(step), strict=True):
            token = next(tokens) if knobs else None
            if job.request.keep_logits:
                job.logits.append(next(logits))
            if job.ended:
                continue
            routed = None
            if job.request.keep_routing and outcome.routed is not None:
                routed = outcome.routed[span.rows].tolist()
            if start < len(job.request.prompt):
                total = len(job.request.prompt)
                done = start + len(fed)
                job.events.append(PromptProgress(done=done, total=total, routed_experts=routed))
                routed = None
            if token == NOT_FINITE:
                problem = "The model produced a NaN or infinite logit. Its weights may be damaged: "
                self._fail(job, ModelError(problem + "remove it and pull it again."))
            elif token is not None:
                job.token_times_s.append(now_s)
                self._accept(job, token, routed)

    def _accept(self, job: Job, token: int, routed: list[Any] | None) -> None:
        job.output.append(token)
        stopped = token in job.request.stop_tokens
        if not stopped:
            job.events.append(Token(token_id=token, routed_experts=routed))
        if stopped or len(job.output) == job.max_tokens:
            finished = summarize(job, "stop" if stopped else "length")
            job.events.append(replace(finished, routed_experts=routed if stopped else None))
            self.cancel(job)

    def _fail(self, job: Job, error: LocalmlaError) -> None:
        job.events.append(error)
        self.cancel(job)


def summarize(job: Job, reason: FinishReason) -> Finished:
    first_s, last_s = job.token_times_s[0], job.token_times_s[-1]
    return Finished(
        finish_reason=reason,
        prompt_tokens=len(job.request.prompt),
        completion_tokens=len(job.output),
        prefill_tps=len(job.request.prompt) / (first_s - job.submitted_s),
        decode_tps=(len(job.output) - 1) / (last_s - first_s) if last_s > first_s else 0.0,
    )
