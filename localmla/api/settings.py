"""The keyword arguments of `chat`, `chat_many` and `complete`, and the request that they make."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from localmla.api.formats import Parse, read_format
from localmla.api.tools import read_tool_choice, read_tools
from localmla.chat.efforts import read_effort
from localmla.chat.request import NO_LIMIT, GenerationRequest, Snippet
from localmla.engine.request import Sampling, check_whole
from localmla.errors import InputError
from localmla.spelling import suggestion

if TYPE_CHECKING:
    from pydantic import BaseModel


class Settings(TypedDict, total=False):
    """Of any reply. None is the same as leaving one out."""

    max_tokens: int | None
    stop: str | Sequence[str] | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    logprobs: bool | int | None
    top_logprobs: int | None
    response_format: "Mapping[str, Any] | type[BaseModel] | None"
    regex: str | None
    grammar: str | None
    skip_special_tokens: bool | None
    return_routed_experts: bool | None


class ChatSettings(Settings, total=False):
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: Literal["auto", "none", "required"] | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    reasoning_effort: str | None
    reasoning_budget: int | None
    chat_template_kwargs: Mapping[str, Any] | None
    continue_final_message: bool | None


class CompletionSettings(Settings, total=False):
    score_prompt: bool | None
    suffix: str | None
    files: Mapping[str, str] | None


def read_settings(
    settings: Mapping[str, Any], kind: type[Settings]
) -> tuple[GenerationRequest, Parse | None]:
    """A request that lacks only its messages or its prompt, and how to read its answer."""
    known = kind.__annotations__
    if unknown := settings.keys() - known:
        raise InputError(
            f"{min(unknown)} is no setting here. {suggestion(min(unknown), known)}"
            f"They are {', '.join(known)}."
        )
    given = {name: value for name, value in settings.items() if value is not None}
    if (max_tokens := given.get("max_tokens")) not in (None, NO_LIMIT):
        check_whole("max_tokens", max_tokens, 0 if given.get("score_prompt") else 1)
    schema, parse = read_format(given.get("response_format"))
    request = GenerationRequest(
        max_tokens=max_tokens,
        stop=given.get("stop", ()),
        sampling={field.name: given.get(field.name) for field in dataclasses.fields(Sampling)},
        logit_bias=_bias(given.get("logit_bias", {})),
        logprobs=_alternatives(given),
        echo=bool(given.get("score_prompt")),
        schema=schema,
        regex=given.get("regex"),
        grammar=given.get("grammar"),
        suffix=given.get("suffix"),
        snippets=_snippets(given),
        hides_controls=bool(given.get("skip_special_tokens")),
        keep_routing=bool(given.get("return_routed_experts")),
        tools=read_tools(given.get("tools", ())),
        **read_tool_choice(given.get("tool_choice", "auto")),
        parallel_calls=bool(given.get("parallel_tool_calls", True)),
        effort=read_effort(given.get("reasoning_effort")),
        reasoning_budget=given.get("reasoning_budget"),
        variables=_variables(given.get("chat_template_kwargs", {})),
        continues=bool(given.get("continue_final_message")),
    )
    return request, parse


def _alternatives(given: Mapping[str, Any]) -> int | None:
    """OpenAI counts them in `top_logprobs` for a chat, and in `logprobs` for a completion."""
    wanted = given.get("logprobs", "top_logprobs" in given or bool(given.get("score_prompt")))
    if wanted is False:
        return None
    count: int = given.get("top_logprobs", 0 if wanted is True else wanted)
    check_whole("top_logprobs" if "top_logprobs" in given else "logprobs", count, 0)
    return count


def _bias(given: Any) -> dict[int, float]:
    """OpenAI's clients write the ids as text."""
    try:
        return {int(token): float(bias) for token, bias in given.items()}
    except (AttributeError, OverflowError, TypeError, ValueError):
        raise InputError("logit_bias takes token ids and numbers. Write {42: -100}.") from None


def _snippets(given: Mapping[str, Any]) -> list[Snippet]:
    files = given.get("files", {})
    pairs = list(files.items()) if isinstance(files, Mapping) else [(None, None)]
    if not all(isinstance(text, str) for pair in pairs for text in pair):
        raise InputError('files takes names and texts, like {"util.py": "def add(a, b): ..."}.')
    if pairs and "suffix" not in given:
        raise InputError('files help to fill a gap. Give a suffix too, if only "".')
    return [Snippet(*pair) for pair in files.items()]


def _variables(given: object) -> Mapping[str, Any]:
    if not (isinstance(given, Mapping) and all(isinstance(name, str) for name in given)):
        raise InputError('chat_template_kwargs takes names and values, like {"thinking": False}.')
    return given
