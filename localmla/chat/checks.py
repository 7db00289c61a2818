"""Refuses a request that makes no sense or is past a limit, before any work is done on it."""

from collections import Counter
from collections.abc import Sequence

from localmla.chat.markups.base import MAX_NAME_CHARACTERS, is_name
from localmla.chat.messages import MAX_PROMPT_CHARACTERS
from localmla.chat.request import GenerationRequest, PromptTooLongError, Tool
from localmla.chat.schemas import check_nesting, check_schema
from localmla.engine.request import check_whole
from localmla.errors import InputError

MAX_TOOLS = 512
MAX_GIVEN_GRAMMAR_CHARACTERS = 2**16
_CHARACTERS_PER_TOKEN = 4


def check_request(request: GenerationRequest) -> None:
    if request.schema is not None:
        check_schema(request.schema, "The schema")
    if request.brings_grammar:
        _check_grammar(request)
    if request.suffix is not None:
        if not (isinstance(request.prompt, str) and isinstance(request.suffix, str)):
            raise InputError("A suffix is text, and goes with a prompt of text. Send both so.")
        if request.echo:
            raise InputError("A prompt with a suffix cannot be echoed. Drop one.")
    if request.prompt is not None:
        if request.messages or request.tools or request.must_call or request.continues:
            raise InputError("A raw prompt takes no messages and no tools. Send one or the other.")
        return
    if not request.messages:
        raise InputError("There are no messages. Send at least one.")
    if request.reasoning_budget is not None:
        check_whole("reasoning_budget", request.reasoning_budget, 0)
    check_nesting(request.variables, "A template's variable")
    _check_tools(request.tools)
    if request.forced_tool is not None and all(
        tool.name != request.forced_tool for tool in request.tools
    ):
        raise InputError(
            f"There is no tool {request.forced_tool[:200]!r} to call. Add it to the tools."
        )
    if request.must_call and not request.tools:
        raise InputError("A tool call is required, and there are no tools. Add some.")
    last = request.messages[-1]
    if request.continues and (last.role != "assistant" or last.calls):
        raise InputError("Only an assistant's text can be continued. End the messages with one.")
    if request.is_continued and (request.must_call or request.schema is not None):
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


def _check_grammar(request: GenerationRequest) -> None:
    given = [each for each in (request.regex, request.grammar, request.schema) if each is not None]
    if len(given) > 1:
        raise InputError("A reply follows one of a regex, a grammar and a schema. Send only one.")
    if not isinstance(text := given[0], str) or len(text) > MAX_GIVEN_GRAMMAR_CHARACTERS:
        raise InputError(
            f"A regex or a grammar is text, of at most {MAX_GIVEN_GRAMMAR_CHARACTERS} characters."
        )
    check_unicode(text)
    if request.offered_tools or (request.messages and request.is_continued):
        raise InputError(
            "A regex or a grammar holds for the whole answer, so it goes neither with tools nor "
            "with a continued message. Drop one."
        )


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
