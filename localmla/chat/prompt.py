"""A chat with tools, results and reasoning, as the text that one model's template makes of it.

Whatever the template has no place for is written into the messages.
"""

import itertools
import json
import re
import uuid
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from localmla.chat.ask import ANY_OBJECT, Ask, Call, ChatMessage, Tool
from localmla.chat.guard import Guard
from localmla.chat.markups import choose_markup
from localmla.chat.sandbox import TemplateLimitError
from localmla.chat.template import ChatTemplate
from localmla.errors import InputError, LocalmlaError

_Fields = dict[str, Any]
_OURS = ("messages", "tools", "add_generation_prompt")  # no request sets these variables


class Places(NamedTuple):
    """What a template is given in its own way."""

    system: bool = False
    tools: bool = False
    calls: bool = False
    results: bool = False
    reasoning: bool = False  # or else it stands before the content, in its tags
    any_order: bool = False  # or else users and assistants take turns


class Prompter:
    def __init__(self, template: ChatTemplate, guard: Guard) -> None:
        self._template, self._guard = template, guard
        self.markup = choose_markup(template.source)

    def render(self, ask: Ask) -> str:
        """The text is guarded: `Encoder.encode` takes it."""
        try:
            return self._render(ask, self.places)
        except TemplateLimitError as error:
            raise InputError(str(error)) from None
        except LocalmlaError:  # most often for the order of the roles
            pass
        try:
            return self._render(ask, Places(reasoning=self.places.reasoning))
        except LocalmlaError as error:
            raise InputError(str(error)) from None

    @cached_property
    def places(self) -> Places:
        """Found by trial, since templates drop without a word what they do not know."""
        a, b, c = (Call(f"id-{n}", f"tool-{n}", f'{{"key": "value-{n}"}}') for n in "abc")
        system, user = ChatMessage("system", "system-text"), ChatMessage("user", "user-text")
        rounds = [
            ChatMessage("assistant", calls=[a, b]),
            ChatMessage("tool", "result-a", call_id=a.id),
            ChatMessage("tool", "result-b", call_id=b.id),
            ChatMessage("assistant", calls=[c]),
            ChatMessage("tool", "result-c", call_id=c.id),
        ]

        def tried(places: Places, *messages: ChatMessage, tools: Sequence[Tool] = ()) -> str:
            try:
                return self._render(Ask(messages=messages, tools=tools), places)
            except TemplateLimitError:  # each trial would take as long
                raise
            except LocalmlaError:
                return ""

        places = Places(any_order=True)
        if self.markup.is_known:
            text = tried(Places(tools=True), user, tools=[Tool("tool-a")])
            places = places._replace(tools="tool-a" in text)
            # Each round must have its opener, which DeepSeek R1's template gives only the first.
            text = tried(Places(calls=True, results=True, any_order=True), user, *rounds)
            wanted = "{0}.*value-a.*value-b.*{0}.*value-c".format(re.escape(self.markup.opener))
            places = places._replace(calls=bool(re.search(wanted, text, re.DOTALL)))
            text = tried(places._replace(results=True), user, *rounds)
            places = places._replace(results=all(f"result-{n}" in text for n in "abc"))
        text = tried(places._replace(system=True), system, user, *rounds)
        # A template that takes reasoning out of the content has its own idea of what to keep.
        thought = ChatMessage("assistant", "answer-text", "reasoning-text")
        return places._replace(
            system="system-text" in text,
            reasoning="reasoning-text" not in tried(Places(), user, thought, user)
            or "reasoning-text" in tried(Places(reasoning=True), user, thought, user),
        )

    def _render(self, ask: Ask, places: Places) -> str:
        tools = [self._definition(tool) for tool in ask.offered_tools]
        messages = list(self._messages(ask.messages, places))
        if ask.continues and not ask.is_continued and len(messages) > 1:
            messages.pop()  # to go on from nothing is to begin
        messages = _with_notes(messages, list(self._notes(ask, tools, places)), places)
        if not places.any_order:
            messages = _taking_turns(messages)
        variables = {key: value for key, value in ask.variables.items() if key not in _OURS}
        if ask.thinking is not None:
            variables = {"enable_thinking": ask.thinking, "thinking": ask.thinking, **variables}
        variables = self._guard.value(variables)
        variables["tools"] = tools if tools and places.tools else None
        if not ask.is_continued:
            return self._template.render(messages, **variables)
        messages[-1]["content"] += (mark := uuid.uuid4().hex)
        text = self._template.render(messages, **variables, add_generation_prompt=False)
        if mark not in text:
            raise InputError("This model's chat template cannot continue a message. Leave it out.")
        return text.partition(mark)[0]

    def _definition(self, tool: Tool) -> _Fields:
        function = self._guard.value({"name": tool.name, "description": tool.description})
        function["parameters"] = self._guard.value(tool.parameters, is_schema=True)
        return {"type": "function", "function": function}

    def _notes(self, ask: Ask, tools: list[_Fields], places: Places) -> Iterator[str]:
        """What the system message must say besides."""
        if tools and not places.tools:
            listed = "\n".join(_dumped(tool["function"]) for tool in tools)
            example = self.markup.write([Call("", "tool_name", '{"parameter": "value"}')])
            yield (
                f"You can use these tools:\n{listed}\n\nTo call one, write its name and its "
                f"arguments like this, and wait for the result:\n{example}\n"
                "If no tool is needed, just answer."
            )
        elif tools and (ask.messages[0].role == "system" or ask.schema is not None):
            yield self.markup.reminder
        if ask.schema == ANY_OBJECT:
            yield "Answer with a JSON object."
        elif ask.schema is not None:
            schema = _dumped(self._guard.value(ask.schema))
            yield f"Answer with JSON that follows this schema:\n{schema}"

    def _messages(self, messages: Sequence[ChatMessage], places: Places) -> Iterator[_Fields]:
        count = 0
        calls: list[Call] = []  # the last that were made, with the markup's ids
        order: dict[str, int] = {}  # their numbers, by the request's ids
        for are_results, run in itertools.groupby(messages, lambda message: message.role == "tool"):
            if are_results:
                yield from self._results(list(run), calls, order, places)
                continue
            for message in run:
                if message.role != "assistant":
                    role = message.role if places.system else "user"
                    yield {"role": role, "content": self._guard.value(message.content)}
                else:
                    calls = [
                        call._replace(id=self.markup.call_id(call.name, number, count + number))
                        for number, call in enumerate(message.calls)
                    ]
                    yield self._assistant(message._replace(calls=calls), count, places)
                    order = {call.id: number for number, call in enumerate(message.calls)}
                    count += len(calls)

    def _assistant(self, message: ChatMessage, earlier_calls: int, places: Places) -> _Fields:
        guard, markup = self._guard, self.markup
        reasoning, content = guard.value(_split_thought(message, *markup.thought))
        fields: _Fields = {"role": "assistant"}
        if message.calls and places.calls:
            fields["tool_calls"] = guard.value([self._call(call) for call in message.calls])
        elif message.calls:
            gap = markup.after_text[0] if content and markup.after_text else ""
            content += gap + markup.write(list(map(self._guarded, message.calls)), earlier_calls)
        if reasoning and places.reasoning:
            fields.update(reasoning_content=reasoning, thought=reasoning.strip("\n"))
        elif reasoning:
            answer = content.join(markup.answer) if markup.answer else "\n\n" + content
            content = reasoning.join(markup.thought) + (content if message.calls else answer)
        return {**fields, "content": content}

    def _call(self, call: Call) -> _Fields:
        function = {"name": call.name, "arguments": self.markup.template_arguments(call.arguments)}
        return {"id": call.id, "type": "function", "function": function}

    def _guarded(self, call: Call) -> Call:
        arguments = self._guard.value(self.markup.template_arguments(call.arguments))
        text = arguments if isinstance(arguments, str) else _dumped(arguments)
        return Call(call.id, self._guard.value(call.name), text)

    def _results(
        self, results: list[ChatMessage], calls: list[Call], order: dict[str, int], places: Places
    ) -> Iterator[_Fields]:
        """In the order of their calls, which is all that most markups match them by."""
        results.sort(key=lambda result: order.get(result.call_id, len(order)))
        contents = [self._guard.value(result.content) for result in results]
        if not places.results:
            written = (f"<tool_response>\n{content}\n</tool_response>" for content in contents)
            yield {"role": "user", "content": "\n".join(written)}
            return
        for number, (result, content) in enumerate(zip(results, contents, strict=True)):
            at = number if len(results) == len(calls) else order.get(result.call_id, number)
            call_id = calls[at].id if at < len(calls) else self.markup.call_id("tool", 0, 0)
            yield {"role": "tool", "tool_call_id": self._guard.value(call_id), "content": content}


