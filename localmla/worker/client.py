"""Starts a worker process and talks to it from an event loop. It imports no torch."""

import asyncio
import contextlib
import itertools
import logging
import os
import pickle
import sys
from collections.abc import AsyncGenerator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection, Pipe
from typing import Any, NamedTuple, Self

import psutil

from localmla.chat.request import GenerationRequest
from localmla.chat.updates import Done, Update
from localmla.engine.options import Options
from localmla.engine.request import Sampling, check_whole
from localmla.errors import InputError, LocalmlaError
from localmla.platform.processes import ending_signal, was_killed
from localmla.reporting import Reporter
from localmla.retrieval.request import RetrievalRequest, Retrieved
from localmla.store.runnable import Runnable
from localmla.worker import wire
from localmla.worker.link import Link

_CLOSING_S = 10


class WorkerLostError(LocalmlaError):
    """The worker was closed, or has crashed."""


class _Exchange(NamedTuple):
    command: wire.Command
    answers: asyncio.Queue[wire.Answer]


class Worker:
    """For one event loop. Any number of requests may be open at once."""

    command: tuple[str, ...] = (sys.executable, "-P", "-m", "localmla.worker")
    ready: wire.Ready

    def __init__(
        self, process: asyncio.subprocess.Process, connection: Connection, reporter: Reporter
    ) -> None:
        self._process, self._reporter = process, reporter
        self._numbers = itertools.count()
        self._open: dict[int, _Exchange] = {}
        self._lost: str | None = None
        # A connection blocks, and the event loop must not: threads send and receive for it.
        loop, ended = asyncio.get_running_loop(), asyncio.Event()
        self._sender = ThreadPoolExecutor(1)
        self._link = Link(
            connection,
            on_message=lambda batch: _call_in(loop, self._deliver, batch),
            on_end=lambda: _call_in(loop, ended.set),
        )
        self._listener = asyncio.create_task(self._await_end(ended))

    @classmethod
    async def start(
        cls, model: Runnable, options: Options, reporter: Reporter, retrieves: bool = False
    ) -> Self:
        """Returns once the model is loaded. Cancelling it ends the child."""
        ours, theirs = Pipe()
        with theirs, contextlib.ExitStack() as undo:
            undo.callback(ours.close)
            process = await asyncio.create_subprocess_exec(
                *cls.command,
                stdin=theirs.fileno(),
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.STDOUT,
                env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,  # out of reach of the terminal's Ctrl-C
            )
            undo.pop_all()
        worker = cls(process, ours, reporter)
        try:
            worker.ready = await worker._load(wire.Start(model, options, retrieves))
        except BaseException:
            await worker.close(patience_s=0)
            raise
        return worker

    @property
    def alive(self) -> bool:
        return self._lost is None

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def resident_bytes(self) -> int:
        """The RAM that it holds now."""
        with contextlib.suppress(psutil.Error):
            return int(psutil.Process(self.pid).memory_info().rss)
        return 0

    async def generate(self, request: GenerationRequest) -> AsyncGenerator[Update, None]:
        """`Accepted` to `Done`. Closing the generator, or cancelling its reader, stops the work."""
        with self._exchange(wire.Submit(request)) as answers:
            update = None
            while not isinstance(update, Done):
                yield (update := await _next(answers))

    def retune(
        self, request: GenerationRequest, sampling: Sampling, max_tokens: int | None
    ) -> None:
        """Changes the running replies to this request object, from their next token on."""
        if max_tokens is not None:
            check_whole("max_tokens", max_tokens, 1)
        for number, (command, _) in self._open.items():
            if isinstance(command, wire.Submit) and command.request is request:
                self._send(number, wire.Retune(sampling, max_tokens))

    async def defaults(self) -> wire.Defaults:
        with self._exchange(wire.Describe()) as answers:
            defaults: wire.Defaults = await _next(answers)
            return defaults

    async def tokenize(self, request: GenerationRequest, bos: bool = True) -> list[int]:
        """The request's prompt, however long. `bos` matters only to a `prompt` of text."""
        with self._exchange(wire.Tokenize(request, bos)) as answers:
            tokens: wire.Tokens = await _next(answers)
            return tokens.ids

    async def count_tokens(self, request: GenerationRequest) -> int:
        with self._exchange(wire.CountTokens(request)) as answers:
            count: wire.TokenCount = await _next(answers)
            return count.tokens

    async def detokenize(self, tokens: list[int]) -> str:
        with self._exchange(wire.Detokenize(tokens)) as answers:
            detokenized: wire.Detokenized = await _next(answers)
            return detokenized.text

    async def retrieve(self, request: RetrievalRequest) -> Retrieved:
        """All that a worker does which was started with `retrieves`."""
        with self._exchange(wire.Retrieve(request)) as answers:
            retrieved: Retrieved = await _next(answers)
            return retrieved

    async def figures(self) -> wire.Figures:
        """The engine's load and memory, read between two steps."""
        with self._exchange(wire.Measure()) as answers:
            figures: wire.Figures = await _next(answers)
            return figures

    async def close(self, patience_s: float = _CLOSING_S) -> None:
        """Open requests end with an error. Returns once the model's memory is free."""
        self._lost = self._lost or "The model was unloaded. Ask again."
        self._send(next(self._numbers), wire.Stop())
        try:
            await asyncio.wait([self._listener], timeout=patience_s)
        finally:
            self._kill()
        await asyncio.shield(self._listener)

    def _kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            self._process.kill()

    async def _load(self, start: wire.Start) -> wire.Ready:
        with self._exchange(start) as answers, contextlib.ExitStack() as shown:
            while not isinstance(answer := await _next(answers), wire.Ready):
                if isinstance(answer, wire.Notice):
                    self._reporter.notice(answer.text)
                elif isinstance(answer, wire.Task):
                    shown.close()
                    advance = shown.enter_context(self._reporter.task(*answer))
                else:
                    advance(answer.amount)
        return answer

    @contextlib.contextmanager
    def _exchange(self, command: wire.Command) -> Iterator[asyncio.Queue[wire.Answer]]:
        if self._lost:
            raise WorkerLostError(self._lost)
        number = next(self._numbers)
        try:
            self._send(number, command)
        except RecursionError:
            raise InputError("The request is nested too deeply. Flatten it.") from None
        # No bound: a reader that lags holds nobody up, and a reply is no longer than the context.
        self._open[number] = _Exchange(command, asyncio.Queue())
        try:
            yield self._open[number].answers
        finally:
            del self._open[number]
            self._send(number, wire.Cancel())

    def _send(self, number: int, command: wire.Command) -> None:
        if not self._listener.done():
            self._sender.submit(self._link.send_pickled, pickle.dumps((number, command)))

    async def _await_end(self, ended: asyncio.Event) -> None:
        last_words = asyncio.create_task(self._log_output())
        try:
            await ended.wait()
        except asyncio.CancelledError:  # the event loop is closing, and nobody has closed us
            self._kill()
            raise
        status, words = await self._process.wait(), await last_words
        self._lost = self._lost or _obituary(status, words)
        self._sender.shutdown(wait=False)
        for _, answers in self._open.values():
            answers.put_nowait(WorkerLostError(self._lost))

    def _deliver(self, batch: wire.Batch) -> None:
        for number, answer in batch:
            if number in self._open:
                self._open[number].answers.put_nowait(answer)
            elif isinstance(answer, wire.Notice):
                self._reporter.notice(answer.text)

    async def _log_output(self) -> str:
        """What the child prints must not land on a screen that the parent draws."""
        assert self._process.stdout
        text = ""
        while data := await self._process.stdout.read(2**16):
            if said := data.decode(errors="replace").strip():
                logging.getLogger("localmla").warning("%s", text := said)
        return text.rpartition("\n")[2]


def _call_in(loop: asyncio.AbstractEventLoop, function: Callable[..., None], *values: Any) -> None:
    with contextlib.suppress(RuntimeError):  # the loop is closed
        loop.call_soon_threadsafe(function, *values)


async def _next(answers: asyncio.Queue[wire.Answer]) -> Any:
    if isinstance(answer := await answers.get(), LocalmlaError):
        raise answer
    return answer


def _obituary(status: int, last_words: str) -> str:
    if was_killed(status):
        return "The model's process was killed, perhaps for lack of memory. Try a lower --ram."
    cause = ending_signal(status) or last_words or f"status {status}"
    return f"The model's process has crashed ({cause}). Load the model again."
