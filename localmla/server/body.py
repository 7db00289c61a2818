"""Reads a request's JSON, within limits."""

import asyncio
import codecs
import re
from typing import Any

from pydantic_core import from_json
from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from localmla.server.errors import ApiError

MAX_BODY_BYTES = 16 * 2**20  # without images and other encoded files
MAX_SENT_BYTES = 512 * 2**20  # with them
MAX_NESTING = 64
MAX_VALUES = 2**21  # a million token ids fit
# Base64 that is the value of a key, as JSON may escape it. A file that is cut while it still
# arrives keeps its mark, by which the rest is found.
_ENCODED_FILE = re.compile(
    rb'("(?:url|image_url|audio_url|file_data|data|base64|result)"\s{0,9}:\s{0,9}'
    rb'"(?:data:[^",]{0,100},)?)(?:\[cut\]|(?:[A-Za-z0-9+/=]|\\[/u]){4096})'
    rb"(?:[A-Za-z0-9+/=]++|\\[/u])*+"
)
# A pair of surrogates or a lone one, after any number of escaped backslashes.
_SURROGATES = re.compile(
    rb"(?<!\\)(?P<before>(?:\\\\)*+)"
    rb"(?:\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(?P<lone>\\ud[89a-f][0-9a-f]{2}))",
    re.IGNORECASE,
)


def attended(app: ASGIApp) -> ASGIApp:
    """Checks the body when a route asks for it, and cancels the route if its client then leaves."""

    async def attend(scope: Scope, receive: Receive, send: Send) -> None:
        MutableHeaders(scope=scope)["content-type"] = "application/json"  # curl would say a form
        has_body = asyncio.Event()

        async def whole_body() -> Message:
            _check(data := _without_lone_surrogates(await _read(Request(scope, receive))))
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
    """An agent sends all of its screenshots again with each turn, though no model reads them.

    So a body that is too large loses its encoded files as it arrives, before it is judged.
    """
    too_large = ApiError(
        413,
        f"The request is over {MAX_BODY_BYTES // 2**20} MiB, or {MAX_SENT_BYTES // 2**20} MiB "
        "with its images. Send less.",
        reason="its body is too large",
    )
    if int(request.headers.get("content-length", 0)) > MAX_SENT_BYTES:
        raise too_large
    if (encoding := request.headers.get("content-encoding", "identity")) != "identity":
        message = f"The request is encoded as {encoding[:40]!r}. Send it uncompressed."
        raise ApiError(415, message, reason="its body is compressed")

    def cut_files() -> None:
        data[:] = _ENCODED_FILE.sub(rb"\1[cut]", data)
        if len(data) > MAX_BODY_BYTES:
            raise too_large

    data, sent_bytes = bytearray(), 0
    async for piece in request.stream():
        data += piece
        if (sent_bytes := sent_bytes + len(piece)) > MAX_SENT_BYTES:
            raise too_large
        if len(data) > 2 * MAX_BODY_BYTES:  # so that at least half of what is searched is new
            cut_files()
    if sent_bytes > MAX_BODY_BYTES:
        cut_files()
    return bytes(data)


def _without_lone_surrogates(data: bytes) -> bytes:
    """A JavaScript client that shortens a tool's output can cut an emoji in two."""
    if b"\\ud" not in data and b"\\uD" not in data:
        return data
    return _SURROGATES.sub(lambda m: m["before"] + rb"\ufffd" if m["lone"] else m[0], data)


def _check(data: bytes) -> None:
    message = f"The request is nested over {MAX_NESTING} levels deep. Flatten it."
    too_deep = ApiError(400, message, reason="its body is nested too deeply")
    try:
        document = from_json(data.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
    except ValueError as error:
        if "recursion limit" in str(error):
            raise too_deep from None
        message = f"The request is not JSON in UTF-8: {error}."
        raise ApiError(400, message, reason="its body is not JSON") from None
    if not isinstance(document, dict):
        raise ApiError(400, "The request must be one JSON object.", reason="its body is no object")
    level: list[Any] = [document]
    count = 0
    for _ in range(MAX_NESTING):
        if (count := count + sum(map(len, level))) > MAX_VALUES:
            message = f"The request has over {MAX_VALUES} values. Send less."
            raise ApiError(413, message, reason="its body has too many values")
        values = (v for one in level for v in (one.values() if isinstance(one, dict) else one))
        if not (level := [value for value in values if isinstance(value, dict | list)]):
            return
    raise too_deep