def _split_thought(message: ChatMessage, opener: str, closer: str) -> tuple[str, str]:
    """Some clients send reasoning back at the head of the content."""
    if not message.reasoning and (text := message.content.lstrip()).startswith(opener):
        reasoning, closed, content = text.removeprefix(opener).partition(closer)
        if closed:
            return reasoning, content.lstrip()
    return message.reasoning, message.content


def _with_notes(messages: list[_Fields], notes: list[str], places: Places) -> list[_Fields]:
    """Where there is no system role, the system's text opens the first user's."""
    role = "system" if places.system else "user"
    if not (note := "\n\n".join(filter(None, notes))):
        return messages
    if messages[0]["role"] != role:
        return [{"role": role, "content": note}, *messages]
    parts = [messages[0]["content"], note]
    return [{"role": role, "content": "\n\n".join(parts)}, *messages[1:]]


def _taking_turns(messages: list[_Fields]) -> list[_Fields]:
    turns = [] if messages[0]["role"] != "assistant" else [{"role": "user", "content": ""}]
    for _, group in itertools.groupby(messages, lambda message: message["role"]):
        run = list(group)
        turns.append({**run[-1], "content": "\n\n".join(each["content"] for each in run)})
    return turns


def _dumped(value: Mapping[str, Any]) -> str:
    return json.dumps(value, ensure_ascii=False)
