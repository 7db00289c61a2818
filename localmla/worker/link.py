"""The child's end of the socket."""

import contextlib
import os
import pickle
import socket
import threading
from collections.abc import Iterator

from localmla.reporting import Advance, Reporter
from localmla.worker import wire


class Link:
    def __init__(self, connection: socket.socket) -> None:
        self._connection, self._incoming = connection, connection.makefile("rb")
        self._sending = threading.Lock()

    def receive(self) -> tuple[int, wire.Command]:
        """However the parent ends, its end of the socket closes, and this process follows it."""
        with contextlib.suppress(ConnectionError):
            if len(header := self._incoming.read(wire.HEADER.size)) == wire.HEADER.size:
                [size] = wire.HEADER.unpack(header)
                if len(data := self._incoming.read(size)) == size:
                    message: tuple[int, wire.Command] = pickle.loads(data)
                    return message
        os._exit(0)

    def send(self, batch: wire.Batch) -> None:
        data = wire.frame(batch)
        with self._sending, contextlib.suppress(ConnectionError):
            self._connection.sendall(data)


class LinkReporter(Reporter):
    """Has the parent's reporter do the telling."""

    def __init__(self, link: Link, number: int) -> None:
        self._link, self._number = link, number

    def notice(self, text: str) -> None:
        self._link.send([(self._number, wire.Notice(text))])

    @contextlib.contextmanager
    def task(self, description: str, total: float) -> Iterator[Advance]:
        self._link.send([(self._number, wire.Task(description, total))])
        yield lambda amount: self._link.send([(self._number, wire.Advanced(amount))])
