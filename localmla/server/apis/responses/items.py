"""Reads the items of `input`."""

import base64
import contextlib
from collections.abc import Iterator
from typing import Any

from localmla.chat.request import Call
from localmla.server.apis.history.content import (
    SEALED_SUMMARY,
    read_call,
    read_content,
    read_result,
    read_thought,
)
from localmla.server.apis.history.entries import Entry, read_message
from localmla.server.apis.history.parts import (
    Thought,
    Unreadable,
    as_text,
    first_of,
    kind_of,
    text_of,
)
from localmla.server.apis.responses.toolset import full_name
from localmla.server.errors import ApiError

SEAL = "localmla:"  # leads `encrypted_content`, which some clients send back in place of the text
_PASSED_OVER = (
    # What OpenAI's own tools did. The assistant's text has what came of it.
    "code_interpreter_call",
    "file_search_call",
    "image_generation_call",
    "mcp_approval_request",
    "mcp_approval_response",
    "mcp_call",
    "mcp_list_tools",
    "tool_search_call",
    "web_search_call",
    # These change the settings or the tools, which the request reads from them.
    "additional_tools",
    "configuration_update",
    "tool_search_output",
    # These say nothing that a model could read.
    "compaction_trigger",
    "ghost_snapshot",
    "other",
    "reasoning_deadline",
)
_BOOKKEEPING = ("type", "id", "call_id", "status", "caller", "fingerprint")


def read_items(items: list[Any], expects_storage: bool) -> Iterator[Entry]:
    if items and kind_of(items[-1]) == "compaction_trigger":
        place = f"input.{len(items) - 1}"
        message = f"{place}: This server does not compact. Ask the model for a summary."
        raise ApiError(400, message, param=place)
    for index, item in enumerate(items):
        if item is not None and kind_of(item) not in _PASSED_OVER:
            yield _read_item(item, f"input.{index}", expects_storage)


def _read_item(item: Any, place: str, expects_storage: bool) -> Entry:
    kind = kind_of(item)
    if kind == "item_reference" or (not kind and _is_bare_id(item)):
        return _read_reference(place, expects_storage)
    if kind == "agent_message":
        parts = list(read_content(item.get("content"), f"{place}.content"))
        return Entry("user", [text_of(parts)], as_text(item.get("author")))
    if kind in ("", "message") or "role" in item:
        return read_message(item, place)
    if kind in ("reasoning", "agent_reasoning"):
        return Entry("assistant", [_read_reasoning(item)])
    if kind in ("function_call", "custom_tool_call"):
        call = read_call(item)
        return Entry("assistant", [call._replace(name=_in_namespace(item, call.name))])
    if kind.endswith("_call") or kind == "program":
        return Entry("assistant", [_read_built_in_call(item)])
    if kind.endswith("_output"):
        result = read_result({"call_id": item.get("id"), **item})
        return Entry(
            "tool", [result._replace(tool=result.tool and _in_namespace(item, result.tool))]
        )
    if kind in ("compaction", "compaction_summary", "context_compaction"):
        return Entry("user", [as_text(first_of(item, "summary", "content")) or SEALED_SUMMARY])
    text = text_of(read_content(first_of(item, "text", "content"), place))
    note = text or f"[{kind[:40]}: {as_text(_substance(item))}]"
    problem = f" is of the kind {kind[:40]!r}, which is not supported. Send a `message`."
    return Entry("system", [Unreadable(note, place, problem, item)])


def _is_bare_id(item: Any) -> bool:
    return isinstance(item, dict) and "id" in item and item.keys() <= {"id", "type"}


def _read_reference(place: str, expects_storage: bool) -> Entry:
    """A client that is told that nothing is stored sends the item itself, so nothing is lost."""
    if expects_storage:
        raise ApiError(
            400,
            f"{place} refers to a stored item, and single items are not stored here. Set "
            "`store: false`, so that the client sends the items themselves.",
            param=place,
        )
    return Entry("system", ["[An earlier item was here. It was not stored.]"])


def _read_reasoning(item: dict[str, Any]) -> Thought:
    text, sealed = read_thought(item.get("content")).text, as_text(item.get("encrypted_content"))
    if not text and sealed.startswith(SEAL):
        with contextlib.suppress(ValueError):
            text = base64.b64decode(sealed.removeprefix(SEAL)).decode()
    return Thought(text) if text else read_thought(item)


def _read_built_in_call(item: dict[str, Any]) -> Call:
    """Of a tool that only OpenAI's models know and the client has run: shell, patch, computer."""
    arguments = first_of(item, "action", "operation") or _substance(item)
    name = kind_of(item).removesuffix("_call")
    return Call(as_text(first_of(item, "call_id", "id")), name, as_text(arguments))


def _in_namespace(item: dict[str, Any], name: str) -> str:
    return full_name(as_text(item.get("namespace")), name)


def _substance(item: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in item.items() if name not in _BOOKKEEPING}
