"""The pieces that are on disk while a model is quantized: fetched ahead, and dropped behind."""

import collections
import contextlib
import math
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import CancelledError, Future
from pathlib import Path
from typing import NamedTuple

from localmla.checkpoint.shards import Span
from localmla.quant.job import CorruptFile
from localmla.store.ledger import Ledger
from localmla.store.pieces import Fetcher


class Use(NamedTuple):
    """A reason for a piece to be on disk."""

    piece: Span
    in_turn: bool  # whether it goes into its shard's SHA-256 now
    batch: int | None  # the batch of matrices that reads it


class Window:
    """Works through the uses in order, with at most `room_bytes` of pieces on disk.

    A use is admitted (its piece is fetched, if need be), then checked, and ends when its batch is
    released. Only a batch that is larger than the room makes the window outgrow it.
    """

    def __init__(
        self,
        uses: Sequence[Use],
        on_disk: Collection[Span],
        room_bytes: float,
        fetcher: Fetcher,
        ledger: Ledger,
        drop: Callable[[Span], None],
    ) -> None:
        self._uses, self._room_bytes = uses, room_bytes
        self._fetcher, self._ledger, self._drop = fetcher, ledger, drop
        self._changed = threading.Condition()
        self._admitted = self._checked = self._released = 0  # two counts of uses, one of batches
        self._batches = max((use.batch + 1 for use in uses if use.batch is not None), default=0)
        self._ahead: dict[Span, collections.deque[int]] = collections.defaultdict(collections.deque)
        for number, use in enumerate(uses):
            self._ahead[use.piece].append(number)
        self._held: dict[Span, Future[Path] | None] = dict.fromkeys(on_disk)
        self._held_bytes = sum(piece.nbytes for piece in on_disk)
        self._open_uses: collections.Counter[Span] = collections.Counter()
        self._readable: dict[Span, Path] = {}
        self._failure: BaseException | None = None

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with self._changed:
            self._admit()
        # A daemon, since it may be waiting for a dead connection when the user gives up.
        threading.Thread(target=self._check_all, daemon=True).start()
        try:
            yield
        finally:
            self._fail(CancelledError())

    def wait_for(self, piece: Span) -> Path:
        with self._changed:
            assert piece in self._held or self._ahead[piece], f"no batch has asked for {piece}"
            self._wait_until(lambda: piece in self._readable)
            return self._readable[piece]

    def wait_for_all(self) -> None:
        with self._changed:
            self._wait_until(lambda: self._checked == len(self._uses))

    def release(self, batch: int) -> None:
        numbers = [number for number, use in enumerate(self._uses) if use.batch == batch]
        with self._changed:
            self._wait_until(lambda: self._checked > max(numbers, default=-1))
            self._released = batch + 1
            for number in numbers:
                self._end(self._uses[number].piece)
            self._admit()

    def _wait_until(self, is_so: Callable[[], bool]) -> None:
        self._changed.wait_for(lambda: is_so() or self._failure)
        if self._failure and not is_so():
            raise self._failure

    def _fail(self, error: BaseException) -> None:
        with self._changed:
            self._failure = self._failure or error
            self._changed.notify_all()

    def _admit(self) -> None:
        while self._admitted < len(self._uses) and not self._failure:
            piece = self._uses[self._admitted].piece
            if piece not in self._held:
                if not self._make_room(piece.nbytes):
                    break
                self._held_bytes += piece.nbytes
            self._held[piece] = self._held.get(piece) or self._fetcher.start(piece)
            self._ahead[piece].popleft()
            self._open_uses[piece] += 1
            self._admitted += 1
        self._changed.notify_all()

    def _make_room(self, nbytes: int) -> bool:
        """Pieces that wait for a later use may fill half the room, or all downloads would queue."""
        if self._held_bytes + nbytes <= self._room_bytes:
            return True
        idle = [piece for piece in self._held if not self._open_uses[piece]]
        is_urgent = self._nothing_will_end()
        if not is_urgent and sum(piece.nbytes for piece in idle) <= self._room_bytes / 2:
            return False
        most_bytes = max(self._room_bytes, self._held_bytes) - nbytes
        idle.sort(key=lambda piece: next(iter(self._ahead[piece]), math.inf))
        while idle and self._held_bytes > most_bytes:
            self._evict(idle.pop())  # the one that is needed last, and is then fetched again
        return is_urgent or self._held_bytes <= most_bytes

    def _nothing_will_end(self) -> bool:
        """Whether all open uses are of a batch that cannot finish without the next use."""
        later = (use.batch for use in self._uses[self._admitted :] if use.batch is not None)
        return self._checked == self._admitted and next(later, self._batches) <= self._released

    def _end(self, piece: Span) -> None:
        self._open_uses[piece] -= 1
        if not (self._open_uses[piece] or self._ahead[piece]):
            self._evict(piece)

    def _evict(self, piece: Span) -> None:
        del self._held[piece]
        self._readable.pop(piece, None)
        self._held_bytes -= piece.nbytes
        self._drop(piece)

    def _check_all(self) -> None:
        try:
            for use in self._uses:
                self._check(use)
        except BaseException as error:
            self._fail(error)

    def _check(self, use: Use) -> None:
        piece = use.piece
        with self._changed:
            self._wait_until(lambda: self._admitted > self._checked)
            arrival, is_new = self._held[piece], piece not in self._readable
        assert arrival
        path = arrival.result()
        if is_new and not self._ledger.agrees_with(piece, path):
            self._fetcher.fetch(piece, afresh=True)  # it may have gone bad on the disk
            if not self._ledger.agrees_with(piece, path):
                raise CorruptFile(piece.file)
        if is_new or use.in_turn:
            self._ledger.enter(piece, path, use.in_turn)
        with self._changed:
            if self._failure:
                raise self._failure
            self._readable[piece] = path
            self._checked += 1
            if use.batch is None:
                self._end(piece)
            self._admit()
