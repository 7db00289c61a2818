"""Decode on the Triton kernels: two CUDA graph replays a step, for the layers and the sampler."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from localmla.engine.kernels.gpu.common import power_of_two
from localmla.engine.model.decoder import Offloader
from localmla.engine.offload.manager import OffloadManager
from localmla.engine.planning.plan import MAX_VERIFIED_TOKENS, Plan
from localmla.engine.request import SAMPLING_PARAMS
from localmla.engine.runner.executor import EagerExecutor, Forward, Sampled
from localmla.engine.runner.input_batch import ROW_FIELDS, Rows
from localmla.engine.runner.model import Activations
from localmla.engine.runner.prompt_graphs import PromptGraphs
from localmla.engine.sampling.sampler import GREEDY_PARAMS
from localmla.engine.scheduler.step import ScheduledTokens, Step
from localmla.platform.cuda import Cuda

_PADDING = Step([], [], 0)


class DecodeBatch:
    """Single tokens, padded to a fixed size, in tensors that keep their addresses."""

    def __init__(self, eager: EagerExecutor, size: int) -> None:
        self._eager, self._size = eager, size
        self._words = eager.io.upload(self._pack([]))  # the rows, then the parameters' bits
        rows, params = self._words.split([ROW_FIELDS * size, SAMPLING_PARAMS * size])
        self._rows = Rows(*rows.view(ROW_FIELDS, size).unbind())
        self._params = params.view(size, SAMPLING_PARAMS).view(torch.float32)
        self._spans = eager.inputs.single_spans(size)

    def load(self, entries: list[ScheduledTokens]) -> None:
        self._eager.io.write(self._words, self._pack(entries))

    def begin_layers(self, offloader: Offloader | None) -> Activations:
        return self._eager.begin_layers(self._rows, self._spans, offloader)

    def run_layers(
        self, offloader: Offloader | None, begun: Activations | None = None
    ) -> tuple[Activations, Tensor]:
        """Runs the layers, or those after the `begun` ones, and the head. With the logits."""
        if begun:
            activations = self._eager.model.resume(begun, offloader)
        else:
            activations = self._eager.run_layers(self._rows, self._spans, offloader)
        return activations, self._eager.model.logits(activations.hidden)

    def sample(self, activations: Activations, logits: Tensor) -> Tensor:
        tokens = self._eager.sampler.sample(logits, self._params, self._rows.sampler_slots)
        if mtp := self._eager.mtp:
            mtp.follow(activations.hidden, tokens, activations.batch)
        return tokens

    def run_mtp(self) -> Tensor:
        """Runs the MTP layer, leaving out any of its experts that are in RAM."""
        return self._eager.run_mtp(self._rows, self._spans, offloads=False)

    def _pack(self, entries: list[ScheduledTokens]) -> np.ndarray:
        params = [entry.params for entry in entries] + [GREEDY_PARAMS] * (self._size - len(entries))
        bits = np.array(params, np.float32).view(np.int32)
        return np.concatenate([self._eager.inputs.pack(entries, self._size).ravel(), bits.ravel()])


class _StepGraphs(NamedTuple):
    batch: DecodeBatch
    replay_first_layers: Callable[[], None] | None  # while the n-gram table's rows are read
    replay_layers: Callable[[], None]
    replay_sampler: Callable[[], None]
    activations: Activations
    sampled: Sampled

    def sample(self) -> Sampled:
        self.replay_sampler()
        return self.sampled


class _MtpGraph(NamedTuple):
    batch: DecodeBatch
    replay: Callable[[], None]
    tokens: Tensor


class CudaGraphExecutor:
    """It captures a graph for each power of two of tokens. The kernels must be warm by then."""

    def __init__(
        self,
        eager: EagerExecutor,
        cuda: Cuda,
        plan: Plan,
        offload: OffloadManager | None,
        prompts: PromptGraphs | None = None,
    ) -> None:
        self._eager, self._cuda, self._offload, self._prompts = eager, cuda, offload, prompts
        # By size, and by whether any expert is outside VRAM. The largest go first, so that the
        # others can reuse their memory.
        self._steps: dict[tuple[int, bool], _StepGraphs] = {}
        for size in reversed(decode_sizes(plan)):
            for offloads in {False, offload is not None}:
                self._steps[size, offloads] = self._capture_step(size, offloads)
                self._replay_layers(_PADDING, size, offloads).sample()  # the first replay is slow
        self._drafts: dict[int, _MtpGraph] = {}
        for size in [] if plan.offloads_mtp else draft_sizes(plan):
            batch = DecodeBatch(eager, size)
            self._drafts[size] = _MtpGraph(batch, *cuda.capture(batch.run_mtp))
            self._drafts[size].replay()
        cuda.synchronize()

    def forward(self, step: Step) -> Forward:
        if self._offload and self._offload.is_patient:
            return self._eager.forward(step)
        entries, offloads = step.entries, bool(self._offload and self._offload.has_misses)
        if not all(len(entry.tokens) == 1 and entry.params for entry in entries):
            return (self._prompts if self._prompts and not offloads else self._eager).forward(step)
        graphs = self._replay_layers(step, power_of_two(len(entries)), offloads)
        return Forward(graphs.activations, graphs.sample)

    def draft(self, entries: list[ScheduledTokens]) -> Tensor:
        if not (graph := self._drafts.get(power_of_two(len(entries)))):
            return self._eager.draft(entries)
        graph.batch.load(entries)
        graph.replay()
        return graph.tokens

    def _capture_step(self, size: int, offloads: bool) -> _StepGraphs:
        batch, capture = DecodeBatch(self._eager, size), self._cuda.capture
        offloader = self._offload.decode if self._offload and offloads else None
        first, begun = None, None
        if self._eager.model.decoder.visits_before_ngrams:
            first, begun = capture(functools.partial(batch.begin_layers, offloader))
        run_layers = functools.partial(batch.run_layers, offloader, begun)
        layers, (activations, logits) = capture(run_layers)
        sampler, tokens = capture(functools.partial(batch.sample, activations, logits))
        return _StepGraphs(batch, first, layers, sampler, activations, Sampled(logits, tokens))

    def _replay_layers(self, step: Step, size: int, offloads: bool) -> _StepGraphs:
        graphs = self._steps[size, offloads]
        graphs.batch.load(step.entries)
        if self._offload and offloads:
            self._offload.decode.announce(size)
        self._eager.ngrams.fill(step, sleeps=offloads, meanwhile=graphs.replay_first_layers)
        graphs.replay_layers()
        return graphs


def decode_sizes(plan: Plan) -> list[int]:
    return powers_of_two(plan.sampled_rows)


def draft_sizes(plan: Plan) -> list[int]:
    """The batch sizes of the MTP layer, which gets a token from each sequence that speculates."""
    return powers_of_two(min(plan.max_sequences, MAX_VERIFIED_TOKENS // 2)) if plan.uses_mtp else []


def powers_of_two(most: int) -> list[int]:
    """Up to the first that is at least `most`."""
    return [1 << power for power in range(power_of_two(most).bit_length())]
