"""One sequence's share of the cache."""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from localmla.engine.cache.radix import Node
from localmla.engine.request import Request


class StateSlots(NamedTuple):
    """A step reads recurrent state from one slot and writes it to another."""

    read: int
    write: int


class PageCopy(NamedTuple):
    source: int
    target: int


@dataclass(eq=False)
class WindowPages:
    """A sequence's pages in the group of one window."""

    pages: list[int] = field(default_factory=list)  # by page number, as in a block table
    first_held: int = 0  # those before it have fallen behind the window, and are released


@dataclass(eq=False)
class BlockTable:
    """A sequence's pages, state and slot, from its admission until it ends or is preempted.

    The `CacheManager` makes it and changes it. Everyone else only reads it.
    """

    slot: int  # the sequence's row in the device's block tables and in the sampler's state
    request: Request
    keys: list[int]  # the sequence's cache keys, which grow with its reply
    prefill_end: int  # how many tokens the sequence had at its admission
    scheduled: int  # tokens that are cached, or in a step that has been launched
    computed: int  # of those, the ones whose step has ended
    pages: list[int]  # of the caches that keep the whole context
    nodes: list[Node]  # the radix tree's path for the first of those pages
    # A cached page of which only the start matches. It is held until the first step has copied it.
    copy_source: Node | None
    windows: list[WindowPages]
    state: int  # the slot with the recurrent state after `computed` tokens
    uncommitted_states: list[int] = field(default_factory=list)  # in the order of their steps
    branch_points: frozenset[int] = frozenset()  # where it is to leave a snapshot
    # The snapshots that it has left on its way, and drops as it gets further:
    periodic_snapshots: deque[Node] = field(default_factory=deque)
    decode_snapshots: deque[Node] = field(default_factory=deque)
    is_restoring: bool = False  # while pages come from disk, it gets no tokens in a step

    @property
    def page_lists(self) -> list[list[int]]:
        """For each group of paged caches."""
        return [self.pages, *(window.pages for window in self.windows)]

    @property
    def pending_copy(self) -> PageCopy | None:
        """What must be copied before the next tokens that are scheduled."""
        if self.copy_source and self.scheduled == self.computed:
            return PageCopy(self.copy_source.page, self.pages[len(self.nodes)])
        return None
