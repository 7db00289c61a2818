"""The owner of the cache: it matches, allocates, commits, frees, saves and restores."""

from collections import deque
from typing import NamedTuple

from localmla.checkpoint.cache_specs import PAGE_TOKENS
from localmla.engine.cache.block_table import BlockTable, StateSlots
from localmla.engine.cache.disk.cache import DiskCache
from localmla.engine.cache.layout import INITIAL_STATE, PADDING_STATE, CacheLayout, pages_in_window
from localmla.engine.cache.pool import Pool
from localmla.engine.cache.radix import Node, RadixTree
from localmla.engine.cache.snapshots import Snapshot, Snapshots
from localmla.engine.request import Request
from localmla.sizes import ceil_div

# Beyond this many, idle pages are evicted as new ones are taken: they cost RAM, or experts' slots.
MOST_IDLE_PAGES = 32768 // PAGE_TOKENS
SNAPSHOT_PERIOD = 4096  # tokens
_PERIODIC_SNAPSHOTS = 2  # a sequence keeps its latest, so that a long one does not evict all others
_DECODE_SNAPSHOTS = 2  # the next prompt may part from a reply a little before its last page


class PrefixMatch(NamedTuple):
    path: list[Node]
    tokens: int  # how many the path holds, whether or not a sequence can resume after them


