"""The child process. Its standard input is the socket to its parent."""

import contextlib
import os
import signal
import socket
import sys
import threading
from queue import SimpleQueue
from typing import NoReturn

from localmla.errors import LocalmlaError
from localmla.worker import wire
from localmla.worker.link import Link, LinkReporter

# While a thread renders a prompt, the engine waits this long for the GIL after each kernel.
_SWITCH_INTERVAL_S = 1e-4
# llguidance follows a schema's references by recursion, and overflows the usual 8 MiB.
_STACK_BYTES = 2**28


def run() -> NoReturn:
    try:
        _serve()
    except BaseException:
        sys.excepthook(*sys.exc_info())
        os._exit(1)
    os._exit(0)  # without waiting for a thread that prepares a request


def _serve() -> None:
    # A service manager signals every process. The parent decides when this one ends.
    for ignored in (signal.SIGINT, signal.SIGTERM):
        signal.signal(ignored, signal.SIG_IGN)
    link = Link(socket.socket(fileno=os.dup(0)))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # a compiler that we start must not hold it open
    number, start = link.receive()
    assert isinstance(start, wire.Start)
    inbox: SimpleQueue[tuple[int, object]] = SimpleQueue()

    def listen() -> None:
        while True:
            inbox.put(link.receive())

    threading.Thread(target=listen, daemon=True).start()  # before torch, which takes seconds

    from localmla.chat.processor import ChatProcessor
    from localmla.checkpoint.reader import Checkpoint
    from localmla.engine.cache.disk.identity import Stamp
    from localmla.engine.cache.disk.keeper import keep_prefixes
    from localmla.engine.startup import start_engine
    from localmla.worker.loop import Loop

    stamp, reporter = Stamp.of(start.folder), LinkReporter(link, number)
    try:
        checkpoint = Checkpoint(start.folder)
        processor = ChatProcessor(start.folder, checkpoint.architecture, start.options.sampling)
        processor.warm_up()
        engine = start_engine(checkpoint, start.options, reporter)
        keep_prefixes(engine, stamp, reporter)
    except LocalmlaError as error:
        link.send([(number, error)])
        return
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    threading.stack_size(_STACK_BYTES)
    with contextlib.closing(engine):
        link.send([(number, wire.Ready(engine.plan.context, engine.runner.kernels.name))])
        Loop(processor, engine, link, inbox).run()
