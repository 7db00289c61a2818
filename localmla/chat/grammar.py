"""Which grammar a request's reply is held to, if any."""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from localmla.chat.constraints.given import given_grammar
from localmla.chat.constraints.json_rules import JsonRules
from localmla.chat.constraints.patterns import ANY_TEXT
from localmla.chat.constraints.rules import GAP, Rules, UnenforceableError, any_of
from localmla.chat.constraints.shapes import Object, shaped
from localmla.chat.encoder import Encoder
from localmla.chat.markups.base import Markup
from localmla.chat.markups.blocks import BlockMarkup
from localmla.chat.matcher import (
    BlockMatcher,
    CallMatcher,
    LarkMatcher,
    ReasoningMatcher,
    StrictMatcher,
    Vocabulary,
)
from localmla.chat.reply import Outline
from localmla.chat.request import ANY_OBJECT, GenerationRequest, Schema, Tool
from localmla.errors import InputError

Matcher = LarkMatcher | CallMatcher | ReasoningMatcher | BlockMatcher
_Tools = Mapping[str, Sequence[Object]]  # the shapes of each tool's arguments, by its name
_MAX_TOOLS_S = 10.0  # of CPU time, for all of a request's. 512 usual ones take about 2.
# Around a whole reply. One token may hold both its last bracket and a line's end.
_LEADER, _TRAILER = r"/[ \t\r\n]{1,8}/?", r"/[ \t\r\n]{1,4}/?"


