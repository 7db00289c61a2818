"""Reads a request's JSON, within limits."""

import asyncio
import codecs
from typing import Any

from pydantic_core import from_json
from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from localmla.server.errors import ApiError

MAX_BODY_BYTES = 16 * 2**20
MAX_NESTING = 64
MAX_VALUES = 2**21  # a million token ids fit


def attended(app: ASGIApp) -> ASGIApp:
    """Checks the body when a route asks for it, and cancels the route if its client then leaves."""

    async def attend(scope: Scope, receive: Receive, send: Send) -> None:
        MutableHeaders(scope=scope)["content-type"] = "application/json"  # curl would say a form
        has_body = asyncio.Event()

        async def whole_body() -> Message:
            _check(data := await _read(Request(scope, receive)))
            has_body.set()
            return {"type": "http.request", "body": data}

        async def watch() -> None:
            await has_body.wait()
            await receive()  # all that can still come is the end of the connection
            answering.cancel()

        answering = asyncio.ensure_future(app(scope, whole_body, send))
        watching = asyncio.create_task(watch())
        try:
            await asyncio.wait([answering])
        finally:
            answering.cancel()
            watching.cancel()
        if not answering.cancelled():
            answering.result()

    return attend


async def _read(request: Request) -> bytes:
    too_large = ApiError(413, f"The request is over {MAX_BODY_BYTES // 2**20} MiB. Send less.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    if (encoding := request.headers.get("content-encoding", "identity")) != "identity":
        raise ApiError(415, f"The request is encoded as {encoding[:40]!r}. Send it uncompressed.")
    data = bytearray()
    async for piece in request.stream():
        data += piece
        if len(data) > MAX_BODY_BYTES:
            raise too_large
    return bytes(data)


def _check(data: bytes) -> None:
    too_deep = ApiError(400, f"The request is nested over {MAX_NESTING} levels deep. Flatten it.")
    try:
        document = from_json(data.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
    except ValueError as error:
        if "recursion limit" in str(error):
            raise too_deep from None
        raise ApiError(400, f"The request is not JSON in UTF-8: {error}.") from None
    if not isinstance(document, dict):
        raise ApiError(400, "The request must be one JSON object.")
    level: list[Any] = [document]
    count = 0
    for _ in range(MAX_NESTING):
        if (count := count + sum(map(len, level))) > MAX_VALUES:
            raise ApiError(413, f"The request has over {MAX_VALUES} values. Send less.")
        values = (v for one in level for v in (one.values() if isinstance(one, dict) else one))
        if not (level := [value for value in values if isinstance(value, dict | list)]):
            return
    raise too_deep
