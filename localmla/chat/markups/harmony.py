"""Harmony, of gpt-oss: a header names its block's channel, and for a call the tool that gets it."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from localmla.chat.constraints.json_rules import JsonRules
from localmla.chat.constraints.rules import GAP, Rules, any_of
from localmla.chat.constraints.shapes import Object
from localmla.chat.markups.base import (
    CallSink,
    Fields,
    read_json_call,
    read_name,
    without_text_beside_calls,
)
from localmla.chat.markups.blocks import BlockKind, BlockMarkup
from localmla.chat.request import Schema
from localmla.chat.scanner import BrokenMarkupError, Reading, Scanner
from localmla.chat.template import Verbatim

_CHANNEL, _CONSTRAIN, _MESSAGE = "<|channel|>", "<|constrain|>", "<|message|>"
_CALL = "<|call|>"


class Harmony(BlockMarkup):
    signs = (_CHANNEL, _MESSAGE, _CALL, "functions.")
    block_start, body_starts, block_end = "<|start|>assistant", (_MESSAGE,), "<|end|>"
    opener = " to=functions."
    between = block_start + opener
    thought = (f"{_CHANNEL}analysis{_MESSAGE}", block_end)

    def frame(self, name: str, number: str) -> tuple[str, str]:
        return f"{name}{_CHANNEL}commentary {_CONSTRAIN}json{_MESSAGE}", _CALL

    def template_parameters(self, parameters: Schema) -> Schema:
        """Beside a choice, the template takes only a string as the default."""
        if not isinstance(properties := parameters.get("properties"), Mapping):
            return parameters
        return {**parameters, "properties": {k: _printable(v) for k, v in properties.items()}}

    def template_messages(self, messages: list[Fields]) -> list[Fields]:
        """The template shows only a message's first call, and names every result after it."""
        return list(_one_call_at_a_time(without_text_beside_calls(messages)))

    def read_header(self, scan: Scanner, takes_calls: bool) -> Reading[BlockKind]:
        if not (yield from scan.peek(_CHANNEL, " to=")):
            raise BrokenMarkupError
        parts: list[str] = []
        ends = (_MESSAGE, self.opener) if takes_calls else (_MESSAGE,)
        if (yield from scan.through(ends, parts.append)) == self.opener:
            return "call"
        return "reasoning" if f"{_CHANNEL}analysis" in "".join(parts) else "text"

    def read(self, scan: Scanner, calls: CallSink) -> Reading[None]:
        name = yield from read_name(scan)
        yield from scan.through((_MESSAGE,), lambda _: None)
        yield from read_json_call(scan, calls, name, (_CALL, self.block_end))

    def text_header_rule(self, rules: Rules, may_call: bool) -> str:
        final = f"{rules.literal(_CHANNEL + 'final')} {_body_start(rules)}"
        remark = rules.literal(f"{_CHANNEL}commentary{_MESSAGE}")
        return any_of(final, remark) if may_call else final

    def call_block_rule(self, rules: Rules, tools: Mapping[str, Sequence[Object]]) -> str:
        """The template puts the tool before the channel, and the model mostly after it."""
        values, choices = JsonRules(rules), []
        channel = rules.rule(f'{rules.literal(_CHANNEL)} ("commentary" | "analysis")')
        for name, shapes in tools.items():
            tool = f"{rules.literal(self.opener)} {rules.literal(name)}"
            header = any_of(f"{tool} {channel}", f"{channel} {tool}")
            choices.append(f"{header} {_body_start(rules)} {GAP} {values.rule(shapes)} {GAP}")
        return rules.rule(*choices)


def _body_start(rules: Rules) -> str:
    """With the type of the content, which may be left out."""
    content_type = f'(" " | " "? {rules.literal(_CONSTRAIN)}) ("json" | "code")'
    return rules.rule(f"({content_type})? {rules.literal(_MESSAGE)}")


def _printable(schema: Any) -> Any:
    is_choice = isinstance(schema, Mapping) and (schema.get("enum") or schema.get("oneOf"))
    if is_choice and not isinstance(default := schema.get("default", ""), str):
        return {**schema, "default": json.dumps(default, ensure_ascii=False)}
    return schema


def _one_call_at_a_time(messages: list[Fields]) -> Iterator[Fields]:
    later_calls: list[Fields] = []  # as messages. Each waits for the result of the one before it
    for message, after in zip(messages, [*messages[1:], {}], strict=True):
        if message["role"] == "tool":
            # The template would quote a result as JSON, which the format itself does not.
            yield {**message, "content": Verbatim(message["content"])}
        elif calls := message.get("tool_calls"):
            later_calls = [{"role": "assistant", "tool_calls": [call]} for call in calls[1:]]
            thinking = message.get("reasoning_content", "")
            yield {**message, "tool_calls": calls[:1], "thinking": thinking}
        else:
            yield message
        if after.get("role") != "tool":  # these calls have no results
            yield from later_calls
            later_calls = []
        elif message["role"] == "tool" and later_calls:
            yield later_calls.pop(0)
