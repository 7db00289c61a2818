"""Turns a scheduled step into tensors, and runs it."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from localmla.checkpoint.cache_specs import PAGE_TOKENS
from localmla.engine.cache.pages import PagedCache
from localmla.engine.kernels.batch import PADDING, Batch, Span
from localmla.engine.kernels.interface import Kernels
from localmla.engine.kernels.weights import Routing
from localmla.engine.model.decoder import Decoder, Spill
from localmla.engine.model.mtp import PredictionLayer, Predictor
from localmla.engine.model.rope import rotation_table
from localmla.engine.offload.report import ExpertReport
from localmla.engine.planning.footprint import LOGIT_ROWS
from localmla.engine.planning.plan import CHECKED_ROWS, Plan
from localmla.engine.request import Sampling
from localmla.engine.sampling.state import SamplerState, score
from localmla.engine.scheduler.sequence import LAST_SAMPLED, Seat, Work
from localmla.errors import ResourceError
from localmla.reporting import Reporter


class StepLostError(ResourceError):
    """The steps under way gave no usable result. After `rewind`, they can be launched again."""


class Outcome(NamedTuple):
    tokens: list[int]  # for the work that samples, in order
    kept: list[Tensor]  # logits or scores, for the work that asks for either, in order
    routed: np.ndarray | None = None  # [rows, sparse layers, top_k], if anyone asked


ROW_PARTS = 4  # see `rows_of`
Pending = Callable[[], Outcome]  # waits until the step has run


class Runner:
    """Holds what lasts from step to step: the cache, and a row of state for each slot."""

    runs_ahead = False  # whether the next step is launched before the last one's tokens are read
    keeps_rounding = False  # whether guesses beside a token leave its logits the same to the bit

    def __init__(
        self, decoder: Decoder, kernels: Kernels, plan: Plan, spill: Spill | None = None
    ) -> None:
        self.decoder = decoder
        self.kernels = kernels
        self.plan = plan
        self.spill = spill
        self.device = decoder.head.codes.device
        spec = decoder.architecture.attention
        self.caches = [
            PagedCache.create(
                spec.cache, plan.pages, plan.cache_type, layer.attention_output.codes.device
            )
            for layer in decoder.layers
        ]
        self._trace: Tensor | None = None
        self._picks: list[Tensor] = []  # of the last forward pass, for each sparse layer
        self.rotations = rotation_table(spec.rope, plan.context, self.device)
        slots = plan.max_sequences + 1  # the last is for padding, which can be a whole chunk
        self.block_table = self._zeros(
            slots, max(plan.pages_per_sequence, plan.chunk // PAGE_TOKENS)
        )
        slots += (CHECKED_ROWS - 1) * (plan.speculate != "off")  # and then one for each guess
        self.sampler = SamplerState.create(slots, decoder.architecture.vocabulary, self.device)
        self._seated: dict[int, Seat] = {}  # by slot
        self._listed = [0] * plan.max_sequences  # how many of the seat's pages are in the table
        self._confirmed: dict[int, int] = {}  # by slot, the guess's slot that it is to adopt
        self.last_sampled = self._zeros(slots)
        self.predictor: Predictor | None = None

    def predict_with(self, weights: PredictionLayer, spill: Spill | None) -> None:
        self.predictor = Predictor(weights, self.decoder, self.kernels, self.plan)
        self._predictor_spill = spill
        self.caches = [*self.caches, self.predictor.cache]
        self._greedy = torch.tensor([Sampling().params(0.0)] * CHECKED_ROWS, device=self.device)

    def warm_up(self, threads: int, reporter: Reporter) -> None:
        """Do now what would hold up the first steps."""

    def launch(self, step: list[Work]) -> Pending:
        self.reserve(step[0].extent)
        for work in step[: len(step) - step[-1].guess]:
            self._prepare(work)
        return self._launch(step)

    def confirm(self, guess: Work) -> None:
        """The job goes on from the token that was sampled after it."""
        self._confirmed[guess.seat.slot] = sampler_lane(guess, self.plan.max_sequences)

    def predict(self, step: list[Work]) -> list[int]:
        """The MTP layer's likeliest token after each work's one."""
        for work in step:
            self._list_pages(work.seat)
        return self._predict(step).tolist()[: len(step)]

    def reserve(self, pages: int) -> None:
        """The next step may write to so many."""

    def rewind(self) -> None:
        """Each slot goes back to the last token that its job has got."""
        self._seated.clear()

    def expert_report(self) -> ExpertReport | None:
        """None for a model with no experts. Here none ever moves, and nothing is timed."""
        routers = [layer.router for layer in self.decoder.layers if layer.router]
        if not routers:
            return None
        uses = np.stack([router.usage.cpu().numpy() for router in routers])
        in_vram = np.zeros(uses.shape, bool)
        in_vram[:, : self.plan.resident_experts] = self.plan.gpu_layers > 0
        return ExpertReport(uses, in_vram, hits=int(uses[in_vram].sum()))

    def follow(self, trace: np.ndarray) -> None:
        """For measuring: the token at each position gets this row's experts, round and round."""
        self._trace = torch.from_numpy(trace).transpose(0, 1).contiguous().to(self.device)

    def close(self) -> None:
        """Stop whatever still uses the weights."""

    def _prepare(self, work: Work) -> None:
        seat, slot = work.seat, work.seat.slot
        if self._seated.get(slot) is not seat:
            self._begin(work)
        self._list_pages(seat)
        if work.copy:
            for cache in self.caches:
                cache.copy_page(*work.copy)
        if work.params and work.job.allowed is not None:
            self._write(self.sampler.allowed[slot], work.job.allowed)

    def _list_pages(self, seat: Seat) -> None:
        if self._listed[seat.slot] < (count := len(seat.pages)):
            self._write(self.block_table[seat.slot, :count], np.array(seat.pages, np.int32))
            self._listed[seat.slot] = count

    def _prepare_sampler(self, step: list[Work]) -> None:
        """After the layers are launched, so that a GPU does not wait for it."""
        while self._confirmed:
            self.sampler.adopt(*self._confirmed.popitem())
        guesses = step[len(step) - step[-1].guess :]
        for _, own in itertools.groupby(guesses, lambda work: work.job):
            self._prepare_guesses(list(own))

    def _prepare_guesses(self, guesses: list[Work]) -> None:
        """Each samples in a slot of its own, as if the guesses up to it had been sampled."""
        first = sampler_lane(guesses[0], self.plan.max_sequences)
        self.sampler.branch(guesses[0].seat.slot, first, [work.tokens[0] for work in guesses])
        if guesses[0].allowed is not None:
            masks = np.stack([work.allowed for work in guesses])
            self._write(self.sampler.allowed[first : first + len(masks)], masks)

    def _begin(self, work: Work) -> None:
        job, slot, vocabulary = work.job, work.seat.slot, self.sampler.seen.shape[1]
        seen, bias = np.zeros(vocabulary, np.int32), np.zeros(vocabulary, np.float32)
        seen[np.asarray(job.request.prompt)] = 1
        np.add.at(seen, job.output, 2)
        bias[list(job.request.logit_bias)] = list(job.request.logit_bias.values())
        self._write(self.sampler.seen[slot], seen)
        self._write(self.sampler.bias[slot], bias)
        self.sampler.allowed[slot] = -1
        self.last_sampled[slot] = job.tokens[-1]
        self._confirmed.pop(slot, None)
        self._seated[slot], self._listed[slot] = work.seat, 0

    def _launch(self, step: list[Work]) -> Pending:
        spans = spans_of(step)
        rows = self._upload(rows_of(step, spans[-1].rows.stop, self.plan.max_sequences))
        x, tokens = self._forward(rows, spans, self.spill), rows[0, :0]
        self._prepare_sampler(step)
        pairs = list(zip(step, spans, strict=True))
        last_rows = [span.rows.stop - 1 for work, span in pairs if work.params]
        last = self._upload(np.array(last_rows, int))
        if last_rows:
            params = self._upload(
                np.array([work.params for work in step if work.params], np.float32)
            )
            logits = self.decoder.logits(self.kernels, x.index_select(0, last))
            tokens = self._sample(logits, params, rows[3].index_select(0, last))
        if self.predictor:
            following = self._upload(_following(step))
            following[last] = tokens
            self.predictor.follow(x, following, self._batch(rows, spans), last)
        kept, sampled = [], 0
        for work, span in pairs:
            if work.job.request.keep_logits:
                kept.append(self._all_logits(x[span.rows]))
            elif work.is_scored and work.params:
                own = slice(sampled, sampled + 1)
                kept.append(score(logits[own], tokens[own], work.job.request.logprobs or 0))
            elif work.is_scored:
                kept.append(self._score_prompt(work, x[span.rows]))
            sampled += bool(work.params)
        return self._download(tokens, kept, self._routed(step))

    def _forward(self, rows: Tensor, spans: tuple[Span, ...], spill: Spill | None) -> Tensor:
        return self._run_layers(*self._embed(rows, spans), spill, range(len(self.decoder.layers)))

    def _embed(self, rows: Tensor, spans: tuple[Span, ...]) -> tuple[Tensor, Batch]:
        tokens, _, slots, _ = rows
        if self.runs_ahead:
            sampled = self.last_sampled.index_select(0, slots)
            tokens = torch.where(tokens == LAST_SAMPLED, sampled, tokens).clamp_(min=0)
        self._picks = []
        return self.decoder.embed(self.kernels, tokens), self._batch(rows, spans)

    def _batch(self, rows: Tensor, spans: tuple[Span, ...]) -> Batch:
        return Batch(spans, rows[1], rows[2], rows[2], rows[2], (self.block_table,), self.rotations)

    def _predict(self, step: list[Work]) -> Tensor:
        rows = self._upload(rows_of(step, len(step), self.plan.max_sequences))
        return self._likeliest(rows, spans_of(step), self._predictor_spill)

    def _likeliest(self, rows: Tensor, spans: tuple[Span, ...], spill: Spill | None) -> Tensor:
        """By the sampler, in the slot for padding, since torch's `argmax` would wake threads."""
        assert self.predictor
        logits = self.predictor.logits(rows[0], self._batch(rows, spans), spill)
        nowhere = torch.full_like(rows[2], self.plan.max_sequences)
        return self.kernels.sample(logits, self._greedy[: len(logits)], nowhere, self.sampler)

    def _run_layers(
        self, x: Tensor, batch: Batch, spill: Spill | None, layers: Sequence[int]
    ) -> Tensor:
        self.decoder.run_layers(
            self.kernels, x, batch, self.caches, layers, self._note_routing, spill
        )
        return x

    def _note_routing(self, routing: Routing, batch: Batch) -> Routing:
        if self._trace is not None:
            own = self._trace[len(self._picks)].to(routing.experts.device)
            routing = routing._replace(experts=own.index_select(0, batch.positions % len(own)))
        self._picks.append(routing.experts)
        return routing

    def _routed(self, step: list[Work]) -> Tensor | None:
        wanted = self._picks and any(work.job.request.keep_routing for work in step)
        return torch.stack([picks.to(self.device) for picks in self._picks], 1) if wanted else None

    def _all_logits(self, x: Tensor) -> Tensor:
        """On the host, since a whole chunk's would not fit the device's plan."""
        out = torch.empty(len(x), self.decoder.architecture.vocabulary, dtype=torch.float32)
        for rows, target in zip(x.split(LOGIT_ROWS), out.split(LOGIT_ROWS), strict=True):
            target.copy_(self.decoder.logits(self.kernels, rows))
        return out

    def _score_prompt(self, work: Work, x: Tensor) -> Tensor:
        targets = self._upload(np.array(work.job.tokens[work.start + 1 : work.end + 1]))
        pieces = zip(x.split(LOGIT_ROWS), targets.split(LOGIT_ROWS), strict=True)
        alternatives = work.job.request.logprobs or 0
        return torch.cat(
            [
                score(self.decoder.logits(self.kernels, rows), own, alternatives)
                for rows, own in pieces
            ]
        )

    def _sample(self, logits: Tensor, params: Tensor, slots: Tensor) -> Tensor:
        tokens = self.kernels.sample(logits, params, slots, self.sampler)
        if self.runs_ahead:
            self.last_sampled[slots] = tokens
        return tokens

    def _write(self, target: Tensor, array: np.ndarray) -> None:
        if target.is_cpu:  # torch would wake threads of its own
            target.numpy()[:] = array
        else:
            target.copy_(torch.from_numpy(array).pin_memory(), non_blocking=True)

    def _upload(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device)

    def _download(self, tokens: Tensor, kept: list[Tensor], routed: Tensor | None) -> Pending:
        picks = None if routed is None else routed.cpu().numpy()
        return lambda: Outcome(tokens.tolist(), kept, picks)

    def _zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=torch.int32, device=self.device)


