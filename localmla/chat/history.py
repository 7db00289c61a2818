"""Repairs a chat's history, which a client cannot edit and a template may refuse or cut short.

Nothing is lost, and a repair depends only on what comes before it or in the same turn, so that
the prefix cache still matches as the chat grows.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence

from localmla.chat.request import Call, ChatMessage

NO_RESULT = "(This call has no result.)"
CallId = Callable[[str, int, int], str]  # of a tool's name, and its number in the message and chat


def pair_results(messages: Sequence[ChatMessage], call_id: CallId) -> Iterator[ChatMessage]:
    """Gives calls the ids that the model knows, and puts their results in the same order.

    A stray result, which answers no call of the message before it, gets an empty `call_id`.
    """
    calls: Sequence[Call] = ()  # of the last message
    ids: list[str] = []
    count = 0
    for are_results, run in itertools.groupby(messages, lambda message: message.role == "tool"):
        if are_results:
            yield from _in_order(list(run), calls, ids)
            continue
        for message in run:
            calls = message.calls if message.role == "assistant" else ()
            ids = [call_id(call.name, number, count + number) for number, call in enumerate(calls)]
            count += len(calls)
            renamed = [call._replace(id=new) for call, new in zip(calls, ids, strict=True)]
            yield message._replace(calls=renamed)


def _in_order(
    results: list[ChatMessage], calls: Sequence[Call], ids: list[str]
) -> Iterator[ChatMessage]:
    """Most markups match by position alone, so a call that was skipped gets a note as result."""
    numbers: dict[str, list[int]] = {}  # some clients give every call the same id
    for number in reversed(range(len(calls))):
        numbers.setdefault(calls[number].id, []).append(number)
    answered: dict[int, ChatMessage] = {}
    strays = []
    for result in results:
        if waiting := numbers.get(result.call_id):
            answered[waiting.pop()] = result
        else:
            strays.append(result)
    unanswered = [number for number in range(len(calls)) if number not in answered]
    if len(strays) == len(unanswered) or not any(stray.call_id for stray in strays):
        answered.update(zip(unanswered, strays, strict=False))  # their ids were lost or changed
        del strays[: len(unanswered)]
    for number, call in enumerate(calls):
        result = answered.get(number, ChatMessage("tool", NO_RESULT))
        name = "" if result.name == call.name else result.name  # the call has said it already
        yield result._replace(call_id=ids[number], name=name)
    yield from (stray._replace(call_id="") for stray in strays)


def one_system_message(messages: Sequence[ChatMessage]) -> Iterator[ChatMessage]:
    """Joins the system messages at the head. Later ones stay in place, as the user's words."""
    head = list(itertools.takewhile(lambda message: message.role == "system", messages))
    if len(head) > 1:
        yield ChatMessage("system", "\n\n".join(name_in_content(each).content for each in head))
    else:
        yield from head
    for message in messages[len(head) :]:
        yield message._replace(role="user") if message.role == "system" else message


def name_in_content(message: ChatMessage) -> ChatMessage:
    """`Abe: Hello`, as in a transcript. A name stays on one line, so it cannot pass for two."""
    if not (name := " ".join(message.name.split())):
        return message._replace(name="")
    content = f"{name}: {message.content}" if message.content else f"{name}:"
    return message._replace(content=content, name="")


def split_reasoning(message: ChatMessage, opener: str, closer: str) -> ChatMessage:
    """Some clients send reasoning back at the head of the content."""
    if not message.reasoning and (text := message.content.lstrip()).startswith(opener):
        reasoning, closed, content = text.removeprefix(opener).partition(closer)
        if closed:
            return message._replace(reasoning=reasoning, content=content.lstrip())
    return message


def valid_unicode(text: str) -> str:
    """JavaScript clients cut text in the middle of an emoji. The half left becomes U+FFFD."""
    try:
        text.encode()
    except UnicodeError:
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text
