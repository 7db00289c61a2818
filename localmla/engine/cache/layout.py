"""How a model's caches are grouped, and how large each group is. A pure function of sizes."""

from dataclasses import dataclass
from functools import cached_property

from localmla.checkpoint.cache_specs import PAGE_TOKENS, CacheSpec, CacheType, PagedSpec, StateSpec
from localmla.sizes import ceil_div

FULL_GROUP = 0  # of the caches that keep the whole context; each window's group follows
INITIAL_STATE, PADDING_STATE = 0, 1  # the state slot that stays zero, and the one padding writes
_STEPS_IN_FLIGHT = 2  # a GPU has the next step queued behind the one that it runs


@dataclass(frozen=True)
class CacheLayout:
    """There are three kinds of memory: pages for the whole context, pages for a window, and state.

    Only the first can run short. The others are sized for the worst case, so that a sequence with a
    slot always gets them.
    """

    specs: tuple[CacheSpec, ...]
    context: int
    max_sequences: int
    chunk: int  # tokens in a step
    shares_context: bool  # whether all sequences together hold one context, or each its own
    max_drafts: int  # draft tokens in a step
    spare_snapshots: int

    @property
    def pages_per_sequence(self) -> int:
        return ceil_div(self.context, PAGE_TOKENS)

    @property
    def full_pages(self) -> int:
        return self.pages_per_sequence * self._contexts

    @cached_property
    def windows(self) -> tuple[int, ...]:
        """The window sizes that get a group of pages: those for which that halves the memory."""
        windows = {
            spec.window for spec in self.specs if isinstance(spec, PagedSpec) and spec.window
        }
        return tuple(sorted(w for w in windows if 2 * self._window_pages(w) <= self.full_pages))

    @cached_property
    def snapshots(self) -> int:
        """How many always have room. A model with none can resume from any cached token."""
        has_state = any(isinstance(spec, StateSpec) for spec in self.specs)
        return self._reserved_snapshots if has_state or self.windows else 0

    @property
    def state_slots(self) -> int:
        """Each sequence has its committed state, and one more for each step in flight.

        A step with draft tokens has one more for each of those, and no step is queued beside it.
        """
        ahead = self.max_sequences * (_STEPS_IN_FLIGHT - 1)
        running = 2 * self.max_sequences + max(ahead, self.max_drafts)
        return PADDING_STATE + 1 + running + self.snapshots

    @property
    def group_pages(self) -> tuple[int, ...]:
        return self.full_pages, *map(self._window_pages, self.windows)

    def group_of(self, spec: PagedSpec) -> int:
        return 1 + self.windows.index(spec.window) if spec.window in self.windows else FULL_GROUP

    def nbytes(self, cache_type: CacheType) -> int:
        full_tokens = (self.context + PAGE_TOKENS) * self._contexts
        tokens = full_tokens, *(PAGE_TOKENS * pages for pages in self.group_pages[1:])
        return sum(
            spec.nbytes * self.state_slots
            if isinstance(spec, StateSpec)
            else spec.token_bytes(cache_type) * tokens[self.group_of(spec)]
            for spec in self.specs
        )

    @property
    def _contexts(self) -> int:
        return 1 if self.shares_context else self.max_sequences

    @property
    def _reserved_snapshots(self) -> int:
        """Two for each conversation's last turn, and the spare ones."""
        return 2 * self.max_sequences + self.spare_snapshots

    def _window_pages(self, window: int) -> int:
        span = ceil_div(window, PAGE_TOKENS)
        in_flight = ceil_div(_STEPS_IN_FLIGHT * self.chunk + self.max_drafts, PAGE_TOKENS)
        # A running sequence's tokens start and end in the middle of a page.
        return self.max_sequences * (span + 2) + in_flight + self._reserved_snapshots * span


def pages_in_window(window: int, position: int) -> range:
    """Of the pages before `position`, the numbers of those that a token there attends to."""
    return range(max(0, position - window + 1) // PAGE_TOKENS, ceil_div(position, PAGE_TOKENS))


def bytes_per_token(specs: tuple[CacheSpec, ...], cache_type: CacheType) -> int:
    """What one more token adds to a long context. Windows count only if there is nothing else."""
    paged = [spec for spec in specs if isinstance(spec, PagedSpec)]
    growing = [spec for spec in paged if not spec.window] or paged
    return sum(spec.token_bytes(cache_type) for spec in growing)


def decode_bytes(specs: tuple[CacheSpec, ...], cache_type: CacheType, depth: int) -> int:
    """What the token after `depth` others moves: the rows that it sees, and each state twice."""
    return sum(
        2 * spec.nbytes
        if isinstance(spec, StateSpec)
        else spec.token_bytes(cache_type) * min(depth, spec.window or spec.most_read or depth)
        for spec in specs
    )
