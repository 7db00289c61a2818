"""Runs steps on the Triton kernels: decode as graph replays, a step ahead of the host."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from localmla.engine.kernels.batch import PADDING, Span
from localmla.engine.kernels.gpu.backend import LONGEST_DECODED_SPAN, GpuKernels
from localmla.engine.kernels.gpu.common import power_of_two
from localmla.engine.kernels.interface import Kernels
from localmla.engine.model.decoder import Decoder
from localmla.engine.offload.offload import Offload
from localmla.engine.offload.report import ExpertReport
from localmla.engine.offload.spill import HostSpill
from localmla.engine.options import Options
from localmla.engine.planning.footprint import LOGIT_ROWS
from localmla.engine.planning.plan import CHECKED_ROWS, Plan
from localmla.engine.request import SAMPLING_PARAMS, Sampling
from localmla.engine.runner.runner import ROW_PARTS, Outcome, Pending, Runner, rows_of
from localmla.engine.sampling.state import score
from localmla.engine.scheduler.sequence import Work
from localmla.reporting import Reporter

_Result = TypeVar("_Result")
_PADDING_KNOBS = Sampling().params(0)


class _Graph(NamedTuple):
    run_layers: Callable[[], None]
    sample: Callable[[], None]
    inputs: Tensor  # int32: the batch's rows, then the bits of its params
    residual: Tensor
    logits: Tensor
    tokens: Tensor
    picks: list[Tensor]


class _Prediction(NamedTuple):
    rows: Tensor
    replay: Callable[[], None]
    tokens: Tensor


class GpuRunner(Runner):
    runs_ahead = True
    kernels: GpuKernels

    def __init__(self, decoder: Decoder, kernels: Kernels, plan: Plan) -> None:
        super().__init__(decoder, kernels, plan)
        self.offload: Offload | None = None
        self._buckets = _powers_of_two(plan.sampled_rows)
        self._graphs: dict[tuple[int, bool], _Graph] = {}  # by size, and whether experts can miss
        self._predictions: dict[int, _Prediction] = {}  # by size
        self._in_vram = np.ones((0, 0), bool)

    def offload_to(self, host: HostSpill, options: Options, reporter: Reporter) -> None:
        self.offload = Offload(
            self.decoder, self.caches, self.kernels, host, self.plan, options, reporter
        )
        self.decoder, self.spill = self.offload.decoder, self.offload.streamer

    def warm_up(self, threads: int, reporter: Reporter) -> None:
        """Compile and load every kernel that a step can need, and capture the graphs."""
        with (
            reporter.task("Preparing the GPU's kernels (slow only the first time)", 1) as advance,
            self.kernels.device.compile_only(threads, advance),
        ):
            self.rehearse()
        self.rehearse(announce=True)
        self._capture()

    def rehearse(self, announce: bool = False) -> None:
        """Launch every variant of every kernel, on padding. Each power of two may have one."""
        if self.offload:
            self.offload.streamer.rehearsing = True
        layers = list(enumerate(self.decoder.layers))
        one_of_each = sorted({layer.kind: number for number, layer in reversed(layers)}.values())
        for spans in self._rehearsed_spans():
            rows = self._padding(spans[-1].rows.stop)
            x, batch = self._embed(rows, spans)
            self._run_layers(x, batch, self.spill, one_of_each)
            if self.predictor:
                self.predictor.follow(x, rows[0], batch)
            self.decoder.logits(self.kernels, x[:LOGIT_ROWS])
        for size in self._buckets:
            if announce and self.offload:
                self.offload.hand_off.announce(size)
            inputs = self._upload(self._inputs_of([], size))
            self._choose(inputs, *self._decode(inputs, misses=True))
        for size in self._predicted_sizes():
            self._likeliest(self._padding(size), self._singles(size), None)
        if self.offload:
            self.offload.streamer.rehearsing = False

    def reserve(self, pages: int) -> None:
        if self.offload:
            self._in_vram = self.offload.before_step(pages)

    def expert_report(self) -> ExpertReport | None:
        return self.offload.report() if self.offload else super().expert_report()

    def follow(self, trace: np.ndarray) -> None:
        super().follow(trace)
        self._capture()

    def close(self) -> None:
        torch.cuda.synchronize()
        self._graphs.clear()
        self._predictions.clear()
        if self.offload:
            self.offload.close()

    def _capture(self) -> None:
        self._graph_pool = torch.cuda.graph_pool_handle()
        for size in reversed(self._buckets):
            for misses in {False, self.offload is not None}:
                inputs = self._upload(self._inputs_of([], size))
                layers, (x, logits) = self._record(functools.partial(self._decode, inputs, misses))
                sample, tokens = self._record(functools.partial(self._choose, inputs, x, logits))
                graph = _Graph(layers, sample, inputs, x, logits, tokens, self._picks)
                self._graphs[size, misses] = graph
                self._run_graph([], size, misses).sample()  # the first replay is slow
        for size in [] if self.plan.predictor_spills else self._predicted_sizes():
            rows = self._padding(size)
            launch = functools.partial(self._likeliest, rows, self._singles(size), None)
            self._predictions[size] = _Prediction(rows, *self._record(launch))
            self._predictions[size].replay()
        if self.plan.speculate != "off":  # torch loads its kernels on first use
            self.sampler.branch(self.plan.max_sequences, self.plan.max_sequences + 1, [0, 0])
        torch.cuda.synchronize()

    def _record(self, launch: Callable[[], _Result]) -> tuple[Callable[[], None], _Result]:
        """A function that launches the same kernels again, and the tensors that they fill."""
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), self._graph_pool):
            return graph.replay, launch()

    def _rehearsed_spans(self) -> Iterator[tuple[Span, ...]]:
        slots = self.plan.max_sequences
        for count in _powers_of_two(min(self.plan.chunk, slots * self.plan.context)):
            yield (Span(0, count, slots, 0),)
        for count in _powers_of_two(slots * LONGEST_DECODED_SPAN):
            yield self._singles(count)

    def _singles(self, count: int) -> tuple[Span, ...]:
        return tuple(Span(row, 1, self.plan.max_sequences, PADDING) for row in range(count))

    def _padding(self, count: int) -> Tensor:
        return self._upload(rows_of([], count, self.plan.max_sequences))

    def _predicted_sizes(self) -> list[int]:
        return (
            _powers_of_two(min(self.plan.max_sequences, CHECKED_ROWS // 2))
            if self.predictor
            else []
        )

    def _predict(self, step: list[Work]) -> Tensor:
        if not (prediction := self._predictions.get(size := power_of_two(len(step)))):
            return super()._predict(step)
        self._write(prediction.rows, rows_of(step, size, self.plan.max_sequences))
        prediction.replay()
        return prediction.tokens

    def _launch(self, step: list[Work]) -> Pending:
        if not all(len(work.tokens) == 1 and work.params for work in step):
            return super()._launch(step)
        graph = self._run_graph(step, power_of_two(len(step)), misses=not self._in_vram.all())
        self._prepare_sampler(step)
        graph.sample()
        self._picks = graph.picks
        kept, routed = [], self._routed(step)
        for row, work in enumerate(step):
            if (request := work.job.request).keep_logits:
                kept.append(graph.logits[row, None])
            elif request.logprobs is not None:
                kept.append(
                    score(graph.logits[row, None], graph.tokens[row, None], request.logprobs)
                )
        return self._download(
            graph.tokens[: len(step)], kept, None if routed is None else routed[: len(step)]
        )

    def _run_graph(self, step: list[Work], size: int, misses: bool) -> _Graph:
        """Up to the logits."""
        graph = self._graphs[size, misses]
        self._write(graph.inputs, self._inputs_of(step, size))
        if misses and self.offload:
            self.offload.hand_off.announce(size)
        graph.run_layers()
        return graph

    def _routed(self, step: list[Work]) -> Tensor | None:
        return torch.stack(self._picks, 1) if self.offload else super()._routed(step)

    def _inputs_of(self, step: list[Work], size: int) -> np.ndarray:
        params = [work.params for work in step] + [_PADDING_KNOBS] * (size - len(step))
        bits = np.array(params, np.float32).view(np.int32)
        return np.concatenate([rows_of(step, size, self.plan.max_sequences).ravel(), bits.ravel()])

    def _decode(self, inputs: Tensor, misses: bool) -> tuple[Tensor, Tensor]:
        rows, params = _rows_and_knobs(inputs)
        hand_off = self.offload.hand_off if misses and self.offload else None
        x = self._forward(rows, self._singles(len(params)), hand_off)
        return x, self.decoder.logits(self.kernels, x)

    def _choose(self, inputs: Tensor, x: Tensor, logits: Tensor) -> Tensor:
        rows, params = _rows_and_knobs(inputs)
        tokens = self._sample(logits, params, rows[3])
        if self.predictor:
            self.predictor.follow(x, tokens, self._batch(rows, self._singles(len(params))))
        return tokens

    def _upload(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).pin_memory().to(self.device, non_blocking=True)

    def _download(self, tokens: Tensor, kept: list[Tensor], routed: Tensor | None) -> Pending:
        tokens, *kept = (tensor.to("cpu", non_blocking=True) for tensor in (tokens, *kept))
        picks = None if routed is None else routed.to("cpu", non_blocking=True).numpy()
        offload, in_vram = self.offload, self._in_vram
        done = torch.cuda.Event(blocking=not in_vram.all())  # the CPU has better things to do
        done.record()

        def outcome() -> Outcome:
            done.synchronize()
            if offload and picks is not None:
                offload.check_answers()
                offload.after_step(picks, in_vram)
            return Outcome(tokens.tolist(), [rows.clone() for rows in kept], picks)

        return outcome


def _rows_and_knobs(inputs: Tensor) -> tuple[Tensor, Tensor]:
    size = len(inputs) // (ROW_PARTS + SAMPLING_PARAMS)
    rows, params = inputs.split([ROW_PARTS * size, SAMPLING_PARAMS * size])
    return rows.view(ROW_PARTS, size), params.view(size, SAMPLING_PARAMS).view(torch.float32)


def _powers_of_two(most: int) -> list[int]:
    """Up to the first that is at least `most`."""
    return [1 << power for power in range(power_of_two(most).bit_length())]
