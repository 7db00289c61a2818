"""The process of a pull. It reports in lines of JSON, and ends when its input does."""

import contextlib
import itertools
import json
import os
import sys
import threading
from collections.abc import Iterator

from localmla.errors import LocalmlaError
from localmla.reporting import Advance, Reporter
from localmla.sizes import show_file_size
from localmla.store.install import LARGE_DOWNLOAD_BYTES, locate
from localmla.store.making import Cost


class _Parent(Reporter):
    def __init__(self) -> None:
        self._pipe = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)  # for whatever a library prints
        self._keys = itertools.count()
        self._sending, self._agreed = threading.Lock(), threading.Event()
        threading.Thread(target=self._listen, daemon=True).start()

    def send(self, *report: object) -> None:
        with self._sending:
            print(json.dumps(report), file=self._pipe, flush=True)

    def notice(self, text: str) -> None:
        self.send("notice", text)

    @contextlib.contextmanager
    def task(self, description: str, total: float) -> Iterator[Advance]:
        self.send("task", key := next(self._keys), description, float(total))
        try:
            yield lambda amount: self.send("advance", key, float(amount))
        finally:
            self.send("end", key)

    def approve(self, cost: Cost) -> None:
        if cost.download_bytes > LARGE_DOWNLOAD_BYTES:
            download, size = map(show_file_size, (cost.download_bytes, cost.installed_bytes))
            self.send("question", f"{cost.name} is {download} to download, and {size} installed.")
            self._agreed.wait()

    def _listen(self) -> None:
        while os.read(0, 1):
            self._agreed.set()
        os._exit(1)


def main() -> None:
    parent = _Parent()
    try:
        locate(sys.argv[1], parent, parent.approve)
    except (LocalmlaError, OSError) as error:
        parent.send("error", str(error))


if __name__ == "__main__":
    main()
