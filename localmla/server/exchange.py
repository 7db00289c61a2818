"""One request's work, and the reply that is made of it: as a stream, or all at once."""

import asyncio
import contextlib
import time
from collections.abc import Iterable, Sequence

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from localmla.chat.request import GenerationRequest
from localmla.chat.updates import Accepted, Done, Progress, Scores, Update
from localmla.server.apis.writer import Chunk, Writer, json_response
from localmla.server.errors import FAILURE, ApiError
from localmla.server.log import PrefillLog, summary_of_replies
from localmla.server.metrics import WORK, Metrics
from localmla.server.names import Model
from localmla.server.pool import Pool
from localmla.worker import Worker

KEEP_ALIVE_S = 5.0
_STREAM_HEADERS = [
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # for nginx
]


class Exchange(Response):
    """The work runs ahead of the sending, so a client that reads slowly holds no model."""

    def __init__(
        self,
        pool: Pool,
        metrics: Metrics,
        model: Model,
        requests: Sequence[GenerationRequest],
        writer: Writer,
        streams: bool,
        keep_s: float | None = None,
    ) -> None:
        super().__init__()
        self._pool, self._metrics, self._model = pool, metrics, model
        self._requests, self._writer, self._streams = requests, writer, streams
        self._keep_s = keep_s
        self._ends: list[Done] = []
        self._updates: list[tuple[int, Update]] = []
        self._news = asyncio.Event()
        self._accepted: dict[int, Accepted] = {}
        self._start_s = time.perf_counter()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        work = asyncio.create_task(self._work())
        work.add_done_callback(lambda _: self._news.set())
        try:
            # A refusal needs its own status, so nothing is sent until all is accepted.
            while not work.done() and not (self._streams and self._is_accepted):
                await self._wait(None)
            if self._streams and self._is_accepted:
                await self._stream(work, send)
            elif error := work.result():
                await self._refuse(error, send)
            else:
                self._feed_writer()
                await json_response(self._writer.whole())(scope, receive, send)
        finally:
            scope[WORK] = summary_of_replies(self._model.name, self._ends)
            if not work.cancel():
                scope[FAILURE] = work.result()

    async def _refuse(self, error: ApiError, send: Send) -> None:
        if not (self._streams and (chunks := self._writer.refusal_as_stream(error))):
            raise error
        await self._start_stream(send)
        await send(
            {"type": "http.response.body", "body": b"".join(map(self._writer.frame, chunks))}
        )

    async def _start_stream(self, send: Send) -> None:
        headers = [(b"content-type", self._writer.stream_type.encode()), *_STREAM_HEADERS]
        await send({"type": "http.response.start", "status": 200, "headers": headers})

    async def _stream(self, work: asyncio.Task[ApiError | None], send: Send) -> None:
        async def write(chunks: Iterable[Chunk], more: bool = True) -> None:
            body = b"".join(map(self._writer.frame, chunks))
            await send({"type": "http.response.body", "body": body, "more_body": more})

        await self._start_stream(send)
        sent_s = time.monotonic()
        while not work.done():
            chunks = self._feed_writer()
            if chunks or time.monotonic() >= sent_s + KEEP_ALIVE_S:
                await write(chunks or [self._writer.keep_alive()])
                sent_s = time.monotonic()
            await self._wait(sent_s + KEEP_ALIVE_S - time.monotonic())
        chunks, error = self._feed_writer(), work.result()
        await write([*chunks, *(self._writer.fail(error) if error else self._writer.end())], False)

    async def _wait(self, timeout_s: float | None) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await self._news.wait()
        self._news.clear()

    def _feed_writer(self) -> list[Chunk]:
        updates, self._updates = self._updates, []
        return [chunk for index, update in updates for chunk in self._writer.feed(index, update)]

    async def _work(self) -> ApiError | None:
        count, is_chat = len(self._requests), self._requests[0].prompt is None
        try:
            async with self._pool.use(self._model, count, is_chat, self._keep_s) as worker:
                self._writer.load_s = time.perf_counter() - self._start_s
                try:
                    async with asyncio.TaskGroup() as group:
                        for index, request in enumerate(self._requests):
                            group.create_task(self._follow(worker, index, request))
                except ExceptionGroup as errors:
                    raise errors.exceptions[0] from None
        except Exception as error:
            return ApiError.of(error)
        return None

    def _accept(self, index: int, accepted: Accepted) -> None:
        """The openai package's stream helper needs the choices to begin in their order."""
        self._accepted[index] = accepted
        if self._is_accepted:
            self._updates[:0] = sorted(self._accepted.items())
            self._news.set()

    @property
    def _is_accepted(self) -> bool:
        return len(self._accepted) == len(self._requests)

    async def _follow(self, worker: Worker, index: int, request: GenerationRequest) -> None:
        has_begun, prefill = False, PrefillLog(self._model.name, self._metrics.reporter)
        async with contextlib.aclosing(worker.generate(request)) as updates:
            async for update in updates:
                if isinstance(update, Progress):
                    prefill.note(update)
                    continue
                if isinstance(update, Accepted):
                    self._accept(index, update)
                    continue
                if not has_begun and not (isinstance(update, Scores) and update.of_prompt):
                    has_begun = True
                    self._metrics.first_token_s.observe(time.perf_counter() - self._start_s)
                if isinstance(update, Done):
                    self._metrics.count(update)
                    self._ends.append(update)
                self._updates.append((index, update))
                self._news.set()
