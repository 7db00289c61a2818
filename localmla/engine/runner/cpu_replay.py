"""Decode on the C++ kernels: a step's native calls are recorded once, and then replayed."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from localmla.engine.kernels.cpu.backend import CpuKernels, Recording
from localmla.engine.runner.executor import EagerExecutor, Forward
from localmla.engine.runner.input_batch import Rows
from localmla.engine.runner.model import Activations
from localmla.engine.scheduler.step import ScheduledTokens, Step

# There is a recording for each size of step, and each holds every layer's activations. So many stay
# whatever their sizes, and more while they have so few rows: those of all steps of 1 to 8 tokens.
_KEPT_RECORDINGS, _KEPT_ROWS = 4, 36
# torch functions that neither read nor write a tensor's numbers. `__get__` is any property.
_HARMLESS = {"__get__", "__len__", "data_ptr", "dim", "is_contiguous", "numel", "size", "stride"}
_HARMLESS |= {"element_size", "empty", "empty_like", "new_empty"}
_VIEWS = {"__getitem__", "chunk", "narrow", "split", "unbind", "unflatten", "view"}


class _Recorded(NamedTuple):
    packed_rows: Tensor
    rows: Rows
    recording: Recording
    activations: Activations


class CpuReplayExecutor:
    """The CPU's form of a CUDA graph. Python would take a sixth of a small model's step."""

    def __init__(self, eager: EagerExecutor, kernels: CpuKernels, replays: bool) -> None:
        """Steps that need the host between layers cannot be replayed, and run eagerly."""
        self._eager, self._kernels, self._replays = eager, kernels, replays
        self._recorded: dict[int, _Recorded] = {}  # by size, least recently used first

    def forward(self, step: Step) -> Forward:
        # With draft tokens, each token's sums keep the order that they have in a step of its own.
        self._kernels.machine.token_by_token = bool(step.drafts)
        if not self._replays or len(step.scheduled[-1].tokens) > 1:
            return self._eager.forward(step)
        size = len(entries := step.entries)
        recorded = self._recorded.pop(size) if size in self._recorded else self._record(size)
        self._recorded[size] = recorded
        while len(self._recorded) > _KEPT_RECORDINGS and sum(self._recorded) > _KEPT_ROWS:
            del self._recorded[next(iter(self._recorded))]
        self._eager.io.write(recorded.packed_rows, self._eager.inputs.pack(entries, size))
        self._eager.ngrams.fill(step)
        recorded.recording.replay()
        return self._eager.with_sampling(step, recorded.rows, recorded.activations)

    def draft(self, entries: list[ScheduledTokens]) -> Tensor:
        return self._eager.draft(entries)

    def _record(self, size: int) -> _Recorded:
        inputs = self._eager.inputs
        rows = Rows(*(packed_rows := torch.from_numpy(inputs.pack([], size))).unbind())
        with self._kernels.record() as recording, _OnlyNativeCalls():
            activations = self._eager.run_layers(rows, inputs.single_spans(size), None)
        return _Recorded(packed_rows, rows, recording, activations)


class _OnlyNativeCalls(TorchFunctionMode):
    """A torch operation inside a layer would run once, on unwritten memory, and never again."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name = func.__name__
        if name in _HARMLESS or name in _VIEWS:
            result = func(*args, **(kwargs or {}))
            if name != "__getitem__" or result._is_view():  # indexing by a tensor makes a copy
                return result
        raise RuntimeError(f"torch's {name} cannot be replayed: a layer may only call kernels")
