"""The child process. Its standard input is the connection to its parent."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import NoReturn

from localmla.errors import LocalmlaError
from localmla.platform.head_start import head_start
from localmla.platform.processes import ignore_stop_signals
from localmla.reporting import Advance, Reporter
from localmla.worker import wire
from localmla.worker.link import Link

# While a thread renders a prompt, the engine waits this long for the GIL after each kernel.
_SWITCH_INTERVAL_S = 1e-4
# llguidance follows a schema's references by recursion, and overflows the usual 8 MiB.
_STACK_BYTES = 2**28
_Inbox = SimpleQueue[tuple[int, object]]


class _ParentReporter(Reporter):
    """Passes notices and progress to the parent's reporter."""

    def __init__(self, link: Link, number: int) -> None:
        self._link, self._number = link, number

    def notice(self, text: str) -> None:
        self._link.send([(self._number, wire.Notice(text))])

    @contextlib.contextmanager
    def task(self, description: str, total: float) -> Iterator[Advance]:
        self._link.send([(self._number, wire.Task(description, total))])
        yield lambda amount: self._link.send([(self._number, wire.Advanced(amount))])


def run() -> NoReturn:
    try:
        _serve()
    except BaseException:
        sys.excepthook(*sys.exc_info())
        os._exit(1)
    os._exit(0)  # without waiting for a thread that prepares a request


def _serve() -> None:
    # A service manager signals every process. The parent decides when this one ends.
    ignore_stop_signals()
    inbox: _Inbox = SimpleQueue()
    # It listens before torch is imported, which takes seconds, and ends when the parent does.
    link = Link(Connection(os.dup(0)), inbox.put, lambda: os._exit(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # a compiler that we start must not hold it open
    number, start = inbox.get()
    assert isinstance(start, wire.Start)

    serve = _serve_retriever if start.retrieves else _serve_chat_model
    serve(start, number, link, inbox)


def _serve_retriever(start: wire.Start, number: int, link: Link, inbox: _Inbox) -> None:
    os.environ["HF_HUB_OFFLINE"] = "1"  # whatever a model's files ask for
    try:
        with head_start("cpu"):
            import torch

            from localmla.platform.cpu import default_threads
            from localmla.retrieval.retriever import Retriever
            from localmla.worker.retrieval_loop import serve_retrieval

            torch.set_num_threads(start.options.threads or default_threads(beside_gpu=False))
            retriever = Retriever(start.model.path)
    except LocalmlaError as error:
        link.send([(number, error)])
        return
    link.send([(number, wire.Ready(retriever.context, "sentence-transformers, on the CPU"))])
    serve_retrieval(retriever, link, inbox)


def _serve_chat_model(start: wire.Start, number: int, link: Link, inbox: _Inbox) -> None:
    model, reporter = start.model, _ParentReporter(link, number)
    try:
        with head_start(start.options.device):
            from localmla.engine.cache.disk.identity import Stamp
            from localmla.engine.startup import start_engine
            from localmla.worker.loop import Loop

            stamp, checkpoint = Stamp.of(model.path, model.base), model.open(reporter)
            processor = model.chat_processor(checkpoint.architecture, start.options.sampling)
            processor.warm_up()
            engine = start_engine(checkpoint, start.options, reporter, stamp)
    except LocalmlaError as error:
        link.send([(number, error)])
        return
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    threading.stack_size(_STACK_BYTES)
    with contextlib.closing(engine):
        plan, kernels = engine.plan, engine.runner.model.kernels.name
        is_all_in_vram = plan.uses_gpu and not (plan.ram_experts or plan.has_ram_matrices)
        memory = plan.ram_bytes, plan.vram_bytes, is_all_in_vram
        link.send([(number, wire.Ready(plan.context, kernels, *memory))])
        Loop(processor, engine, link, inbox).run()
