"""What all markups share. Calls are written as: opener, lead, call, between, call, ..., end."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Protocol

from localmla.chat.constraints.json_rules import JsonRules
from localmla.chat.constraints.rules import ANY_NUMBER, GAP, Rules
from localmla.chat.constraints.shapes import Object
from localmla.chat.request import Call, Schema
from localmla.chat.scanner import BrokenMarkupError, Reading, Scanner
from localmla.chat.schemas import parse_json
from localmla.chat.template import Verbatim

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
NAME_CHARACTER, MAX_NAME_CHARACTERS = r"[\w.:/-]", 128
Fields = dict[str, Any]  # a message or a tool, as templates take it


class CallSink(Protocol):
    def parameters(self, name: str) -> Schema: ...

    def start_call(self, name: str) -> None:
        """From here on there is no way back to text, since the call may have been sent."""

    def add_arguments(self, text: str) -> None: ...

    def end_call(self) -> None: ...


class Markup(ABC):
    signs: ClassVar[tuple[str, ...]]  # all of which its templates contain
    opener: str
    other_openers: tuple[str, ...] = ()
    lead = between = end = ""
    after_text: tuple[str, ...] = ()  # white space between an answer and the opener, usual first
    thought = (THINK_OPEN, THINK_CLOSE)
    before_thought = after_thought = ""  # white space that the template puts around reasoning
    answer: tuple[str, str] | None = None  # tags around the answer that follows reasoning
    is_known = True  # to the template and the model
    writes_python = False  # whether a value may be a literal of Python's, such as `True`
    reminder = ""  # what a template says of tools only where the chat has no system message

    def __init__(self, template: str) -> None:
        self.template = template

    @property
    def openers(self) -> tuple[str, ...]:
        return (self.opener, *self.other_openers)

    @property
    def repeats_opener(self) -> bool:
        """Whether each call has an opener of its own."""
        return self.opener in self.between

    @property
    def sample(self) -> str:
        """A text with each of the markup's tags."""
        calls = self.write([Call("", "name", '{"key": "value"}')] * 2)
        return " ".join([*self.openers, *self.thought, *(self.answer or ()), calls])

    @abstractmethod
    def frame(self, name: str, number: str) -> tuple[str, str]:
        """What stands before and after a call's arguments."""

    @abstractmethod
    def read(self, scan: Scanner, calls: CallSink) -> Reading[None]:
        """From just after the opener. It settles whatever has become a call."""

    def call_id(self, name: str, in_message: int, in_chat: int) -> str:
        return f"call{in_chat:05}"  # nine characters, as Mistral's templates demand

    def template_arguments(self, arguments: str) -> Any:
        """In the form that the family's templates take."""
        return Verbatim(arguments.strip() or "{}")

    def template_parameters(self, parameters: Schema) -> Schema:
        return parameters

    def template_messages(self, messages: list[Fields]) -> list[Fields]:
        return messages

    def opened(self, prompt: str) -> str:
        """With whatever every reply would have to start with."""
        return prompt

    def write(self, calls: Sequence[Call], first_number: int = 0) -> str:
        written = (
            self.write_arguments(call.arguments).join(self.frame(call.name, str(number)))
            for number, call in enumerate(calls, first_number)
        )
        return self.opener + self.lead + self.between.join(written) + self.end

    def write_arguments(self, arguments: str) -> str:
        return arguments.strip() or "{}"

    def can_write(self, key: str) -> bool:
        """Whether an argument may have this name."""
        return True

    def calls_rule(
        self, rules: Rules, tools: Mapping[str, Sequence[Object]], parallel: bool
    ) -> str:
        """The grammar for what follows the opener, given the shapes of each tool's arguments."""
        call = self.call_rule(self.value_rules(rules), tools)
        more = f"({rules.spaced(self.between)} {call})*" if parallel else ""
        return f"{self.lead_rule(rules)} {call} {more} {rules.spaced(self.end)}"

    def value_rules(self, rules: Rules) -> JsonRules:
        return JsonRules(rules, python=self.writes_python)

    def lead_rule(self, rules: Rules) -> str:
        return rules.spaced(self.lead)

    def call_rule(self, values: JsonRules, tools: Mapping[str, Sequence[Object]]) -> str:
        choices = []
        for name, shapes in tools.items():
            head, tail = map(values.rules.spaced, self.frame(name, ANY_NUMBER))
            choices.append(f"{head} {self.arguments_rule(values, shapes, tail)}")
        return values.rules.rule(*choices)

    def arguments_rule(self, values: JsonRules, shapes: Sequence[Object], tail: str) -> str:
        """With the rule `tail` after them."""
        return f"{GAP} {values.rule(shapes)} {tail}"


def without_text_beside_calls(messages: list[Fields]) -> list[Fields]:
    """For templates that have no place for what the model says before a call.

    While its turn lasts, that text is reasoning. Templates drop the reasoning of a finished turn,
    so there the text leads the turn's answer.
    """
    arranged: list[Fields] = []
    callers: list[Fields] = []  # the messages with calls in the present turn
    for message in map(dict, messages):
        if message.get("tool_calls"):
            callers.append(message)
        elif message["role"] != "tool":
            remarks = _paragraphs(*map(_take_text, callers))
            callers.clear()
            if message["role"] == "assistant":
                message["content"] = _paragraphs(remarks, message["content"])
            elif remarks:
                arranged.append({"role": "assistant", "content": remarks})
        arranged.append(message)
    for caller in callers:
        caller["reasoning_content"] = _paragraphs(
            caller.get("reasoning_content"), _take_text(caller)
        )
    return arranged


def _take_text(message: Fields) -> str:
    text: str = message["content"]
    message["content"] = ""
    return text


def _paragraphs(*texts: str | None) -> str:
    return "\n\n".join(filter(None, texts))


def is_name(text: object) -> bool:
    pattern = f"{NAME_CHARACTER}{{1,{MAX_NAME_CHARACTERS}}}"
    return isinstance(text, str) and re.fullmatch(pattern, text) is not None


def read_name(scan: Scanner) -> Reading[str]:
    yield from scan.spaces()
    if not is_name(name := (yield from scan.run(NAME_CHARACTER))):
        raise BrokenMarkupError
    return name


def read_json_call(
    scan: Scanner, calls: CallSink, name: str, ends: tuple[str, ...]
) -> Reading[None]:
    """From where the arguments start, to past the markers that end the call."""
    yield from scan.spaces()
    if not (found := (yield from scan.peek("{", *ends))):
        raise BrokenMarkupError
    calls.start_call(name)
    if found == "{":
        yield from scan.value(calls.add_arguments, ends, ('"',))
    else:
        calls.add_arguments("{}")
    for end in ends:
        yield from scan.accept(end)
    scan.settle()
    calls.end_call()


def goes_on(scan: Scanner, more: str, end: str) -> Reading[bool]:
    """After a call: whether another follows. A model may leave the end out."""
    if (yield from scan.accept(more, end)) == more:
        return True
    scan.settle()
    return False


def arguments_object(arguments: str) -> dict[str, Any]:
    """Text that is no JSON object is kept too, as the only argument."""
    try:
        value = parse_json(arguments.strip() or "{}")
    except ValueError:
        value = None
    return value if isinstance(value, dict) else {"arguments": arguments}
