"""Either end of the connection between a worker and its parent."""

import contextlib
import pickle
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any


class Link:
    """Both ends are ours, so messages are pickled. A thread of its own receives them."""

    def __init__(
        self, connection: Connection, on_message: Callable[[Any], None], on_end: Callable[[], None]
    ) -> None:
        """`on_end` is called when the other process has ended, however it did."""
        self._connection, self._sending = connection, threading.Lock()
        threading.Thread(target=self._receive, args=(on_message, on_end), daemon=True).start()

    def send(self, message: object) -> None:
        self.send_pickled(pickle.dumps(message))

    def send_pickled(self, data: bytes) -> None:
        """Waits while the connection is full. What is sent to an ended process is dropped."""
        with self._sending, contextlib.suppress(OSError):
            self._connection.send_bytes(data)

    def _receive(self, on_message: Callable[[Any], None], on_end: Callable[[], None]) -> None:
        try:
            with contextlib.suppress(EOFError, OSError):
                while True:
                    on_message(self._connection.recv())
        finally:
            on_end()
            with self._sending:
                self._connection.close()