class CacheManager:
    """Deals only in the numbers of pages and slots. The tensors are in `CacheStorage`.

    A step never changes what is committed: it writes rows past the committed ones, and recurrent
    state to a new slot. So a rejected draft token is simply not committed, a lost step can run
    again, and a step can be queued before the one before it has ended.
    """

    def __init__(self, layout: CacheLayout, lends_pages: bool, disk: DiskCache | None) -> None:
        """With `lends_pages`, unused pages hold experts, so fewer are left idle."""
        self._disk = disk
        self._free_slots = list(reversed(range(layout.max_sequences)))
        self.pages = Pool(layout.full_pages)
        self.snapshots = Snapshots(layout)
        self.states, self.windows = self.snapshots.states, self.snapshots.windows
        for _ in (INITIAL_STATE, PADDING_STATE):  # the lowest two, which are never released
            self.states.take()
        most_idle = min(MOST_IDLE_PAGES, layout.full_pages // (4 if lends_pages else 1))
        self.tree = RadixTree(self.pages, most_idle, on_evict=self.snapshots.drop)

    @property
    def has_free_slot(self) -> bool:
        return bool(self._free_slots)

    def match(self, keys: list[int]) -> PrefixMatch:
        return PrefixMatch(*self.tree.match(keys))

    def allocate(
        self, request: Request, keys: list[int], match: PrefixMatch, spared_pages: int
    ) -> BlockTable | None:
        """A table with pages for all the keys, or None if it would leave under `spared_pages`."""
        nodes = self._resumable(match)
        needed = ceil_div(len(keys), PAGE_TOKENS) - len(nodes)
        left = self.tree.available_pages - sum(not node.users for node in nodes) - needed
        if left < spared_pages:
            return None
        cached, copy_source = len(nodes) * PAGE_TOKENS, None
        if match.tokens > cached and left and not self.snapshots.are_needed:
            cached, copy_source = match.tokens, match.path[-1]
        for node in [*nodes, copy_source] if copy_source else nodes:
            self.tree.hold(node)
        if nodes and self.snapshots.are_needed:
            start = self.snapshots.use(nodes[-1])
        else:
            start = Snapshot(self.states.share(INITIAL_STATE), ((),) * len(self.windows))
        shared_pages = [self.pages.share(node.page) for node in nodes]
        table = BlockTable(
            slot=self._free_slots.pop(),
            request=request,
            keys=keys,
            prefill_end=len(keys),
            scheduled=cached,
            computed=cached,
            pages=shared_pages + [self.tree.take_page() for _ in range(needed)],
            nodes=nodes,
            copy_source=copy_source,
            windows=[
                group.resume(cached, pages)
                for group, pages in zip(self.windows, start.window_pages, strict=True)
            ],
            state=start.state,
            branch_points=self._branch_points(request, len(keys), match),
        )
        self._keep_requested_snapshots(table)
        return table

    def grow(self, table: BlockTable, end: int) -> bool:
        """Gives the table pages for the tokens before `end`. False if there are none left."""
        while len(table.pages) * PAGE_TOKENS < end:
            if not self.tree.available_pages:
                return False
            table.pages.append(self.tree.take_page())
        return True

    def chunk_end(self, table: BlockTable) -> int:
        """How far the next prefill chunk may go: state can be kept only where an entry ends."""
        if not self.snapshots.are_needed:
            return table.prefill_end
        periodic = (table.scheduled // SNAPSHOT_PERIOD + 1) * SNAPSHOT_PERIOD
        ends = (table.prefill_end, periodic, *table.branch_points)
        return min(end for end in ends if end > table.scheduled)

    def schedule(self, table: BlockTable, count: int) -> StateSlots:
        """Reserves window pages and a state slot for the next tokens. Call `grow` first."""
        table.scheduled += count
        return self.schedule_draft(table, table.scheduled)

    def schedule_draft(self, table: BlockTable, end: int) -> StateSlots:
        """As `schedule`, for a draft token at `end - 1`. It moves the table only if committed."""
        for group, held in zip(self.windows, table.windows, strict=True):
            group.extend(held, end)
        pending = table.uncommitted_states
        slots = StateSlots(pending[-1] if pending else table.state, self.states.take())
        pending.append(slots.write)
        return slots

    def commit(self, table: BlockTable, end: int, slots: StateSlots) -> None:
        """The step that computed the tokens before `end` has ended, and they are all known."""
        table.uncommitted_states.remove(slots.write)
        self._advance(table, end, slots.write)
        if self.snapshots.are_needed and end % PAGE_TOKENS == 0:
            self._consider_snapshot(table)
        if self._disk:
            self._disk.note_progress(table)

    def discard(self, table: BlockTable, slots: StateSlots) -> None:
        """For a draft token that was rejected or lost. Its rows will be written again."""
        table.uncommitted_states.remove(slots.write)
        self.states.release(slots.write)

    def free(self, table: BlockTable) -> None:
        """What the table has computed stays in the prefix cache, and goes to the disk."""
        self._release_copy_source(table)
        self._publish(table, table.computed)
        if self._disk:
            self._disk.note_end(table)
        for page in table.pages:
            self.pages.release(page)
        for node in reversed(table.nodes):
            self.tree.release(node)
        for group, held in zip(self.windows, table.windows, strict=True):
            group.release(held)
        for state in (table.state, *table.uncommitted_states):
            self.states.release(state)
        self._free_slots.append(table.slot)

    def restore(self, table: BlockTable) -> None:
        """Starts to fill a new table from the disk, if that may hold more of its prefix."""
        if self._disk:
            self._disk.restore(self, table)

    def skip_to(self, table: BlockTable, end: int) -> Snapshot | None:
        """The disk has filled the table's pages up to `end`.

        In a model that takes snapshots, this returns a blank one, which the caller fills at once.
        """
        if not self.snapshots.are_needed:
            self._advance(table, end, self.states.share(table.state))
            return None
        for number, group in enumerate(self.windows):
            group.release(table.windows[number])
            blank = [group.pool.take() for _ in pages_in_window(group.window, end)]
            table.windows[number] = group.resume(end, blank)
        self._advance(table, end, self.states.take())
        self.snapshots.drop(table.nodes[-1])  # another sequence may have left one meanwhile
        self.snapshots.take(table)
        return self.snapshots[table.nodes[-1]]

    @property
    def has_transfers(self) -> bool:
        """Whether the disk has work left, for which the engine should go on stepping."""
        return bool(self._disk and self._disk.is_busy)

    def advance_transfers(self, is_idle: bool) -> None:
        """Between two steps. It waits for the disk only for a restore, or if `is_idle`."""
        if self._disk:
            self._disk.advance(self, is_idle)

    def _resumable(self, match: PrefixMatch) -> list[Node]:
        """The whole pages of the match after which a sequence can go on."""
        nodes = match.path[: match.tokens // PAGE_TOKENS]
        while self.snapshots.are_needed and nodes and nodes[-1] not in self.snapshots:
            nodes.pop()
        return nodes

    def _branch_points(self, request: Request, length: int, match: PrefixMatch) -> frozenset[int]:
        """Where to take snapshots: as requested, after the matched prefix, and for a repeat."""
        points = (*request.branch_points, match.tokens, length - 1)
        return frozenset(point - point % PAGE_TOKENS for point in points)

    def _consider_snapshot(self, table: BlockTable) -> None:
        end, branch_token = table.computed, table.request.branch_token
        replied = table.keys[max(table.prefill_end, end - PAGE_TOKENS) : end]
        if table.decode_snapshots and branch_token in replied:
            table.decode_snapshots.pop()  # so the one before that token is not dropped
        if end in table.branch_points:
            self.snapshots.take(table)
        elif end % SNAPSHOT_PERIOD == 0:
            self._take_passing_snapshot(table, table.periodic_snapshots, _PERIODIC_SNAPSHOTS)
        elif end >= table.prefill_end:  # for the next turn, or to resume after a preemption
            self._take_passing_snapshot(table, table.decode_snapshots, _DECODE_SNAPSHOTS)
        self._keep_requested_snapshots(table)

    def _keep_requested_snapshots(self, table: BlockTable) -> None:
        """Through a long tool loop nothing resumes from the start of the turn, until it ends."""
        for point in table.request.branch_points:
            if 0 < (pages := point // PAGE_TOKENS) <= len(table.nodes):
                self.snapshots.touch(table.nodes[pages - 1])

    def _take_passing_snapshot(self, table: BlockTable, earlier: deque[Node], most: int) -> None:
        if len(earlier) == most:
            self.snapshots.drop(earlier.popleft())
        if self.snapshots.take(table):
            earlier.append(table.nodes[-1])

    def _advance(self, table: BlockTable, end: int, state: int) -> None:
        self.states.release(table.state)
        table.state, table.computed, table.scheduled = state, end, max(end, table.scheduled)
        self._release_copy_source(table)
        self._publish(table, end - end % PAGE_TOKENS)
        for group, held in zip(self.windows, table.windows, strict=True):
            group.slide(held, end)

    def _publish(self, table: BlockTable, end: int) -> None:
        """Puts the table's pages up to `end` into the tree, where other sequences find them."""
        while (start := len(table.nodes) * PAGE_TOKENS) < end:
            parent = table.nodes[-1] if table.nodes else self.tree.root
            keys = tuple(table.keys[start : min(start + PAGE_TOKENS, end)])
            table.nodes.append(self.tree.insert(parent, keys, table.pages[len(table.nodes)]))
            self.tree.hold(table.nodes[-1])

    def _release_copy_source(self, table: BlockTable) -> None:
        if table.copy_source:
            self.tree.release(table.copy_source)
            table.copy_source = None
