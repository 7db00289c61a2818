"""Saves what keeps changing: not at every change, and never long after one."""

import asyncio
from collections.abc import Callable

_DELAY_S = 0.5  # a kill may lose the last second, and no more


class Autosave:
    def __init__(self, save: Callable[[], None]) -> None:
        self._save = save
        self._due: asyncio.TimerHandle | None = None

    def soon(self) -> None:
        self._due = self._due or asyncio.get_running_loop().call_later(_DELAY_S, self.now)

    def now(self) -> None:
        if self._due:
            self._due.cancel()
        self._due = None
        self._save()
