"""What all markups share. Calls are written as: opener, lead, call, between, call, ..., end."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Protocol

from localmla.chat.ask import Call, Schema, Tool
from localmla.chat.rules import ANY_NUMBER, Rules
from localmla.chat.scanner import BrokenMarkupError, Reading, Scanner
from localmla.chat.schemas import parse_json
from localmla.chat.template import Verbatim

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
NAME_CHARACTER, MAX_NAME_CHARACTERS = r"[\w.:/-]", 128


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
    answer: tuple[str, str] | None = None  # tags around the answer that follows reasoning
    is_known = True  # to the template and the model
    needs_guiding = False  # whether even a call that the model chose to make is held to a grammar
    reminder = ""  # what a template says of tools only where the chat has no system message

    def __init__(self, template: str) -> None:
        self.template = template

    @property
    def openers(self) -> tuple[str, ...]:
        return (self.opener, *self.other_openers)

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

    def write(self, calls: Sequence[Call], first_number: int = 0) -> str:
        written = (
            self.write_arguments(call.arguments).join(self.frame(call.name, str(number)))
            for number, call in enumerate(calls, first_number)
        )
        return self.opener + self.lead + self.between.join(written) + self.end

    def write_arguments(self, arguments: str) -> str:
        return arguments.strip() or "{}"

    def calls_rule(self, rules: Rules, tools: Sequence[Tool], parallel: bool) -> str:
        """For what follows the opener."""
        choices = []
        for tool in tools:
            head, tail = map(rules.literal, self.frame(tool.name, ANY_NUMBER))
            choices.append(f"{head} {self.arguments_rule(rules, tool.parameters)} {tail}")
        call = rules.rule(*choices)
        more = f"({rules.literal(self.between)} {call})*" if parallel else ""
        return f"{rules.literal(self.lead)} {call} {more} {rules.literal(self.end)}"

    def arguments_rule(self, rules: Rules, parameters: Schema) -> str:
        return rules.json({**parameters, "type": "object"})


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
