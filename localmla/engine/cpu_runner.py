"""Runs steps on the C++ kernels."""

from typing import NamedTuple

from torch import Tensor

from localmla.engine.batch import Span
from localmla.engine.decoder import Spill
from localmla.engine.kernels.cpu.backend import CpuKernels, Recording
from localmla.engine.runner import Runner


class _Recorded(NamedTuple):
    rows: Tensor
    recording: Recording
    residual: Tensor
    picks: list[Tensor]


class CpuRunner(Runner):
    """Decode replays its calls: walking the layers in Python is a sixth of Granite's step."""

    kernels: CpuKernels
    _recorded: _Recorded | None = None

    def _forward(self, rows: Tensor, spans: tuple[Span, ...], spill: Spill | None) -> Tensor:
        if spans[-1].size > 1 or spill or self._trace is not None:
            return super()._forward(rows, spans, spill)
        if not self._recorded or self._recorded.rows.shape != rows.shape:
            with self.kernels.record() as recording:
                x = super()._forward(rows, spans, spill)
            self._recorded = _Recorded(rows, recording, x, self._picks)
        self._recorded.rows.copy_(rows)
        self._recorded.recording.replay()
        self._picks = self._recorded.picks
        return self._recorded.residual
