"""A reply's tokens to pieces: whole characters, reasoning and calls apart, none past a stop."""

import codecs
import json
from collections.abc import Sequence
from typing import Literal, NamedTuple, NoReturn

from localmla.chat.constraints.shapes import shaped
from localmla.chat.constraints.validation import Checker
from localmla.chat.markups.base import THINK_CLOSE, THINK_OPEN, Markup
from localmla.chat.markups.blocks import BlockKind, BlockMarkup
from localmla.chat.request import ANY_OBJECT, Schema, Tool
from localmla.chat.scanner import BrokenMarkupError, Reading, Scanner
from localmla.chat.tokenizer import Tokenizer
from localmla.chat.updates import Arguments, CallStart, Piece, Reasoning, Text
from localmla.errors import InputError


class Detokenizer:
    """A character may span several tokens. One that the reply's end cuts short is left out."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def add(self, token: int) -> str:
        return self._decoder.decode(self._tokenizer.piece(token))


class Finder:
    """Passes text on up to the first marker, holding back what may turn out to start one."""

    def __init__(self, markers: Sequence[str]) -> None:
        self.markers = markers
        self.held = ""
        self.found: str | None = None

    def add(self, text: str) -> tuple[str, str | None]:
        """The text that is surely before any marker; and, once one is found, what follows it."""
        text, self.held = self.held + text, ""
        found = [(at + len(m), at) for m in self.markers if (at := text.find(m)) >= 0]
        if found:
            end, start = min(found)  # the first to be complete, however the text was cut up
            self.found = text[start:end]
            return text[:start], text[end:]
        longest = max(map(len, self.markers), default=0)
        for start in range(max(0, len(text) - longest), len(text)):
            if any(marker.startswith(text[start:]) for marker in self.markers):
                text, self.held = text[:start], text[start:]
                break
        return text, None


class Outline(NamedTuple):
    """What a reply may hold."""

    stops: Sequence[str] = ()
    # "open": the model may begin with reasoning. "text": it is in the middle of its answer.
    start: Literal["open", "reasoning", "text"] = "open"
    markup: Markup | None = None
    calls: Literal["text", "none", "one", "many"] = "text"  # "text": their markup means nothing
    tools: Sequence[Tool] = ()
    schema: Schema | None = None  # of an answer in JSON, whose strings may spell any markup


class _StoppedError(Exception):
    pass


class ReplyParser:
    """Reasoning is what a reply opens with between think tags. Stop strings end the answer."""

    def __init__(self, outline: Outline) -> None:
        self._outline = outline
        self._stops, self._scan = Finder(outline.stops), Scanner()
        self._pieces: list[Piece] = []
        self._answer: list[str] = []  # kept for `check`, as are the calls' names and arguments
        self._called: list[tuple[str, list[str]]] = []
        self._reading = self._read()
        self.in_reasoning = outline.start == "reasoning"
        self.stopped = False
        self.calls = 0

    @property
    def stop(self) -> str | None:
        return self._stops.found

    def add(self, text: str, last: bool = False) -> list[Piece]:
        self._scan.feed(text, last)
        try:
            next(self._reading, None)
        except _StoppedError:
            self.stopped = True
        pieces, self._pieces = self._pieces, []
        return pieces

    def check(self, must_call: bool) -> list[str]:
        """For a reply that has ended of itself: raises InputError if it breaks its schema.

        What is wrong with a call that the model chose to make is returned instead, unless its tool
        is strict. An agent hands the tool's complaint back to the model, which can then correct
        the call. After an error it could only send the same request, and get the same error.
        """
        offered = {tool.name: tool for tool in self._outline.tools}
        violations = []
        for name, arguments in self._called:
            if (tool := offered.get(name)) is None:
                continue
            if violation := _violation(f"call of {name}", "".join(arguments), tool.parameters):
                if must_call or tool.is_strict:
                    _refuse(violation)
                violations.append(violation)
        schema = None if self._called else self._outline.schema
        if schema is not None and (
            violation := _violation("answer", "".join(self._answer), schema)
        ):
            _refuse(violation)
        return violations

    def parameters(self, name: str) -> Schema:
        found = (tool.parameters for tool in self._outline.tools if tool.name == name)
        return next(found, ANY_OBJECT)

    def start_call(self, name: str) -> None:
        if self.calls and self._outline.calls == "one":
            raise _StoppedError
        self._release()
        self._pieces.append(CallStart(self.calls, name))
        self._called.append((name, []))
        self.calls += 1

    def add_arguments(self, text: str) -> None:
        if text:
            self._pieces.append(Arguments(self.calls - 1, text))
            self._called[-1][1].append(text)

    def end_call(self) -> None:
        if self._outline.calls == "one":
            raise _StoppedError

    def _read(self) -> Reading[None]:
        if isinstance(markup := self._outline.markup, BlockMarkup):
            yield from self._read_blocks(markup)
        else:
            yield from self._read_thought_and_answer(markup)
        self._release()

    def _read_blocks(self, markup: BlockMarkup) -> Reading[None]:
        outline, earlier = self._outline, None
        kind = "text" if outline.start == "text" else (yield from self._read_header(markup))
        while True:
            self.in_reasoning = kind == "reasoning"
            sink = self._think if self.in_reasoning else self._say
            if kind == "call":
                yield from self._read_calls(markup)
            elif kind == earlier:
                sink("\n\n")
            is_json = kind == "text" and outline.schema is not None
            goes_on = yield from markup.read_body(self._scan, sink, is_last=is_json)
            self.in_reasoning = False
            if not goes_on:
                return
            earlier, kind = kind, (yield from self._read_header(markup))

    def _read_header(self, markup: BlockMarkup) -> Reading[BlockKind]:
        """A block without one is text."""
        self._scan.settle()
        try:
            kind = yield from markup.read_header(self._scan, self._outline.calls != "text")
        except BrokenMarkupError:
            self._say(self._scan.settle())
            return "text"
        self._scan.settle()
        return kind

    def _read_thought_and_answer(self, markup: Markup | None) -> Reading[None]:
        scan = self._scan
        opener, closer = markup.thought if markup else (THINK_OPEN, THINK_CLOSE)
        dropped: tuple[str, ...] = ()
        if self._outline.start == "open":
            self.in_reasoning = bool((yield from scan.accept(opener)))
        if self.in_reasoning:
            if markup and markup.before_thought:
                yield from scan.take(markup.before_thought)
            closers = (closer, markup.after_thought + closer) if markup else (closer,)
            yield from scan.through(closers, self._think)
            self.in_reasoning = False
            yield from scan.spaces()  # templates put some before an answer
            if markup and markup.answer and (yield from scan.take(markup.answer[0])):
                dropped = markup.answer[1:]
        yield from self._read_answer(dropped)

    def _read_answer(self, dropped: tuple[str, ...]) -> Reading[None]:
        scan, outline = self._scan, self._outline
        openers: tuple[str, ...] = ()
        if (markup := outline.markup) and outline.calls != "text":
            openers = tuple(gap + o for gap in ("", *markup.after_text) for o in markup.openers)
        if outline.schema is not None and not (yield from scan.peek(*openers)):
            openers = ()
        while found := (yield from scan.before((*openers, *dropped), self._say)):
            scan.settle()
            yield from scan.take(found)
            if markup and found in openers:
                yield from self._read_calls(markup)

    def _read_calls(self, markup: Markup) -> Reading[None]:
        if self._outline.calls == "none":
            self._release()
            raise _StoppedError
        try:
            yield from markup.read(self._scan, self)
            yield from self._scan.spaces()
        except BrokenMarkupError:
            self._say(self._scan.settle())

    def _think(self, text: str) -> None:
        self._pieces.append(Reasoning(text))

    def _say(self, text: str) -> None:
        if self._outline.schema is not None:
            self._answer.append(text)
        text, rest = self._stops.add(text)
        if text:
            self._pieces.append(Text(text))
        if rest is not None:
            raise _StoppedError

    def _release(self) -> None:
        """What only began like a stop string."""
        if self._stops.held:
            self._pieces.append(Text(self._stops.held))
            self._stops.held = ""


def _violation(subject: str, text: str, schema: Schema) -> str | None:
    try:
        problem = Checker(shaped(schema).schema).problem(json.loads(text))
    except (ValueError, RecursionError):
        problem = "$: it is not JSON"
    return problem and f"The model's {subject} breaks the schema at {problem}."


def _refuse(violation: str) -> NoReturn:
    raise InputError(
        f"{violation} Decoding could not enforce this rule: state it in the prompt, or relax it."
    )
