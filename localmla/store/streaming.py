"""Shards that are downloaded just ahead of the quantizer, and dropped behind it."""

import contextlib
import functools
import math
import re
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor

from localmla.checkpoint.shards import OpenFile, Stored, read_header, tensors_in
from localmla.files import written_bytes
from localmla.quant.job import Feed
from localmla.reporting import DOWNLOADING, Advance, Reporter
from localmla.store.snapshot import REQUESTS_AT_ONCE, Snapshot

HELD_SHARDS = 3  # the one at work, the one before, which may hold its scales, and the next
_COMPANION_SHARE = 2  # a weight has at least so many times the numbers of its scales, even packed


class ShardStream(Feed):
    def __init__(
        self, snapshot: Snapshot, shards: list[str], drops: bool, reporter: Reporter
    ) -> None:
        self._snapshot, self._shards, self._drops = snapshot, shards, drops
        self._reporter = reporter
        self._changed = threading.Condition()
        self._held: set[str] = set()
        self._awaited = ""
        self._failure: BaseException | None = None
        self._stopped = False

    def missing_bytes(self) -> int:
        """Unless they are to be kept, shards that an earlier run has used up do not count."""
        snapshot, shards = self._snapshot, self._shards
        if self._drops:
            shards = [shard for shard in shards if not snapshot.note(shard, "used").exists()]
        return snapshot.missing_bytes(shards)

    def room_bytes(self) -> int:
        """The most that it adds to what is on the disk."""
        if not self._drops:
            return self.missing_bytes()
        snapshot = self._snapshot
        largest = sorted(map(snapshot.size_of, self._shards))[-HELD_SHARDS:]
        return min(self.missing_bytes(), sum(largest) - written_bytes(snapshot.folder))

    def tensors(self) -> dict[str, Stored]:
        """From the shards' headers alone."""
        with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
            tables = list(pool.map(self._table, self._shards))
        return self._with_strays_at_home({n: t for table in tables for n, t in table.items()})

    def _table(self, shard: str) -> dict[str, Stored]:
        snapshot, fill = self._snapshot, functools.partial(self._fill, shard)
        size, here = snapshot.size_of(shard), snapshot.at_hand(shard)
        title = str(here.resolve()) if here else f"{shard} of {snapshot.repository}"
        return tensors_in(read_header(fill, size, title), fill, size, title, shard)

    def _fill(self, shard: str, offset: int, buffer: memoryview) -> None:
        """From the disk, or else from the hub, which is slow but serves a few small tensors."""
        if path := self._snapshot.at_hand(shard):
            OpenFile(path).fill(offset, buffer)
            return
        for chunk in self._snapshot.hub.stream(shard, offset, offset + len(buffer)):
            buffer[: len(chunk)], buffer = chunk, buffer[len(chunk) :]

    def _with_strays_at_home(self, tensors: dict[str, Stored]) -> dict[str, Stored]:
        """Scales that lie far from their weights count as beside them, so that no shard waits."""
        number = {shard: index for index, shard in enumerate(self._shards)}
        largest: dict[str, Stored] = {}
        for name, stored in sorted(tensors.items(), key=lambda item: math.prod(item[1].shape)):
            largest[_module_of(name)] = stored
        for name, stored in tensors.items():
            weight = largest[_module_of(name)]
            small = math.prod(stored.shape) * _COMPANION_SHARE <= math.prod(weight.shape)
            if small and abs(number[stored.span.file] - number[weight.span.file]) > 1:
                tensors[name] = stored._replace(span=weight.span)
        return tensors

    @contextlib.contextmanager
    def supplying(self, files: Sequence[str]) -> Iterator[None]:
        shards = [file for file in files if file in self._shards]
        for spent in set(self._shards) - set(shards):  # a killed run may not have dropped it
            self.release(spent)
        with self._reporter.task(DOWNLOADING, self._snapshot.missing_bytes(shards)) as advance:
            # A daemon, since it may be waiting for a dead connection when the user gives up.
            threading.Thread(target=self._download, args=(shards, advance), daemon=True).start()
            try:
                yield
            finally:
                with self._changed:
                    self._stopped = True
                    self._changed.notify_all()

    def wait_for(self, file: str) -> None:
        if file not in self._shards:
            return
        with self._changed:
            self._awaited = file
            self._changed.notify_all()
            self._changed.wait_for(lambda: file in self._held or self._failure)
            if self._failure and file not in self._held:
                raise self._failure

    def release(self, file: str) -> None:
        if self._drops and file in self._shards:
            self._snapshot.note(file, "used").touch()
            self._snapshot.place_of(file).unlink(missing_ok=True)  # of a cached file, only our link
            self._snapshot.note(file, "partial").unlink(missing_ok=True)
        with self._changed:
            self._held.discard(file)
            self._changed.notify_all()

    def _download(self, shards: list[str], advance: Advance) -> None:
        def go_on(nbytes: float) -> None:
            if self._stopped:
                raise CancelledError
            advance(nbytes)

        try:
            for shard in shards:
                with self._changed:
                    self._changed.wait_for(functools.partial(self._may_fetch, shard))
                go_on(0)
                self._snapshot.fetch(shard, go_on)
                with self._changed:
                    self._held.add(shard)
                    self._changed.notify_all()
        except BaseException as error:
            with self._changed:
                self._failure = error
                self._changed.notify_all()

    def _may_fetch(self, shard: str) -> bool:
        has_room = not self._drops or len(self._held) < HELD_SHARDS
        return has_room or shard <= self._awaited or self._stopped


def _module_of(tensor: str) -> str:
    """What `NAME.weight`, `NAME.scales` and `NAME.weight.absmax` have in common."""
    return re.sub(r"\.weight\..*|\.[^.]*$", "", tensor)
