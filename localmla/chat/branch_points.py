"""Finds where later requests are likely to part from a prompt, for the engine's snapshots."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

from localmla.chat.request import Call, ChatMessage, GenerationRequest
from localmla.errors import InputError

_TEXT = "\N{OBJECT REPLACEMENT CHARACTER}"  # with which no real message starts
_USER, _ANSWER = ChatMessage("user", _TEXT), ChatMessage("assistant", _TEXT)
_TOOL_ROUND = (
    ChatMessage("assistant", calls=[Call("id", "tool", "{}")]),
    ChatMessage("tool", _TEXT, call_id="id"),
)


def find_branch_points(
    request: GenerationRequest,
    prompt: Sequence[int],
    tokenize: Callable[[GenerationRequest], list[int]],
) -> list[int]:
    """By trying the likely next requests, since each template rewrites history in its own way."""
    system = itertools.takewhile(lambda message: message.role == "system", request.messages)
    likely = [
        [*system, _USER],
        [*request.messages, _ANSWER, _USER],
    ]  # a new chat, and the next turn
    if request.offered_tools:
        likely.append([*request.messages, *_TOOL_ROUND])
    points = set()
    for messages in likely:
        with contextlib.suppress(InputError):  # such as one that would be past a limit
            other = tokenize(replace(request, messages=messages, continues=False))
            pairs = enumerate(zip(prompt, other, strict=False))
            points.add(next((at for at, (ours, theirs) in pairs if ours != theirs), 0))
    return sorted(points - {0})
