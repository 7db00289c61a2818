"""What an executor is, and the plain one, which launches each kernel from Python."""

import functools
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from localmla.engine.kernels.batch import Span
from localmla.engine.model.decoder import Offloader
from localmla.engine.runner.input_batch import InputBatch, Rows, spans_of
from localmla.engine.runner.io import Io
from localmla.engine.runner.model import Activations, Model
from localmla.engine.runner.ngram_feed import NgramFeed
from localmla.engine.sampling.sampler import Sampler
from localmla.engine.scheduler.step import ScheduledTokens, Step
from localmla.engine.speculation.mtp import MtpHead


class Sampled(NamedTuple):
    """A row for each entry that samples, in order. Rows of padding may follow."""

    logits: Tensor
    tokens: Tensor


class Forward(NamedTuple):
    """A step whose layers have been launched."""

    activations: Activations
    sample: Callable[[], Sampled]  # launches the rest


class Executor(Protocol):
    def forward(self, step: Step) -> Forward: ...

    def draft(self, entries: list[ScheduledTokens]) -> Tensor:
        """The MTP layer's likeliest token after each entry's one token."""


class EagerExecutor:
    """Runs any step. The other executors record its calls, and replay them for decode."""

    def __init__(
        self,
        model: Model,
        inputs: InputBatch,
        sampler: Sampler,
        io: Io,
        offloader: Offloader | None,
        mtp: MtpHead | None,
    ) -> None:
        self.model, self.inputs, self.sampler, self.io = model, inputs, sampler, io
        self.offloader, self.mtp = offloader, mtp
        self.ngrams = NgramFeed(model, io, sampler.last_sampled)

    def forward(self, step: Step) -> Forward:
        spans = spans_of(step.entries)
        rows = self.inputs.upload(step.entries, spans[-1].rows.stop)
        if self.offloader and self.model.decoder.visits_before_ngrams:
            begun = self.begin_layers(rows, spans, self.offloader)  # whose experts stream meanwhile
            self.ngrams.fill(step, sleeps=True)
            activations = self.model.resume(begun, self.offloader)
        else:
            self.ngrams.fill(step, sleeps=self.offloader is not None)
            activations = self.run_layers(rows, spans, self.offloader, not self._only_caches(step))
        return self.with_sampling(step, rows, activations)

    def draft(self, entries: list[ScheduledTokens]) -> Tensor:
        return self.run_mtp(self.inputs.upload(entries, len(entries)), spans_of(entries))

    def run_layers(
        self, rows: Rows, spans: tuple[Span, ...], offloader: Offloader | None, is_read: bool = True
    ) -> Activations:
        tokens = self.sampler.inputs(rows.tokens, rows.slots)
        return self.model.forward(tokens, self.model.batch(rows, spans), offloader, is_read=is_read)

    def begin_layers(
        self, rows: Rows, spans: tuple[Span, ...], offloader: Offloader | None
    ) -> Activations:
        """Only those that need no rows of the n-gram table. `Model.resume` runs the others."""
        tokens, batch = self.sampler.inputs(rows.tokens, rows.slots), self.model.batch(rows, spans)
        return self.model.forward(tokens, batch, offloader, self.model.decoder.visits_before_ngrams)

    def run_mtp(self, rows: Rows, spans: tuple[Span, ...], offloads: bool = True) -> Tensor:
        assert self.mtp
        logits = self.mtp.logits(rows.tokens, self.model.batch(rows, spans), offloads)
        return self.sampler.likeliest(logits, rows.slots)

    def with_sampling(self, step: Step, rows: Rows, activations: Activations) -> Forward:
        return Forward(
            activations, functools.partial(self._sample, step.entries, rows, activations)
        )

    def _only_caches(self, step: Step) -> bool:
        """Whether the step just fills the cache, on the CPU, where one layer's MLPs take long."""
        if self.model.device.type != "cpu" or self.offloader or self.mtp:
            return False
        return not any(
            entry.params or entry.wants_logprobs or entry.sequence.request.keep_logits
            for entry in step.entries
        )

    def _sample(
        self, entries: list[ScheduledTokens], rows: Rows, activations: Activations
    ) -> Sampled:
        """Only the last row of an entry that samples goes through the head."""
        batch, hidden, _ = activations
        pairs = zip(entries, batch.spans, strict=True)
        last_rows = [span.rows.stop - 1 for entry, span in pairs if entry.params]
        last, sampled = (
            self.io.upload(np.array(last_rows, int)),
            Sampled(hidden[:0], rows.tokens[:0]),
        )
        if last_rows:
            params = np.array([entry.params for entry in entries if entry.params], np.float32)
            logits = self.model.logits(hidden.index_select(0, last))
            slots = rows.sampler_slots.index_select(0, last)
            sampled = Sampled(logits, self.sampler.sample(logits, self.io.upload(params), slots))
        if self.mtp:
            following = self.io.upload(_following_tokens(entries))
            following[last] = sampled.tokens
            self.mtp.follow(hidden, following, batch, last)
        return sampled


def _following_tokens(entries: list[ScheduledTokens]) -> np.ndarray:
    """The token after each row's, or 0 where the step samples it."""
    tokens = [[*e.tokens[1:], 0 if e.params else e.sequence.tokens[e.end]] for e in entries]
    return np.concatenate(tokens, dtype=np.int32)
