"""What a chat template has a place for. It is found by trial: templates drop the rest silently."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from localmla.chat.efforts import EFFORT_VARIABLE, EFFORTS
from localmla.chat.markups.base import Markup
from localmla.chat.request import Call, ChatMessage, GenerationRequest, Tool
from localmla.chat.sandbox import TemplateLimitError
from localmla.chat.template import ChatTemplate
from localmla.errors import LocalmlaError


class Capabilities(NamedTuple):
    """Whatever is False here is written into the messages' text."""

    system: bool = False  # one system message, at the head
    late_system: bool = False  # more of them, anywhere
    lone_system: bool = False  # with no other message after it
    tools: bool = False
    calls: bool = False
    results: bool = False
    stray_results: bool = False  # results that follow no call
    reasoning: bool = False
    names: bool = False  # of speakers
    any_order: bool = False  # or else users and assistants take turns
    turns: bool = True  # or else the whole chat is one message from the user


_SYSTEM, _USER = ChatMessage("system", "system-text"), ChatMessage("user", "user-text")
_ANSWER = ChatMessage("assistant", "answer-text")
_A, _B, _C = (Call(f"id-{n}", f"tool-{n}", f'{{"key": "value-{n}"}}') for n in "abc")
_TOOL_ROUNDS = (
    ChatMessage("assistant", calls=[_A, _B]),
    ChatMessage("tool", "result-a", call_id=_A.id),
    ChatMessage("tool", "result-b", call_id=_B.id),
    ChatMessage("assistant", calls=[_C]),
    ChatMessage("tool", "result-c", call_id=_C.id),
)


def probe(render: Callable[[GenerationRequest, Capabilities], str], markup: Markup) -> Capabilities:
    def shows(
        assumed: Capabilities,
        messages: Sequence[ChatMessage],
        *parts: str,
        tools: Sequence[Tool] = (),
        thinking: bool | None = None,
    ) -> bool:
        """Whether the prompt holds these parts, in this order."""
        try:
            text = render(
                GenerationRequest(messages=messages, tools=tools, thinking=thinking), assumed
            )
        except TemplateLimitError:  # every other trial would take as long
            raise
        except LocalmlaError:
            return False
        return re.search(".*".join(map(re.escape, parts)), text, re.DOTALL) is not None

    found = Capabilities(any_order=True)

    def keep_if_shown(name: str, messages: Sequence[ChatMessage], *parts: str) -> None:
        nonlocal found
        if shows(assumed := found._replace(**{name: True}), messages, *parts):
            found = assumed

    if markup.is_known:
        offered = shows(Capabilities(tools=True), [_USER], "tool-a", tools=[Tool("tool-a")])
        # Each round must have its opener, which DeepSeek R1's template gives only the first.
        parts = markup.opener, "value-a", "value-b", markup.opener, "value-c"
        calls = shows(found._replace(calls=True, results=True), [_USER, *_TOOL_ROUNDS], *parts)
        found = found._replace(tools=offered, calls=calls)
        keep_if_shown("results", [_USER, *_TOOL_ROUNDS], "result-a", "result-b", "result-c")
    if found.results:
        x, y, z = (ChatMessage("tool", f"result-{n}") for n in "xyz")
        strays = [x, _USER, y, _ANSWER, z]
        keep_if_shown("stray_results", strays, *(message.content for message in strays))

    keep_if_shown("system", [_SYSTEM, _USER, *_TOOL_ROUNDS], _SYSTEM.content)
    if found.system:
        keep_if_shown("lone_system", [_SYSTEM], _SYSTEM.content)
        second, third = (ChatMessage("system", f"system-{n}") for n in (2, 3))
        systems = [_SYSTEM, second, _USER, _ANSWER, third, _USER]
        keep_if_shown("late_system", systems, *(message.content for message in systems))

    named = [message._replace(name=f"{message.role}-name") for message in (_SYSTEM, _USER, _ANSWER)]
    keep_if_shown("names", [*named, _USER], *(message.name for message in named))

    # Many templates keep reasoning only within the current turn, or only beside a call. One that
    # takes it out of the content has its own idea of what to keep.
    thought = "reasoning-text"
    earlier_turn = [_USER, _ANSWER._replace(reasoning=thought), _USER]
    tool_round = [_USER, _TOOL_ROUNDS[0]._replace(reasoning=thought), *_TOOL_ROUNDS[1:3]]
    has_field = (
        not shows(Capabilities(), earlier_turn, thought)
        or shows(Capabilities(reasoning=True), earlier_turn, thought)
        or shows(found._replace(reasoning=True), tool_round, thought, thinking=True)
    )
    return found._replace(reasoning=has_field)


def probe_efforts(template: ChatTemplate) -> Sequence[str]:
    """The levels that it does not refuse. One that prints any word is taken to be like OpenAI's."""

    def prompt_at(effort: str) -> str:
        variables = {EFFORT_VARIABLE: effort, "enable_thinking": True, "thinking": True}
        try:
            return template.render([{"role": "user", "content": _USER.content}], **variables)
        except TemplateLimitError:
            raise
        except LocalmlaError:
            return ""

    if "effort-text" in prompt_at("effort-text"):
        return "low", "medium", "high"
    return tuple(filter(prompt_at, EFFORTS))
