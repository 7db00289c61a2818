"""Reads a request's JSON, within limits, and says what is wrong with it."""

import asyncio
import codecs
from collections.abc import Mapping, Sequence
from itertools import zip_longest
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


def explain(problems: Sequence[Mapping[str, Any]], document: Any) -> ApiError:
    """A union reports a problem for each of its forms. The deepest is of the one that was meant."""

    def nearness(problem: Mapping[str, Any]) -> tuple[int, bool]:
        wants_text = problem["type"] in ("literal_error", "string_type")
        return len(_path(problem, document)), wants_text == isinstance(problem["input"], str)

    problem = max(problems, key=nearness)
    place = ".".join(_path(problem, document))[:200]
    details = problem.get("ctx", {})
    match problem["type"]:
        case "missing":
            message = f"{place} is required."
        case "union_tag_invalid":
            message = (
                f"{place} is of the kind {details['tag'][:40]!r}, which is not supported. "
                f"Choose from {details['expected_tags']}."
            )
        case "union_tag_not_found":
            message = f"{place} needs a {details['discriminator']}."
        case "value_error":
            message = f"{place}: {details['error']}" if place else str(details["error"])
        case "model_type" | "model_attributes_type" | "dict_type":
            message = f"{place}: Input should be an object."
        case _:
            message = f"{place}: {problem['msg']}."
    return ApiError(400, message, param=place or None)


def _path(problem: Mapping[str, Any], document: Any) -> list[str]:
    """The steps that lead through the document, without pydantic's names for a union's forms."""
    path, steps = [], list(problem["loc"][1:])
    missing = [steps.pop()] if problem["type"] == "missing" and steps else []
    for step, following in zip_longest(steps, steps[1:]):
        if isinstance(document, dict):
            leads_on = step in document and not _is_tag(step, following, document, problem["input"])
        else:
            leads_on = isinstance(document, list) and isinstance(step, int)
        if leads_on:
            path.append(str(step))
            document = document[step]
    return path + missing


def _is_tag(step: object, following: object, holder: dict[str, Any], culprit: object) -> bool:
    """A form is named by its `type`, which is often a key too: {"type": "text", "text": ...}."""
    if step != holder.get("type"):
        return False
    if following is None:
        return isinstance(culprit, dict) and culprit.get("type") == step
    return following in holder