class Grammars:
    def __init__(self, encoder: Encoder, vocabulary: Vocabulary, markup: Markup) -> None:
        self._controls, self._vocabulary, self._markup = encoder.controls, vocabulary, markup

    def matcher(
        self, request: GenerationRequest, outline: Outline, may_reason: bool
    ) -> Matcher | None:
        if request.brings_grammar:
            try:
                return self._given(given_grammar(request), outline, may_reason)
            except UnenforceableError as error:
                subject = "The grammar" if request.regex is None else "The regex"
                raise _refusal(subject, error) from None
        schema = None if request.must_call else request.schema
        if schema is None and not outline.tools:
            return None
        if schema is not None and (faults := shaped(schema).faults):
            raise _refusal("The schema", faults[0])
        # A tool that may go unused is no reason to refuse a request.
        is_certain = request.must_call and len(outline.tools) == 1
        tools, deadline_s = {}, time.thread_time() + _MAX_TOOLS_S
        for tool in outline.tools:
            if is_certain or time.thread_time() <= deadline_s:
                tools[tool.name] = self._arguments(tool, is_certain)
            else:  # its arguments are only checked afterwards
                tools[tool.name] = _objects(ANY_OBJECT)

        def build(tools: _Tools) -> Matcher:
            if isinstance(self._markup, BlockMarkup):
                answer = None if schema is None else partial(_spaced_json, schema)
                return self._blocks(self._markup, outline, tools, answer, request.must_call)
            if schema is None and not request.must_call:
                return self._calls_in_text(outline, tools)
            return self._whole_reply(outline, tools, schema, may_reason)

        try:
            return build(tools)
        except UnenforceableError as error:
            if is_certain:
                raise _refusal(f"The schema of the tool {outline.tools[0].name}", error) from None
        try:  # they are too large together, so their arguments are only checked afterwards
            return build(dict.fromkeys(tools, _objects(ANY_OBJECT)))
        except UnenforceableError as error:
            raise _refusal("The schema", error) from None

    def _given(self, grammar: str, outline: Outline, may_reason: bool) -> Matcher:
        """The answer follows a grammar in Lark. Reasoning before it is free."""
        self._vocabulary.compiled(grammar)  # alone first, so that an error speaks of its own rules

        def answer(rules: Rules) -> str:
            return rules.rule(f"%lark {{\n{grammar}\n}}")

        markup, rules = self._markup, Rules(self._controls)
        if isinstance(markup, BlockMarkup):
            return self._blocks(markup, outline, {}, answer, False, StrictMatcher)
        if not may_reason:
            return self._matching(rules, answer(rules), StrictMatcher)
        reasoning = f"{_LEADER} {rules.literal(markup.thought[0])} {ANY_TEXT}"
        head = self._matching(rules, any_of(answer(rules), reasoning), StrictMatcher)
        later = self._matching(rules, f"{_LEADER} {answer(rules)}", StrictMatcher)
        is_open = outline.start == "open"
        return ReasoningMatcher(self._vocabulary, markup.thought, head if is_open else None, later)

    def _arguments(self, tool: Tool, is_certain: bool) -> Sequence[Object]:
        """The shapes that they may have. `is_certain`: whether this tool must be called."""
        objects, faults = _objects(tool.parameters), shaped(tool.parameters).faults
        needed = {key for shape in objects for key in shape.required}
        unwritable = {key for key in needed if not self._markup.can_write(key)}
        writable = [shape for shape in objects if not shape.required & unwritable]
        if is_certain and (faults or not writable):
            odd = (f"this model's calls cannot name {key[:200]!r}" for key in sorted(unwritable))
            cause, *_ = *faults, *odd, "no object satisfies it"
            raise _refusal(f"The schema of the tool {tool.name}", cause)
        return writable or _objects(ANY_OBJECT)

    def _blocks(
        self,
        markup: BlockMarkup,
        outline: Outline,
        tools: _Tools,
        answer: Callable[[Rules], str] | None,
        must_call: bool,
        kind: type[LarkMatcher] = LarkMatcher,
    ) -> Matcher:
        rules, is_answer_due = Rules(self._controls), must_call or answer is not None
        choices = [markup.call_block_rule(rules, tools)] if tools else []
        if answer is not None:
            header, end = markup.text_header_rule(rules, False), rules.literal(markup.block_end)
            choices.append(f"{header} {answer(rules)} {end}?")
        elif not must_call:
            choices.append(markup.text_header_rule(rules, True))
        start = rules.literal(markup.block_start)
        any_block = any_of(*choices, rules.literal(markup.thought[0]))
        later = f"{start} {any_of(*choices)}" if is_answer_due else f"({start} {any_block})?"
        first = None if outline.start == "text" else self._matching(rules, any_block, kind)
        return BlockMatcher(
            self._vocabulary, markup, first, self._matching(rules, later, kind), is_answer_due
        )

    def _calls_in_text(self, outline: Outline, tools: _Tools) -> Matcher:
        rules, markup = Rules(self._controls), self._markup
        parallel = outline.calls == "many" and not markup.repeats_opener
        grammar = rules.grammar(f"{markup.calls_rule(rules, tools, parallel)} {ANY_TEXT}")
        compiled = self._vocabulary.compiled(grammar)
        head, answer = (CallMatcher(self._vocabulary, compiled, markup.openers) for _ in range(2))
        if outline.start == "text":
            return answer
        is_open = outline.start == "open"
        return ReasoningMatcher(self._vocabulary, markup.thought, head if is_open else None, answer)

    def _whole_reply(
        self, outline: Outline, tools: _Tools, schema: Schema | None, may_reason: bool
    ) -> Matcher:
        rules, markup = Rules(self._controls), self._markup
        choices, tagged = [], []
        if tools:
            calls = markup.calls_rule(rules, tools, outline.calls == "many")
            choices.append(f"{any_of(*map(rules.literal, markup.openers))} {calls}")
        if schema is not None:
            value = JsonRules(rules, keeps_order=True).rule(shaped(schema).value.shapes)
            choices.append(value)
            if markup.answer:
                opener, closer = map(rules.literal, markup.answer)
                tagged.append(f"{opener} {GAP} {value} {GAP} {closer}")

        def matching(*choices: str) -> LarkMatcher:
            return self._matching(rules, f"{_LEADER} {any_of(*choices)} {_TRAILER}")

        if not may_reason:
            return matching(*choices)
        reasoning = f"{rules.literal(markup.thought[0])} {ANY_TEXT}"
        head = matching(*choices, reasoning) if outline.start == "open" else None
        return ReasoningMatcher(self._vocabulary, markup.thought, head, matching(*choices, *tagged))

    def _matching(
        self, rules: Rules, start: str, kind: type[LarkMatcher] = LarkMatcher
    ) -> LarkMatcher:
        return kind(self._vocabulary, self._vocabulary.compiled(rules.grammar(start)))


def _spaced_json(schema: Schema, rules: Rules) -> str:
    value = JsonRules(rules, keeps_order=True).rule(shaped(schema).value.shapes)
    return f"{_LEADER} {value} {_TRAILER}"


def _objects(parameters: Schema) -> list[Object]:
    return [shape for shape in shaped(parameters).value.shapes if isinstance(shape, Object)]


def _refusal(subject: str, cause: object) -> InputError:
    return InputError(f"{subject} cannot be enforced: {cause}. Correct or simplify it.")