def spans_of(step: Sequence[Work]) -> tuple[Span, ...]:
    spans, row = [], 0
    for work in step:
        spans.append(Span(row, len(work.tokens), work.seat.slot, work.start))
        row += len(work.tokens)
    return tuple(spans)


def sampler_lane(work: Work, padding_lane: int) -> int:
    return padding_lane + work.guess if work.guess else work.seat.slot


def rows_of(step: Sequence[Work], count: int, padding_lane: int) -> np.ndarray:
    """int32 `[ROW_PARTS, count]`: tokens, positions, slots and the sampler's slots, padded."""
    rows = np.empty((ROW_PARTS, count), np.int32)
    rows[:] = [[0], [PADDING], [padding_lane], [padding_lane]]
    for work, span in zip(step, spans_of(step), strict=True):
        rows[0, span.rows] = work.tokens
        rows[1, span.rows] = np.arange(span.start, span.end)
        rows[2:, span.rows] = [[span.slot], [sampler_lane(work, padding_lane)]]
    return rows


def _following(step: Sequence[Work]) -> np.ndarray:
    """The token after each row's, or 0 where the step samples it."""
    tokens = ([*work.tokens[1:], 0 if work.params else work.job.tokens[work.end]] for work in step)
    return np.concatenate(list(tokens), dtype=np.int32)
