"""For markups in which a call is a JSON object with a name and arguments, in either order."""

from collections.abc import Mapping, Sequence
from typing import Any

from localmla.chat.constraints.json_rules import JsonRules
from localmla.chat.constraints.rules import GAP
from localmla.chat.constraints.shapes import Constant, Object, Shape, String
from localmla.chat.markups.base import CallSink, Markup, goes_on, is_name
from localmla.chat.scanner import BrokenMarkupError, Reading, Scanner
from localmla.chat.schemas import parse_json

_ARGUMENTS = ("arguments", "parameters")


class ObjectMarkup(Markup):
    other_fields: tuple[str, ...] = ()  # strings that a call may also hold

    def frame(self, name: str, number: str) -> tuple[str, str]:
        return f'{{"name": "{name}", "arguments": ', "}"

    def call_rule(self, values: JsonRules, tools: Mapping[str, Sequence[Object]]) -> str:
        def field(keys: Sequence[str], shapes: Sequence[Shape]) -> str:
            return f"{values.rule([*map(Constant, keys)])} {values.colon} {values.rule(shapes)}"

        rules, comma, choices = values.rules, values.comma, []
        for name, shapes in tools.items():
            named, arguments = field(["name"], [Constant(name)]), field(_ARGUMENTS, shapes)
            is_needed = all(shape.required or shape.least for shape in shapes)
            choices.append(f"{named} ({comma} {arguments}){'' if is_needed else '?'}")
            if len(tools) > 1:
                arguments = field(_ARGUMENTS, [*map(_unmistakable, shapes)])
            choices.append(f"{arguments} {comma} {named}")
        call = rules.rule(*choices)
        for key in self.other_fields:
            other = field([key], [String()])
            call = f"({other} {comma})? {call} ({comma} {other})?"
        return rules.rule(f"{GAP} {values.open['{']} {call} {values.close['}']}")


class ListMarkup(ObjectMarkup):
    lead, between, end = "[", ", ", "]"

    def read(self, scan: Scanner, calls: CallSink) -> Reading[None]:
        listed = yield from scan.accept("[")
        yield from read_object(scan, calls, ())
        while listed and (yield from goes_on(scan, ",", "]")):
            yield from read_object(scan, calls, ())


def read_object(
    scan: Scanner, calls: CallSink, ends: tuple[str, ...], keys: Sequence[str] = _ARGUMENTS
) -> Reading[None]:
    """Arguments, under one of `keys`, are passed on as they come if the name came first."""
    yield from scan.expect("{")
    fields: dict[str, str] = {}
    started = False
    while True:
        key = _parsed((yield from _field(scan, ends)))
        yield from scan.expect(":")
        yield from scan.spaces()
        if key in keys and "name" in fields and not started and (yield from scan.peek("{")):
            calls.start_call(_name(fields))
            yield from scan.value(calls.add_arguments, ends, ('"',))
            scan.settle()
            started = True
        else:
            fields[str(key)] = yield from _field(scan, ends)
        if (after := (yield from scan.accept(",", "}"))) != ",":
            break
    if not started:
        if not after:
            raise BrokenMarkupError
        name, arguments = _name(fields), _arguments(fields, keys)
        calls.start_call(name)
        calls.add_arguments(arguments)
    scan.settle()
    calls.end_call()


def _unmistakable(shape: Object) -> Object:
    """For arguments that come before the name, and so decide which names may follow.

    A tool that took undeclared arguments from the start would be called in place of any other whose
    arguments the model gets wrong.
    """
    if shape.is_map:
        return shape
    return shape._replace(others=shape.others if shape.required else (), others_come_last=True)


def _field(scan: Scanner, ends: tuple[str, ...]) -> Reading[str]:
    parts: list[str] = []
    yield from scan.spaces()
    yield from scan.value(parts.append, ends, ('"',))
    return "".join(parts)


def _name(fields: dict[str, str]) -> str:
    if not is_name(name := _parsed(fields.get("name", ""))):
        raise BrokenMarkupError
    return str(name)


def _arguments(fields: dict[str, str], keys: Sequence[str]) -> str:
    text = next((fields[key] for key in keys if key in fields), "null")
    if (value := _parsed(text)) is None:
        return "{}"
    if isinstance(value, str):  # as the model may have seen them in OpenAI's format
        text = value.encode(errors="backslashreplace").decode()
    if not isinstance(_parsed(text), dict):
        raise BrokenMarkupError
    return text


def _parsed(text: str) -> Any:
    try:
        return parse_json(text)
    except ValueError:
        raise BrokenMarkupError from None
