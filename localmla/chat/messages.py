"""Reads messages that are written as dictionaries, in the form of OpenAI and transformers."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from localmla.chat.request import Call, ChatMessage
from localmla.errors import InputError
from localmla.spelling import suggestion

Message = Mapping[str, Any]
MAX_PROMPT_CHARACTERS = 2**22  # about a million tokens

_EXAMPLE = 'Pass a list like [{"role": "user", "content": "Hello"}].'
_CALL_EXAMPLE = '[{"id": "a", "function": {"name": "add", "arguments": {"x": 1}}}]'
_REASONING_KEYS = ("reasoning", "reasoning_content")
_COMMON_KEYS = ("role", "content", "name")
_KEYS_BY_ROLE = {
    "system": _COMMON_KEYS,
    "user": _COMMON_KEYS,
    "assistant": (*_COMMON_KEYS, *_REASONING_KEYS, "tool_calls"),
    "tool": (*_COMMON_KEYS, "tool_call_id"),
}
_SURROGATE = re.compile("[\ud800-\udfff]")


def read_messages(messages: Sequence[Message]) -> list[ChatMessage]:
    """Every key is read or refused. One whose value is None or an empty list says nothing."""
    _check_list(messages)
    read = [_read_message(each, f"Message {number}") for number, each in enumerate(messages, 1)]
    if read[-1].role == "user":  # the new turn; what is wrong in the history gets repaired
        _check_unicode(read[-1].content, f"Message {len(read)}")
    _check_size([message.content for message in read])
    return read


def check_messages(messages: Sequence[Message]) -> None:
    """For a data set's messages, which go to a template as they are."""
    _check_list(messages)
    for number, message in enumerate(messages, 1):
        _check_role_and_content(message, f"Message {number}")
        _check_unicode(message["content"], f"Message {number}")
    _check_size([message["content"] for message in messages])


def _read_message(message: Message, place: str) -> ChatMessage:
    if isinstance(message, Mapping) and message.get("role") == "assistant":
        message = {**message, "content": _text(message, "content", place)}  # None beside calls
    _check_role_and_content(message, place)
    _check_keys(message, _KEYS_BY_ROLE[message["role"]], f"{place}, a {message['role']} message,")
    reasonings = {_text(message, key, place) for key in _REASONING_KEYS} - {""}
    if len(reasonings) > 1:
        raise InputError(f"{place} has a reasoning and another reasoning_content. Keep one.")
    calls = message.get("tool_calls") or []
    if not isinstance(calls, list | tuple):
        raise InputError(f"{place} has tool_calls that are no list. Write {_CALL_EXAMPLE}.")
    return ChatMessage(
        role=message["role"],
        content=message["content"],
        reasoning="".join(reasonings),
        calls=[_read_call(call, f"{place}, call {n},") for n, call in enumerate(calls, 1)],
        call_id=_text(message, "tool_call_id", place),
        name=_text(message, "name", place),
    )


def _read_call(call: Any, place: str) -> Call:
    if not (isinstance(call, Mapping) and isinstance(function := call.get("function"), Mapping)):
        raise InputError(f"{place} has no function. Write tool_calls like {_CALL_EXAMPLE}.")
    _check_keys(call, ("id", "type", "index", "function"), place)
    _check_keys(function, ("name", "arguments"), place)
    arguments = function.get("arguments")
    if not isinstance(arguments, str | None):
        try:
            arguments = json.dumps(arguments, ensure_ascii=False)
        except (TypeError, ValueError, RecursionError) as error:
            raise InputError(f"{place} has arguments that JSON cannot hold: {error}.") from None
    return Call(_text(call, "id", place), _text(function, "name", place), arguments or "")


def _text(fields: Message, key: str, place: str) -> str:
    if not isinstance(value := fields.get(key), str | None):
        raise InputError(f"{place} has a {key} that is not text. Give it as a string.")
    return value or ""


def _check_list(messages: Sequence[Message]) -> None:
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError(f"There are no messages. {_EXAMPLE}")


def _check_role_and_content(message: Message, place: str) -> None:
    if not isinstance(message, Mapping) or not all(
        isinstance(message.get(key), str) for key in ("role", "content")
    ):
        raise InputError(f"{place} needs a role and a content, both text. {_EXAMPLE}")
    if message["role"] not in _KEYS_BY_ROLE:
        raise InputError(
            f"{place} has the role {message['role']!r}. Choose system, user, assistant or tool."
        )


def _check_keys(fields: Message, known: Collection[str], place: str) -> None:
    for key, value in fields.items():
        is_empty = value is None or (isinstance(value, list) and not value)
        if key not in known and not is_empty:
            raise InputError(
                f"{place} cannot have the key {key!r}. {suggestion(str(key), known)}"
                f"It takes {', '.join(known)}."
            )


def _check_unicode(text: str, place: str) -> None:
    if _SURROGATE.search(text):
        raise InputError(f"{place} is not valid Unicode. Give it as UTF-8.")


def _check_size(contents: Sequence[str]) -> None:
    if sum(map(len, contents)) > MAX_PROMPT_CHARACTERS:
        raise InputError(f"The messages are over {MAX_PROMPT_CHARACTERS} characters. Shorten them.")
