"""Runs steps on the Triton kernels: decode as one graph replay, a step ahead of the host."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from localmla.engine.batch import PADDING, Span
from localmla.engine.decoder import Decoder
from localmla.engine.experts.handoff import HandOff
from localmla.engine.experts.spill import HostSpill
from localmla.engine.kernels.gpu.backend import LONGEST_DECODED_SPAN, GpuKernels
from localmla.engine.kernels.gpu.common import power_of_two
from localmla.engine.plan import LOGIT_ROWS, Plan
from localmla.engine.request import KNOBS, Sampling
from localmla.engine.runner import Outcome, Pending, Runner, rows_of
from localmla.engine.scheduler import Work
from localmla.reporting import Reporter


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: Tensor  # int32: the batch's rows, then the bits of its knobs
    logits: Tensor
    tokens: Tensor


class GpuRunner(Runner):
    runs_ahead = True
    kernels: GpuKernels

    def __init__(
        self, decoder: Decoder, kernels: GpuKernels, plan: Plan, spill: HostSpill | None
    ) -> None:
        super().__init__(decoder, kernels, plan, spill)
        self._buckets = _powers_of_two(plan.lanes)
        self._graphs: dict[int, _Graph] = {}
        mixture = decoder.architecture.mixture
        self._hand_off = None
        if spill and mixture:
            self._hand_off = HandOff(spill, kernels, self._buckets[-1], mixture.top_k)

    def warm_up(self, threads: int, reporter: Reporter) -> None:
        """Compile and load every kernel that a step can need, and capture the graphs."""
        with (
            reporter.task("Preparing the GPU's kernels (slow only the first time)", 1) as advance,
            self.kernels.card.compile_only(threads, advance),
        ):
            self.rehearse()
        self.rehearse(self._hand_off is not None)
        pool = torch.cuda.graph_pool_handle()
        for size in reversed(self._buckets):
            inputs = self._upload(self._inputs_of([], size))
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), pool):
                self._graphs[size] = _Graph(graph, inputs, *self._decode(inputs))
            self._replay([], size)()

    def rehearse(self, announce: bool = False) -> None:
        """Launch every variant of every kernel, on padding. Each power of two may have one."""
        for spans in self._rehearsed_spans():
            rows = self._upload(rows_of([], spans[-1].rows.stop, self.plan.lanes))
            x = self._forward(rows, spans, None)
            self.decoder.logits(self.kernels, x[:LOGIT_ROWS])
        for size in self._buckets:
            if announce and self._hand_off:
                self._hand_off.announce(size)
            self._decode(self._upload(self._inputs_of([], size)))

    def close(self) -> None:
        torch.cuda.synchronize()
        self._graphs.clear()
        if self._hand_off:
            self._hand_off.close()

    def _rehearsed_spans(self) -> Iterator[tuple[Span, ...]]:
        lanes = self.plan.lanes
        for count in _powers_of_two(min(self.plan.chunk, lanes * self.plan.context)):
            yield (Span(0, count, lanes, 0),)
        for count in _powers_of_two(lanes * LONGEST_DECODED_SPAN):
            yield self._singles(count)

    def _singles(self, count: int) -> tuple[Span, ...]:
        return tuple(Span(row, 1, self.plan.lanes, PADDING) for row in range(count))

    def _launch(self, step: list[Work]) -> Pending:
        if all(len(work.tokens) == 1 and work.knobs for work in step):
            return self._replay(step, power_of_two(len(step)))
        return super()._launch(step)

    def _replay(self, step: list[Work], size: int) -> Pending:
        graph = self._graphs[size]
        inputs = torch.from_numpy(self._inputs_of(step, size)).pin_memory()
        graph.inputs.copy_(inputs, non_blocking=True)
        if self._hand_off:
            self._hand_off.announce(size)
        graph.graph.replay()
        rows = (row for row, work in enumerate(step) if work.job.request.keep_logits)
        return self._download(graph.tokens[: len(step)], [graph.logits[row, None] for row in rows])

    def _inputs_of(self, step: list[Work], size: int) -> np.ndarray:
        knobs = [work.knobs for work in step] + [Sampling().knobs(0)] * (size - len(step))
        bits = np.array(knobs, np.float32).view(np.int32)
        return np.concatenate([rows_of(step, size, self.plan.lanes).ravel(), bits.ravel()])

    def _decode(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        size = len(inputs) // (3 + KNOBS)
        rows, knobs = inputs[: 3 * size].view(3, size), inputs[3 * size :].view(size, KNOBS)
        x = self._forward(rows, self._singles(size), self._hand_off)
        logits = self.decoder.logits(self.kernels, x)
        return logits, self._sample(logits, knobs.view(torch.float32), rows[2])

    def _upload(self, array: np.ndarray) -> Tensor:
        if self.device.type == "cpu":  # only compiling, for a card that is not here
            return torch.from_numpy(array)
        return torch.from_numpy(array).pin_memory().to(self.device, non_blocking=True)

    def _download(self, tokens: Tensor, logits: list[Tensor]) -> Pending:
        tokens, *logits = (tensor.to("cpu", non_blocking=True) for tensor in (tokens, *logits))
        done = torch.cuda.Event()
        done.record()

        def outcome() -> Outcome:
            done.synchronize()
            if self._hand_off and self._hand_off.timed_out():
                torch.cuda.synchronize()
                raise self._hand_off.recover()
            return Outcome(tokens.tolist(), [rows.clone() for rows in logits])

        return outcome


def _powers_of_two(most: int) -> list[int]:
    """Up to the first that is at least `most`."""
    return [1 << power for power in range(power_of_two(most).bit_length())]
