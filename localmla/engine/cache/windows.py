"""The pages of sliding-window layers, which are released as they fall behind the window."""

from collections.abc import Iterable

from localmla.checkpoint.cache_specs import PAGE_TOKENS
from localmla.engine.cache.block_table import WindowPages
from localmla.engine.cache.layout import pages_in_window
from localmla.engine.cache.pool import Pool


class WindowGroup:
    """All layers with the same window share their page numbers."""

    def __init__(self, window: int, pool: Pool) -> None:
        self.window, self.pool = window, pool

    def resume(self, position: int, pages: Iterable[int]) -> WindowPages:
        """For a sequence that goes on at `position`, from the pages that end there."""
        first = pages_in_window(self.window, position).start
        return WindowPages([0] * first + list(pages), first)

    def extend(self, held: WindowPages, end: int) -> None:
        """Makes room for the tokens before `end`."""
        while len(held.pages) * PAGE_TOKENS < end:
            held.pages.append(self.pool.take())

    def slide(self, held: WindowPages, position: int) -> None:
        """Releases the pages that no token from `position` on attends to."""
        self._release_before(held, pages_in_window(self.window, position).start)

    def release(self, held: WindowPages) -> None:
        self._release_before(held, len(held.pages))

    def _release_before(self, held: WindowPages, number: int) -> None:
        for page in held.pages[held.first_held : number]:
            self.pool.release(page)
        held.first_held = number
