"""The server's life, from its first model to the signal that ends it."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Iterator

import prometheus_client
import uvicorn

from localmla.errors import LocalmlaError
from localmla.platform.limits import allow_open_files
from localmla.platform.processes import on_stop
from localmla.reporting import Reporter
from localmla.server.access import Access, guarded
from localmla.server.app import make_app
from localmla.server.body import attended
from localmla.server.desk import Desk
from localmla.server.errors import ApiError
from localmla.server.listener import url_of
from localmla.server.metrics import Metrics
from localmla.server.names import Names
from localmla.server.pool import MAX_OPEN_REQUESTS, Pool

GRACE_S = 5.0  # for replies to finish in; Docker kills after 10 s
FAREWELL_S = 2.0  # for clients to take the errors that end the others


class Service(uvicorn.Server):
    def __init__(self, names: Names, pool: Pool, access: Access, reporter: Reporter) -> None:
        prometheus_client.disable_created_metrics()
        metrics = Metrics(pool, reporter)
        app = metrics.observed(guarded(attended(make_app(Desk(names, pool, metrics))), access))
        config = uvicorn.Config(
            app,
            interface="asgi3",
            lifespan="off",
            ws="none",
            proxy_headers=False,
            log_config=None,
            log_level=logging.ERROR,
            access_log=False,
            headers=[("server", "localmla")],
            timeout_keep_alive=75,  # longer than clients', lest we close one as it is reused
        )
        super().__init__(config)
        self._names, self._pool, self._reporter = names, pool, reporter
        self._hurry = asyncio.Event()

    async def run_on(self, listener: socket.socket) -> None:
        """Requests are taken while the first model loads. If it cannot, that is the end."""
        allow_open_files(2 * MAX_OPEN_REQUESTS)  # each waiting request holds a socket
        opening = asyncio.create_task(self._open(url_of(listener)))
        try:
            await self.serve([listener])
        finally:
            await self._pool.close()
        if problem := await opening:
            raise LocalmlaError(problem)

    async def _open(self, url: str) -> str | None:
        try:
            if default := self._names.default:
                async with self._pool.use(default):
                    pass
        except ApiError as error:
            if self.should_exit:
                return None
            self.should_exit = True
            return error.detail
        self._reporter.notice(f"Serving at {url}/v1. Ctrl-C stops it.")
        return None

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        closing = asyncio.create_task(super().shutdown(sockets))
        closing.add_done_callback(lambda _: self._hurry.set())
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._hurry.wait(), GRACE_S)
        await self._pool.close()
        await asyncio.wait([closing], timeout=FAREWELL_S)
        # A client that neither sends nor reads is cut off, which ends its request as if it had
        # left. uvicorn's own time-out would cancel the request instead, and log a traceback.
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await closing

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn's own would raise them again, and make a failure of an orderly end."""
        yield

    def stop_on_signals(self) -> None:
        on_stop(self.stop)

    def stop(self) -> None:
        """A second call does not wait for replies to finish."""
        if self.should_exit:
            self._hurry.set()
        self.should_exit = True
