"""Brings a checkpoint's matrices to their formats, on many threads and in bounded memory."""

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Self, TypeVar

import torch
from torch import Tensor

from localmla.checkpoint.inventory import Entry
from localmla.checkpoint.shards import DamagedError
from localmla.formats.codecs import codec_of
from localmla.formats.format import Format
from localmla.formats.matrix import Matrix, is_finite
from localmla.platform.cpu import usable_cores
from localmla.quant.rounding import column_importance, quantize
from localmla.sizes import MIB, round_up

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_BYTES_IN_FLIGHT = 512 * MIB  # of matrices that have been read. A larger one is worked on alone
_PIECE_WEIGHTS = {"cpu": 2**19, "cuda": 2**23}
_MOST_THREADS = 32
_GPU_THREADS = 4  # some copy and write while another launches kernels


class Converter:
    """Threads take whole matrices, and share out pieces of each to be rounded.

    Each runs torch on one core, so that no result depends on how many there are.
    """

    def __init__(self, device: torch.device, threads: int | None = None) -> None:
        self.device = device
        self._torch_threads = torch.get_num_threads()
        cores = min(threads or usable_cores(), _MOST_THREADS)
        pool = functools.partial(
            ThreadPoolExecutor, initializer=torch.set_num_threads, initargs=(1,)
        )
        self._matrices = pool(cores + 1)  # the spare one waits for the disk
        self._pieces = pool(cores if device.type == "cpu" else _GPU_THREADS)
        self._budget = _Budget(_BYTES_IN_FLIGHT)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._matrices.shutdown(cancel_futures=True)
        self._pieces.shutdown()
        torch.set_num_threads(self._torch_threads)
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    def map(
        self,
        work: Callable[[_Item], _Result],
        items: Iterable[_Item],
        bytes_of: Callable[[_Item], int],
    ) -> Iterator[_Result]:
        """For work that reads whole matrices, and hands its arithmetic to the other methods."""

        def within_budget(item: _Item) -> _Result:
            with self._budget.holding(bytes_of(item)):
                return work(item)

        return self._matrices.map(within_budget, items)

    def each(self, work: Callable[[slice], _Result], pieces: Iterable[slice]) -> list[_Result]:
        return list(self._pieces.map(work, pieces))

    def convert(
        self, entry: Entry, source: Matrix, format: Format, put: Callable[[Matrix, int], None]
    ) -> float:
        """Returns the relative error. `put` gets each piece of the result, and its first row."""
        if source.format == format:
            if not format.quantized:  # the reader has checked a packed one
                check_finite(entry, source.codes)
            put(source, 0)
            return 0.0
        importance = self.importance([source], format) if codec_of(format).weighs_columns else None

        def round_piece(rows: slice, weights: Tensor) -> list[float]:
            check_finite(entry, weights)
            put(piece := quantize(weights, format, importance), rows.start)
            return norms_of(piece, weights)

        return relative_error(self._by_pieces(source, round_piece, format.band))

    def importance(self, stack: Sequence[Matrix], format: Format) -> Tensor:
        """The columns' importance, from all rows: it must not depend on the size of the pieces."""
        peaks = []
        for source in stack:
            if source.scales is None:
                peaks += [source.codes.amax(0).float(), source.codes.amin(0).float()]
            else:
                peaks += self._by_pieces(source, lambda _, weights: weights.abs().amax(0).cpu())
        importance = column_importance(torch.stack(peaks), format)
        assert importance is not None
        return importance

    def _by_pieces(
        self, source: Matrix, work: Callable[[slice, Tensor], _Result], band: int = 1
    ) -> list[_Result]:
        """`work` gets some whole bands of rows, and their weights in float32 on the device."""
        height, columns, _ = source.layout
        step = round_up(max(1, _PIECE_WEIGHTS[self.device.type] // columns), band)
        spans = (slice(start, min(start + step, height)) for start in range(0, height, step))
        return self.each(lambda rows: work(rows, source[rows].to(self.device).expand()), spans)


def norms_of(result: Matrix, weights: Tensor) -> list[float]:
    """The norm of the rounding error, and that of the weights."""
    return torch.stack([(result.expand() - weights).norm(), weights.norm()]).tolist()


def relative_error(norms: Iterable[list[float]]) -> float:
    change, size = (math.hypot(*column) for column in zip(*norms, strict=True))
    return change / size if 0 < size < math.inf else 0.0


def check_finite(entry: Entry, weights: Tensor) -> None:
    if not is_finite(weights):
        raise DamagedError(
            f"{entry.name} holds a NaN or infinite weight. Download the model again, or take it "
            "from another source."
        )


class _Budget:
    """Lets work start while its bytes fit, or when nothing else is under way."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._held_bytes = 0
        self._queue = threading.Lock()  # small jobs do not overtake a large one
        self._changed = threading.Condition()

    @contextlib.contextmanager
    def holding(self, nbytes: int) -> Iterator[None]:
        with self._queue, self._changed:
            self._changed.wait_for(lambda: self._held_bytes <= max(0, self._most_bytes - nbytes))
            self._held_bytes += nbytes
        try:
            yield
        finally:
            with self._changed:
                self._held_bytes -= nbytes
                self._changed.notify_all()
