"""For markups that write a call's arguments one by one, each as a key and a value."""

import ast
import json
import re
import warnings
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

from localmla.chat.ask import Schema
from localmla.chat.markups.base import CallSink, Markup, arguments_object
from localmla.chat.rules import Rules
from localmla.chat.scanner import BrokenMarkupError, Reading, Scanner
from localmla.chat.schemas import (
    GENERAL_RULES,
    admits_type,
    is_free_text,
    parse_json,
    part_of,
    properties,
)
from localmla.errors import InputError

MAX_PARAMETERS = 256
_OBJECT_RULES = GENERAL_RULES | {
    *("dependencies", "dependentRequired", "dependentSchemas", "maxProperties", "minProperties"),
    *("patternProperties", "propertyNames", "unevaluatedProperties"),
}
_JSON_WORDS = {"true": True, "false": False, "null": None}


class PairMarkup(Markup):
    key_character: str
    between_pairs = ""

    @abstractmethod
    def pair_frame(self, key: str) -> tuple[str, str]:
        """What stands before and after a value."""

    def template_arguments(self, arguments: str) -> Any:
        return arguments_object(arguments)

    def write_arguments(self, arguments: str) -> str:
        pairs = arguments_object(arguments).items()
        return self.between_pairs.join(
            self.write_value(value).join(self.pair_frame(key)) for key, value in pairs
        )

    def write_value(self, value: Any) -> str:
        return json.dumps(value, ensure_ascii=False)

    def arguments_rule(self, rules: Rules, parameters: Schema) -> str:
        """The parameters in their order, each at most once."""
        required, schemas = self._enforced(parameters)
        first = later = ""  # for the parameters from here on: with none before them, and with some
        for key, schema in reversed(schemas.items()):
            head, tail = self.pair_frame(key)
            pair = rules.rule(
                f"{rules.literal(head)} {self.value_rule(rules, part_of(parameters, schema), tail)}"
            )
            skipped = [] if key in required else [first]
            first = rules.rule(f"{pair} {later}", *skipped)
            later = rules.rule(
                f"({rules.literal(self.between_pairs)} {pair}){'?' * len(skipped)} {later}"
            )
        return first

    def value_rule(self, rules: Rules, schema: Any, tail: str) -> str:
        return f"{rules.json(schema)} {rules.literal(tail)}"

    def _enforced(self, parameters: Schema) -> tuple[list[str], dict[str, Any]]:
        required, schemas = parameters.get("required", []), dict(properties(parameters))
        if not isinstance(required, list) or not all(isinstance(key, str) for key in required):
            raise InputError("The schema cannot be enforced: required must be a list of names.")
        for key in required:
            schemas.setdefault(key, parameters.get("additionalProperties", True))
        odd = [key for key in schemas if not re.fullmatch(f"{self.key_character}+", key)]
        if problems := sorted(parameters.keys() & _OBJECT_RULES) + odd:
            raise InputError(
                f"The schema cannot be enforced: this model's calls have no place for "
                f"{problems[0]!r} at the top of a tool's parameters. Move it into a property."
            )
        if len(schemas) > MAX_PARAMETERS:
            raise InputError(f"A tool has over {MAX_PARAMETERS} parameters. Group them in objects.")
        return required, schemas


class BareMarkup(PairMarkup):
    """Strings stand bare and other values as JSON, so only the schema can tell them apart."""

    value_ends: tuple[str, ...]  # the last is the tag alone

    @abstractmethod
    def read_key(self, scan: Scanner) -> Reading[str | None]:
        """Up to where the value starts. None, and past the end of the call, if there is none."""

    def write_value(self, value: Any) -> str:
        return value if isinstance(value, str) else super().write_value(value)

    def value_rule(self, rules: Rules, schema: Any, tail: str) -> str:
        end = self.value_ends[-1]
        if is_free_text(schema):
            return f"{rules.text_before(end)} {rules.literal(tail.partition(end)[2])}"
        choices = schema.get("enum") if isinstance(schema, Mapping) else None
        if isinstance(choices, list) and choices and all(map(_is_word, choices)):
            rest = {key: value for key, value in schema.items() if key != "enum"}
            if is_free_text({"type": "string", **rest}):
                return f"{rules.rule(*map(rules.spelled, choices))} {rules.literal(tail)}"
        return super().value_rule(rules, schema, tail)

    def read_pairs(self, scan: Scanner, calls: CallSink, name: str) -> Reading[None]:
        key = yield from self.read_key(scan)
        calls.start_call(name)
        calls.add_arguments("{")
        parameters, comma = calls.parameters(name), ""
        while key is not None:
            calls.add_arguments(f"{comma}{_quoted(key)}: ")
            closed = yield from self._read_value(scan, calls, parameters, key)
            scan.settle()
            if not closed:
                return  # as JSON that is cut short, so that nobody takes it for the whole
            try:
                key, comma = (yield from self.read_key(scan)), ", "
            except BrokenMarkupError:
                calls.add_arguments("}")
                raise
        calls.add_arguments("}")
        scan.settle()
        calls.end_call()

    def _read_value(
        self, scan: Scanner, calls: CallSink, parameters: Schema, key: str
    ) -> Reading[bool]:
        if is_free_text(schema := properties(parameters).get(key)):
            calls.add_arguments('"')
            end = yield from scan.through(
                self.value_ends, lambda text: calls.add_arguments(_quoted(text)[1:-1])
            )
            calls.add_arguments('"' if end else "")
        else:
            parts: list[str] = []
            end = yield from scan.through(self.value_ends, parts.append)
            calls.add_arguments(_as_json("".join(parts), schema, parameters))
        return end is not None


def literal_json(text: str) -> str:
    """Of a literal in JSON or Python, which is parsed and never run. Else a ValueError."""
    try:
        parse_json(text)
        return text.strip()
    except ValueError:
        pass
    try:
        with warnings.catch_warnings(action="ignore"):  # of odd escapes
            tree = _JsonWords().visit(ast.parse(text.strip(), mode="eval"))
        found = json.dumps(ast.literal_eval(tree), ensure_ascii=False, allow_nan=False)
    except (SyntaxError, TypeError, MemoryError, RecursionError, OverflowError) as error:
        raise ValueError(error) from None
    parse_json(found)  # for its limit on nesting
    return found.encode(errors="backslashreplace").decode()


class _JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_JSON_WORDS[node.id]) if node.id in _JSON_WORDS else node


def _as_json(text: str, schema: object, parameters: Schema) -> str:
    try:
        found = literal_json(text)
    except ValueError:
        return _quoted(text)
    return found if admits_type(schema, parameters, parse_json(found)) else _quoted(text)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _is_word(choice: object) -> bool:
    """Whether it reads back as itself when it stands bare."""
    return isinstance(choice, str) and re.fullmatch(r"[^\"'<#\n]+", choice) is not None
