"""Runs steps on the C++ kernels."""

from typing import NamedTuple

from torch import Tensor

from localmla.engine.kernels.batch import Span
from localmla.engine.kernels.cpu.backend import CpuKernels, Recording
from localmla.engine.model.decoder import Decoder, Spill
from localmla.engine.planning.plan import Plan
from localmla.engine.runner.runner import Pending, Runner
from localmla.engine.scheduler.sequence import Work

_MOST_RECORDED = 4  # sizes of step; each holds every layer's activations


class _Recorded(NamedTuple):
    rows: Tensor
    recording: Recording
    residual: Tensor
    picks: list[Tensor]


class CpuRunner(Runner):
    """Decode replays its calls: walking the layers in Python is a sixth of Granite's step."""

    kernels: CpuKernels

    def __init__(
        self, decoder: Decoder, kernels: CpuKernels, plan: Plan, spill: Spill | None = None
    ) -> None:
        super().__init__(decoder, kernels, plan, spill)
        self.keeps_rounding = spill is None
        self._recorded: dict[int, _Recorded] = {}  # the latest last

    def _launch(self, step: list[Work]) -> Pending:
        self.kernels.machine.token_by_token = step[-1].guess > 0
        return super()._launch(step)

    def _forward(self, rows: Tensor, spans: tuple[Span, ...], spill: Spill | None) -> Tensor:
        if spans[-1].size > 1 or spill or self._trace is not None:
            return super()._forward(rows, spans, spill)
        if not (recorded := self._recorded.pop(len(spans), None)):
            with self.kernels.record() as recording:
                x = super()._forward(rows, spans, spill)
            recorded = _Recorded(rows, recording, x, self._picks)
        self._recorded[len(spans)] = recorded
        if len(self._recorded) > _MOST_RECORDED:
            del self._recorded[next(iter(self._recorded))]
        recorded.rows.copy_(rows)
        recorded.recording.replay()
        self._picks = recorded.picks
        return recorded.residual
