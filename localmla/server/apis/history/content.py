"""Reads a message's content.

Every API's kinds of part are taken on every route. Frameworks keep the parts that one provider has
returned, and send them to the next.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from localmla.chat.request import Call
from localmla.server.apis.history.attachments import is_attachment, read_attachment
from localmla.server.apis.history.parts import (
    Part,
    Result,
    Thought,
    Unreadable,
    as_list,
    as_object,
    as_text,
    first_of,
    joined,
    kind_of,
    text_of,
)
from localmla.server.apis.tools import custom_arguments

_TEXTS = ("text", "input_text", "output_text", "summary_text", "reasoning_text", "text-plain")
_THOUGHTS = ("thinking", "reasoning", "reasoning_content")
_CALLS = ("tool_use", "tool_call", "tool-call", "invalid_tool_call", "function_call")
_RESULTS = ("tool_result", "tool-result", "function_call_output")
_PASSED_OVER = (
    # What a provider's own tools did. The assistant's text has what came of it.
    "advisor_tool_result",
    "bash_code_execution_tool_result",
    "code_execution_tool_result",
    "mcp_tool_listing",
    "mcp_tool_result",
    "mcp_tool_use",
    "server_tool_call",
    "server_tool_result",
    "server_tool_use",
    "text_editor_code_execution_tool_result",
    "tool_search_tool_result",
    "web_fetch_tool_result",
    "web_search_call",
    "web_search_tool_result",
    # These say nothing that a model could read.
    "fallback",
    "redacted_thinking",
    "step-start",
    "tool_addition",
    "tool_removal",
)
_CIPHERTEXT = re.compile(r"gAAAA[\w=-]+")  # OpenAI's are Fernet tokens
SEALED_SUMMARY = "[A summary of the conversation so far was here, encrypted by another server.]"


def read_content(content: Any, place: str) -> Iterator[Part]:
    if isinstance(content, list):
        for index, part in enumerate(content):
            yield from read_content(part, f"{place}.{index}")
    elif isinstance(content, dict):
        yield from _read_part(content, place)
    elif isinstance(content, str):
        yield content
    elif content is not None:
        yield Unreadable(as_text(content), place, " must be text, or a list of parts.")


def read_call(fields: dict[str, Any]) -> Call:
    custom = as_object(fields.get("custom"))
    called = as_object(fields.get("function")) or custom or fields
    arguments = first_of(called, "arguments", "input", "args")
    if custom or kind_of(fields) == "custom_tool_call":
        arguments = custom_arguments(as_text(arguments))
    elif not isinstance(arguments, str):
        arguments = json.dumps({} if arguments is None else arguments, ensure_ascii=False)
    call_id = as_text(first_of(fields, "call_id", "toolCallId", "id"))
    return Call(call_id, as_text(first_of(called, "name", "toolName")) or "unknown", arguments)


def read_result(fields: dict[str, Any]) -> Result:
    call_id = first_of(fields, "tool_call_id", "tool_use_id", "call_id", "toolCallId")
    tool = first_of(fields, "name", "tool_name", "toolName")
    text = _output_text(first_of(fields, "content", "output", "result"))
    return Result(as_text(call_id), as_text(tool), "Error: " * bool(fields.get("is_error")) + text)


def read_thought(value: Any) -> Thought:
    """Text, or parts and objects that hold it under any of several names."""
    if isinstance(value, dict):
        inner = (value.get(name) for name in (*_THOUGHTS, "text", "content", "summary"))
        return Thought(next(filter(None, (read_thought(each).text for each in inner)), ""))
    if isinstance(value, list):
        return Thought(joined(read_thought(each).text for each in value))
    return Thought(value if isinstance(value, str) else "")


def is_result(part: Any) -> bool:
    return kind_of(part) in _RESULTS


def _read_part(part: dict[str, Any], place: str) -> Iterator[Part]:
    kind, text = kind_of(part), part.get("text")
    if kind in _TEXTS or (not kind and isinstance(text, str)):
        problem = " is required." if text is None else " must be a string."
        yield text if isinstance(text, str) else Unreadable(as_text(text), f"{place}.text", problem)
    elif kind in _THOUGHTS:
        yield read_thought(part)
    elif kind in _CALLS:
        yield read_call(part)
    elif kind in _RESULTS:
        yield read_result(part)
    elif kind == "document" and kind_of(source := part.get("source")) == "content":
        yield joined(as_text(part.get(name)) for name in ("title", "context"))
        yield from read_content(as_object(source).get("content"), f"{place}.source.content")
    elif is_attachment(part):
        yield read_attachment(part, place)
    elif kind == "search_result":
        yield joined(as_text(part.get(name)) for name in ("title", "source"))
        yield from read_content(part.get("content"), f"{place}.content")
    elif kind == "refusal":
        yield as_text(part.get("refusal"))
    elif kind == "tool_reference":
        yield as_text(part.get("tool_name"))
    elif kind == "compaction":
        yield as_text(part.get("content")) or SEALED_SUMMARY * bool(part.get("encrypted_content"))
    elif kind == "encrypted_content":
        # Codex puts what one agent tells another here, whether or not a server has encrypted it.
        said = as_text(part.get(kind))
        yield "[A message was here, encrypted.]" if _CIPHERTEXT.fullmatch(said) else said
    elif kind not in _PASSED_OVER:
        problem = f" is of the kind {kind[:40]!r}, which is not supported. Send text."
        stand_in = text if isinstance(text, str) else as_text(part)
        yield Unreadable(stand_in, place, problem if kind else " needs a `type`.", part)


def _output_text(output: Any) -> str:
    """A tool returns text, parts, or data of its own, which the model reads as JSON."""
    items = as_list(output)
    if not any(map(_is_output_part, items)) and not all(isinstance(each, str) for each in items):
        return as_text(output)
    return joined(
        text_of(_read_part(item, "")) if _is_output_part(item) else as_text(item) for item in items
    )


def _is_output_part(item: Any) -> bool:
    kind = kind_of(item)
    if kind in _TEXTS:
        return "text" in item
    if kind == "search_result":
        return "content" in item
    return is_attachment(item) or kind in ("tool_reference", "encrypted_content")
