"""Refuses a request that makes no sense or is past a limit, before any work is done on it."""

from collections import Counter
from collections.abc import Sequence

from localmla.chat.ask import Ask, PromptTooLongError, Tool
from localmla.chat.markups.base import MAX_NAME_CHARACTERS, is_name
from localmla.chat.messages import MAX_PROMPT_CHARACTERS
from localmla.chat.schemas import check_nesting, check_schema
from localmla.engine.request import check_whole
from localmla.errors import InputError

MAX_STOPS, MAX_STOP_CHARACTERS, MAX_TOOLS = 64, 1024, 512
_CHARACTERS_PER_TOKEN = 4


def check_ask(ask: Ask) -> None:
    if ask.schema is not None:
        check_schema(ask.schema, "The schema")
    if ask.prompt is not None:
        if ask.messages or ask.tools or ask.must_call or ask.continues:
            raise InputError("A raw prompt takes no messages and no tools. Send one or the other.")
        return
    if not ask.messages:
        raise InputError("There are no messages. Send at least one.")
    if ask.reasoning_budget is not None:
        check_whole("reasoning_budget", ask.reasoning_budget, 0)
    check_nesting(ask.variables, "A template's variable")
    _check_tools(ask.tools)
    if ask.forced_tool is not None and all(tool.name != ask.forced_tool for tool in ask.tools):
        raise InputError(
            f"There is no tool {ask.forced_tool[:200]!r} to call. Add it to the tools."
        )
    if ask.must_call and not ask.tools:
        raise InputError("A tool call is required, and there are no tools. Add some.")
    last = ask.messages[-1]
    if ask.continues and (last.role != "assistant" or last.calls):
        raise InputError("Only an assistant's text can be continued. End the messages with one.")
    if ask.is_continued and (ask.must_call or ask.schema is not None):
        raise InputError("A continued message cannot follow a schema or a forced call. Drop one.")


def check_size(characters: int, context: int) -> None:
    """Agents shorten their history when they hear that a prompt is too long, so say it that way."""
    if characters > MAX_PROMPT_CHARACTERS:
        estimate = max(characters // _CHARACTERS_PER_TOKEN, context + 1)
        message = f"The prompt is over {MAX_PROMPT_CHARACTERS} characters. Shorten it."
        raise PromptTooLongError(message, estimate, context, is_estimate=True)


def check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeError:
        raise InputError("The request is not valid Unicode. Give it as UTF-8.") from None


def checked_stops(stop: str | Sequence[str] | None) -> list[str]:
    stops = list(stop) if isinstance(stop, list | tuple) else [] if stop is None else [stop]
    texts = [text for text in stops if isinstance(text, str)]
    if (
        len(texts) < len(stops)
        or len(texts) > MAX_STOPS
        or not all(0 < len(text) <= MAX_STOP_CHARACTERS for text in texts)
    ):
        raise InputError(
            f"Give up to {MAX_STOPS} stop strings, of 1 to {MAX_STOP_CHARACTERS} characters each."
        )
    return texts


def _check_tools(tools: Sequence[Tool]) -> None:
    if len(tools) > MAX_TOOLS:
        raise InputError(f"There are {len(tools)} tools. Offer at most {MAX_TOOLS}.")
    for tool in tools:
        if not is_name(tool.name):
            raise InputError(
                f"{tool.name[:200]!r} is no name for a tool. "
                f"Use 1 to {MAX_NAME_CHARACTERS} letters, digits and _-.:/ signs."
            )
        check_schema(tool.parameters, f"The schema of the tool {tool.name}")
    for name, count in Counter(tool.name for tool in tools).items():
        if count > 1:
            raise InputError(f"{count} tools are called {name}. Rename all but one.")
