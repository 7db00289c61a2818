"""For markups that write a call's arguments one by one, each as a key and a value."""

import ast
import json
import re
import warnings
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

from localmla.chat.constraints.json_rules import JsonRules, bare_string
from localmla.chat.constraints.members import members_rule
from localmla.chat.constraints.rules import GAP, Rules, any_of, spelled
from localmla.chat.constraints.shapes import Constant, Object, Shape, Shaped, String, Value, shaped
from localmla.chat.constraints.validation import Checker
from localmla.chat.markups.base import CallSink, Markup, arguments_object
from localmla.chat.scanner import BrokenMarkupError, Reading, Scanner
from localmla.chat.schemas import parse_json

_JSON_WORDS = {"true": True, "false": False, "null": None}


class PairMarkup(Markup):
    key_character: str  # a class of characters, in the syntax that Python and llguidance share
    between_pairs = ""
    writes_python = True  # as some of their templates do

    @abstractmethod
    def pair_frame(self, key: str) -> tuple[str, str]:
        """What stands before and after a value."""

    @abstractmethod
    def pair_rule(self, values: JsonRules, key: str, shapes: Sequence[Shape]) -> str:
        """The grammar for the terminal `key` and a value of these shapes."""

    def template_arguments(self, arguments: str) -> Any:
        return arguments_object(arguments)

    def write_arguments(self, arguments: str) -> str:
        pairs = arguments_object(arguments).items()
        return self.between_pairs.join(
            self.write_value(value).join(self.pair_frame(key)) for key, value in pairs
        )

    def write_value(self, value: Any) -> str:
        return json.dumps(value, ensure_ascii=False)

    def can_write(self, key: str) -> bool:
        return re.fullmatch(f"{self.key_character}+", key) is not None

    def arguments_rule(self, values: JsonRules, shapes: Sequence[Object], tail: str) -> str:
        rules, choices = values.rules, []

        def pair(key: str, value: Value) -> str:
            return self.pair_rule(values, rules.terminal(key), value.shapes)

        for shape in shapes:
            named = {key: value for key, value in shape.properties.items() if self.can_write(key)}
            any_key = f"/{self.key_character}+/"
            members = values.members(shape._replace(properties=named), pair, spelled, any_key)
            choices.append(members_rule(rules, members, rules.spaced(self.between_pairs), tail))
        return rules.rule(*choices)


class BareMarkup(PairMarkup):
    """Strings stand bare and other values as JSON, so only the schema can tell them apart."""

    value_end: str
    padding = ""  # may stand on both sides of a value, and is no part of it

    @abstractmethod
    def key_rule(self, rules: Rules, key: str) -> str:
        """The grammar up to where the value's padding starts, around the terminal `key`."""

    @abstractmethod
    def read_key(self, scan: Scanner) -> Reading[str | None]:
        """Up to where the value starts. None, and past the end of the call, if there is none."""

    def write_value(self, value: Any) -> str:
        return value if isinstance(value, str) else super().write_value(value)

    def pair_rule(self, values: JsonRules, key: str, shapes: Sequence[Shape]) -> str:
        rules, end = values.rules, self.value_end
        if any(isinstance(shape, String) and shape == String() for shape in shapes):
            return f"{self.key_rule(rules, key)} {rules.text_before(end)}"
        choices, padding = [], rules.literal(self.padding)
        if texts := [bare_rule(shape) for shape in shapes if is_string(shape)]:
            choices.append(f"{padding} {rules.text_before(end, any_of(*texts), self.padding)}")
        if rest := [shape for shape in shapes if not is_string(shape)]:
            # Beside a string, the lexer could not tell free white space from the string's own.
            choices.append(f"{padding if texts else GAP} {values.rule(rest)} {rules.spaced(end)}")
        return f"{self.key_rule(rules, key)} {rules.rule(*choices)}"

    def read_pairs(self, scan: Scanner, calls: CallSink, name: str) -> Reading[None]:
        key = yield from self.read_key(scan)
        calls.start_call(name)
        calls.add_arguments("{")
        parameters, comma = shaped(calls.parameters(name)), ""
        while key is not None:
            calls.add_arguments(f"{comma}{quoted(key)}: ")
            closed = yield from self.read_value(scan, calls, parameters, key)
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

    def read_value(
        self, scan: Scanner, calls: CallSink, parameters: Shaped, key: str
    ) -> Reading[bool]:
        """Whether it came to its end."""
        places = _places(parameters, key)
        if self.padding:
            yield from scan.take(self.padding)
        if all(is_string(shape) for place in places for shape in place.shapes):
            return (yield from self.read_string(scan, calls))
        parts: list[str] = []
        end = yield from scan.through(self._ends, parts.append)
        calls.add_arguments(_as_json("".join(parts), places, parameters))
        return end is not None

    def read_string(self, scan: Scanner, calls: CallSink) -> Reading[bool]:
        calls.add_arguments('"')
        end = yield from scan.through(self._ends, lambda t: calls.add_arguments(quoted(t)[1:-1]))
        calls.add_arguments('"' if end else "")
        return end is not None

    @property
    def _ends(self) -> tuple[str, str]:
        return self.padding + self.value_end, self.value_end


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


def _places(parameters: Shaped, key: str) -> list[Value]:
    """What an argument may be, in each of the shapes that the arguments may have."""
    places = []
    for shape in parameters.value.shapes:
        if isinstance(shape, Object):
            others = [each.value for each in shape.others]
            places += [shape.properties[key]] if key in shape.properties else others
    return [place for place in places if place.shapes] or [shaped({}).value]


def _as_json(text: str, places: Sequence[Value], parameters: Shaped) -> str:
    """A bare value is a string, unless it spells something else that the schema would take."""
    try:
        if isinstance(value := parse_json(found := literal_json(text)), str):
            return quoted(text)  # its quotes are part of it
        if not any(is_string(shape) for place in places for shape in place.shapes):
            return found
        checker = Checker(parameters.schema)
        fits = (all(checker.admits(part, value) for part in place.parts) for place in places)
        return found if any(fits) else quoted(text)
    except (ValueError, TimeoutError):
        return quoted(text)


def is_string(shape: Shape) -> bool:
    if isinstance(shape, Constant):
        return isinstance(shape.value, str)
    return isinstance(shape, String)


def bare_rule(shape: Any) -> str:
    return bare_string(shape) if isinstance(shape, String) else spelled(shape.value)


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
