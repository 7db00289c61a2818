"""Small arrays on their way between the host and the device that a step runs on."""

import itertools
from typing import TYPE_CHECKING, Protocol

import numpy as np
import torch
from torch import Tensor

from localmla.engine.options import MAX_SEQUENCES
from localmla.sizes import KIB

if TYPE_CHECKING:
    from localmla.platform.cuda import Cuda

# CUDA takes so many bytes into its queue, and does not wait. Pinning them would take far longer.
_INLINE_BYTES = 64 * KIB
_STEPS_IN_FLIGHT = 2


class Io(Protocol):
    device: torch.device

    def upload(self, array: np.ndarray) -> Tensor: ...

    def write(self, target: Tensor, array: np.ndarray) -> None: ...

    def download(self, source: Tensor) -> Tensor:
        """A tensor in RAM, which is valid after the wait for a later `fence`."""

    def download_tokens(self, tokens: Tensor) -> np.ndarray:
        """A quicker `download` for a step's tokens, which the step after the next overwrites."""

    def fence(self, sleeps: bool) -> "Fence":
        """Marks the end of all that is queued. A wait for the mark spins, unless it `sleeps`."""


class Fence(Protocol):
    def synchronize(self) -> None: ...


class BlockingIo:
    """Each copy has ended when its call returns."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def upload(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device)

    def write(self, target: Tensor, array: np.ndarray) -> None:
        if target.is_cpu:  # through NumPy, since torch would wake threads that spin against ours
            target.numpy()[:] = array
        else:
            target.copy_(torch.from_numpy(array))

    def download(self, source: Tensor) -> Tensor:
        return source.cpu()

    def download_tokens(self, tokens: Tensor) -> np.ndarray:
        return tokens.cpu().numpy()

    def fence(self, sleeps: bool) -> Fence:
        return self

    def synchronize(self) -> None:
        pass


class QueuedIo:
    """Copies are queued in order with the kernels, and the host does not wait."""

    def __init__(self, cuda: "Cuda", always_sleeps: bool = False) -> None:
        """A wait `always_sleeps` if the CPU has a part in every step, and needs its cores."""
        self.device, self._cuda, self._always_sleeps = cuda.device, cuda, always_sleeps
        rows = cuda.pinned_zeros(_STEPS_IN_FLIGHT, MAX_SEQUENCES, dtype=torch.int32)
        self._token_rows = itertools.cycle([(cuda.mapped(row), np.asarray(row)) for row in rows])

    def upload(self, array: np.ndarray) -> Tensor:
        return self._source(array).to(self.device, non_blocking=True, copy=True)

    def write(self, target: Tensor, array: np.ndarray) -> None:
        target.copy_(self._source(array), non_blocking=True)

    def download(self, source: Tensor) -> Tensor:
        return self._cuda.read(source)

    def download_tokens(self, tokens: Tensor) -> np.ndarray:
        row, numbers = next(self._token_rows)
        # A kernel writes them, since a copy would hold up the next step for 8 µs longer.
        torch.add(tokens, 0, out=row[: tokens.numel()])
        return numbers

    def fence(self, sleeps: bool) -> Fence:
        event: Fence = self._cuda.record_event(sleeps or self._always_sleeps)
        return event

    def _source(self, array: np.ndarray) -> Tensor:
        is_inline = array.nbytes <= _INLINE_BYTES
        return torch.from_numpy(array) if is_inline else self._cuda.staged(array)
