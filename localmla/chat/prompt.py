"""A chat with tools, results and reasoning, as the text that one model's template makes of it.

Whatever the template has no place for is written into the messages' text.
"""

import contextlib
import itertools
import json
import uuid
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from localmla.chat import history
from localmla.chat.capabilities import Capabilities, probe, probe_efforts
from localmla.chat.efforts import EFFORT_FLAGS, EFFORT_VARIABLE, EFFORTS, nearest_effort, reasons_at
from localmla.chat.guard import Guard
from localmla.chat.markups import choose_markup
from localmla.chat.markups.base import Fields
from localmla.chat.request import ANY_OBJECT, Call, ChatMessage, GenerationRequest, Tool
from localmla.chat.template import ChatTemplate
from localmla.errors import InputError, LocalmlaError

_RESERVED_VARIABLES = ("messages", "tools", "add_generation_prompt")
# Templates write a name where the role would stand, so these names would forge another's turn.
_ROLES = ("system", "developer", "user", "assistant", "model", "tool")


class PromptRenderer:
    def __init__(self, template: ChatTemplate, guard: Guard) -> None:
        self._template, self._guard = template, guard
        self.markup = choose_markup(template.source)

    @cached_property
    def capabilities(self) -> Capabilities:
        return probe(self._render, self.markup)

    @cached_property
    def efforts(self) -> Sequence[str]:
        """The levels that the template takes, if it has a dial."""
        if EFFORT_VARIABLE not in self._template.source:
            return ()
        return probe_efforts(self._template)

    @property
    def has_effort_dial(self) -> bool:
        return bool(self.efforts) or any(flag in self._template.source for flag in EFFORT_FLAGS)

    def render(self, request: GenerationRequest) -> str:
        """The text is guarded: `Encoder.encode` takes it.

        If the template refuses these messages, it gets them as plain turns, and then as one.
        """
        try:
            plain = Capabilities(reasoning=self.capabilities.reasoning)
            for capabilities in (self.capabilities, plain):
                with contextlib.suppress(LocalmlaError):
                    return self._render(request, capabilities)
            return self._render(request, Capabilities(turns=False))
        except LocalmlaError as error:
            raise InputError(str(error)) from None

    def _render(self, request: GenerationRequest, can: Capabilities) -> str:
        tools = [self._definition(tool) for tool in request.offered_tools]
        chat = request.messages
        if request.continues and not request.is_continued and len(chat) > 1:
            chat = chat[:-1]  # to go on from nothing is to begin
        if not can.lone_system and all(message.role == "system" for message in chat):
            can = can._replace(system=False)
        messages = list(self._messages(chat, can))
        messages = _with_notes(messages, list(self._notes(request, tools, can)), can)
        if not can.any_order:
            messages = _taking_turns(messages)
        if not can.turns:
            end = len(messages) - request.is_continued
            messages[:end] = [_transcript(messages[:end])]
        messages = self.markup.template_messages(messages)
        variables = {**self._variables(request), "tools": tools if tools and can.tools else None}
        if not request.is_continued:
            return self.markup.opened(
                history.valid_unicode(self._template.render(messages, **variables))
            )
        messages[-1]["content"] += (mark := uuid.uuid4().hex)
        text = self._template.render(messages, **variables, add_generation_prompt=False)
        if mark not in text:
            raise InputError("This model's chat template cannot continue a message. Leave it out.")
        return history.valid_unicode(text.partition(mark)[0])

    def _variables(self, request: GenerationRequest) -> Fields:
        given = {
            key: value for key, value in request.variables.items() if key not in _RESERVED_VARIABLES
        }
        if request.thinks is not None:
            given = {"enable_thinking": request.thinks, "thinking": request.thinks, **given}
        if (
            effort := given.get(EFFORT_VARIABLE, self._effort(request))
        ) in EFFORTS and self.efforts:
            given[EFFORT_VARIABLE] = nearest_effort(effort, self.efforts)
        flags = {flag: True for flag, levels in EFFORT_FLAGS.items() if effort in levels}
        given = flags | given
        guarded: Fields = self._guard.value(given)
        return guarded

    def _effort(self, request: GenerationRequest) -> str | None:
        """A model that cannot stop reasoning does the least, unless a level is asked for."""
        if request.thinks is not False:
            return request.effort
        is_overruled = reasons_at(request.effort) and "none" in self.efforts
        return "none" if is_overruled or request.effort is None else request.effort

    def _definition(self, tool: Tool) -> Fields:
        function = self._guard.value({"name": tool.name, "description": tool.description})
        parameters = self.markup.template_parameters(tool.parameters)
        function["parameters"] = self._guard.value(parameters, is_schema=True)
        return {"type": "function", "function": function}

    def _notes(
        self, request: GenerationRequest, tools: list[Fields], can: Capabilities
    ) -> Iterator[str]:
        """What the system message must say besides."""
        if tools and not can.tools:
            listed = "\n".join(_dumped(tool["function"]) for tool in tools)
            example = self.markup.write([Call("", "tool_name", '{"parameter": "value"}')])
            yield (
                f"You can use these tools:\n{listed}\n\nTo call one, write its name and its "
                f"arguments like this, and wait for the result:\n{example}\n"
                "If no tool is needed, just answer."
            )
        elif tools and (request.messages[0].role == "system" or request.schema is not None):
            yield self.markup.reminder
        if request.schema == ANY_OBJECT:
            yield "Answer with a JSON object."
        elif request.schema is not None:
            schema = _dumped(self._guard.value(request.schema))
            yield f"Answer with JSON that follows this schema:\n{schema}"

    def _messages(self, chat: Sequence[ChatMessage], can: Capabilities) -> Iterator[Fields]:
        if not can.late_system:
            chat = list(history.one_system_message(chat))

        def is_result_as_text(message: ChatMessage) -> bool:
            has_place = can.results if message.call_id else can.stray_results
            return message.role == "tool" and not has_place

        paired, earlier_calls = history.pair_results(chat, self.markup.call_id), 0
        for are_text, run in itertools.groupby(paired, is_result_as_text):
            if are_text:
                yield {"role": "user", "content": "\n".join(map(self._result_as_text, run))}
                continue
            for message in run:
                yield self._message(message, earlier_calls, can)
                earlier_calls += len(message.calls)

    def _message(self, message: ChatMessage, earlier_calls: int, can: Capabilities) -> Fields:
        if message.role == "assistant":
            message = history.split_reasoning(message, *self.markup.thought)
        fields: Fields = {"role": message.role}
        name = " ".join(message.name.split())
        if name and can.names and message.role != "tool" and name.lower() not in _ROLES:
            fields["name"] = self._guard.value(name)
        else:
            message = history.name_in_content(message)
        if message.role == "assistant":
            return {**fields, **self._assistant(message, earlier_calls, can)}
        if message.role == "tool":
            call_id = message.call_id or self.markup.call_id("tool", 0, 0)
            fields["tool_call_id"] = self._guard.value(call_id)
        elif not can.system:
            fields["role"] = "user"
        return {**fields, "content": self._guard.value(message.content)}

    def _assistant(self, message: ChatMessage, earlier_calls: int, can: Capabilities) -> Fields:
        guard, markup = self._guard, self.markup
        reasoning, content = guard.value(message.reasoning), guard.value(message.content)
        fields: Fields = {}
        if message.calls and can.calls:
            fields["tool_calls"] = guard.value([self._call(call) for call in message.calls])
        elif message.calls:
            gap = markup.after_text[0] if content and markup.after_text else ""
            content += gap + markup.write(list(map(self._guarded, message.calls)), earlier_calls)
        if reasoning and can.reasoning:
            fields.update(reasoning_content=reasoning, thought=reasoning.strip("\n"))
        elif reasoning:
            answer = content.join(markup.answer) if markup.answer else "\n\n" + content
            content = reasoning.join(markup.thought) + (content if message.calls else answer)
        return {**fields, "content": content}

    def _call(self, call: Call) -> Fields:
        function = {"name": call.name, "arguments": self.markup.template_arguments(call.arguments)}
        return {"id": call.id, "type": "function", "function": function}

    def _guarded(self, call: Call) -> Call:
        arguments = self._guard.value(self.markup.template_arguments(call.arguments))
        text = arguments if isinstance(arguments, str) else _dumped(arguments)
        return Call(call.id, self._guard.value(call.name), text)

    def _result_as_text(self, result: ChatMessage) -> str:
        content = self._guard.value(history.name_in_content(result).content)
        return f"<tool_response>\n{content}\n</tool_response>"


def _with_notes(messages: list[Fields], notes: list[str], can: Capabilities) -> list[Fields]:
    """Where there is no system role, the system's text opens the first user's."""
    role = "system" if can.system else "user"
    if not (note := "\n\n".join(filter(None, notes))):
        return messages
    if messages[0]["role"] != role:
        return [{"role": role, "content": note}, *messages]
    return [{**messages[0], "content": f"{messages[0]['content']}\n\n{note}"}, *messages[1:]]


def _taking_turns(messages: list[Fields]) -> list[Fields]:
    turns = [] if messages[0]["role"] != "assistant" else [{"role": "user", "content": ""}]
    for _, group in itertools.groupby(messages, lambda message: message["role"]):
        run = list(group)
        turns.append({**run[-1], "content": "\n\n".join(each["content"] for each in run)})
    return turns


def _transcript(messages: list[Fields]) -> Fields:
    turns = (f"{message['role'].title()}: {message['content']}" for message in messages)
    return {"role": "user", "content": "\n\n".join(turns)}


def _dumped(value: Mapping[str, Any]) -> str:
    return json.dumps(value, ensure_ascii=False)
