"""Points at which a sequence can resume, in models whose pages alone are not enough for that."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from localmla.engine.cache.block_table import BlockTable
from localmla.engine.cache.layout import pages_in_window
from localmla.engine.cache.pool import Pool
from localmla.engine.cache.radix import Node
from localmla.engine.cache.windows import WindowGroup


class Snapshot(NamedTuple):
    """A sequence's state and windows at the end of a page.

    It is only references. A committed state slot and a full page are never written again.
    """

    state: int
    window_pages: tuple[tuple[int, ...], ...]  # for each window


class Snapshots:
    """Each hangs on the radix node at whose end it was taken. Eviction is by least recent use."""

    def __init__(self, capacity: int, states: Pool, windows: Sequence[WindowGroup]) -> None:
        self.capacity, self._states, self._windows = capacity, states, windows
        self._by_node: dict[Node, Snapshot] = {}  # least recently used first

    def __contains__(self, node: Node) -> bool:
        return node in self._by_node

    def __getitem__(self, node: Node) -> Snapshot:
        return self._by_node[node]

    def take(self, table: BlockTable) -> bool:
        """Takes a snapshot at the table's last page, which is full. False if that has one."""
        node = table.nodes[-1]
        if node in self._by_node:
            self._touch(node)
            return False
        if len(self._by_node) == self.capacity:
            self.drop(next(iter(self._by_node)))
        window_pages = tuple(
            tuple(held.pages[number] for number in pages_in_window(group.window, table.computed))
            for group, held in zip(self._windows, table.windows, strict=True)
        )
        self._by_node[node] = self._shared(Snapshot(table.state, window_pages))
        return True

    def use(self, node: Node) -> Snapshot:
        """The node's snapshot, with new references that the caller releases."""
        self._touch(node)
        return self._shared(self._by_node[node])

    def drop(self, node: Node) -> None:
        if snapshot := self._by_node.pop(node, None):
            for pool, number in self._references(snapshot):
                pool.release(number)

    def _touch(self, node: Node) -> None:
        self._by_node[node] = self._by_node.pop(node)

    def _shared(self, snapshot: Snapshot) -> Snapshot:
        for pool, number in self._references(snapshot):
            pool.share(number)
        return snapshot

    def _references(self, snapshot: Snapshot) -> Iterator[tuple[Pool, int]]:
        yield self._states, snapshot.state
        for group, pages in zip(self._windows, snapshot.window_pages, strict=True):
            yield from ((group.pool, page) for page in pages)
