"""How slow work tells a front end what it is doing."""

import contextlib
import logging
from collections.abc import Callable, Iterator

Advance = Callable[[float], None]
DOWNLOADING = "Downloading"  # this task counts bytes


class Reporter:
    """This one is for programs: it shows no progress, and its notices go to the log."""

    def notice(self, text: str) -> None:
        logging.getLogger("localmla").warning("%s", text)

    @contextlib.contextmanager
    def task(self, description: str, total: float) -> Iterator[Advance]:
        yield lambda _: None
