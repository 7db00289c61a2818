"""Words what pydantic has found wrong with a request as one error, which names the field."""

from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any

from localmla.server.errors import ApiError


def explain(problems: Sequence[Mapping[str, Any]], document: Any) -> ApiError:
    """A union reports a problem for each of its forms. The deepest is of the one that was meant."""

    def nearness(problem: Mapping[str, Any]) -> tuple[int, bool]:
        wants_text = problem["type"] in ("literal_error", "string_type")
        return len(_path(problem, document)), wants_text == isinstance(problem["input"], str)

    problem = max(problems, key=nearness)
    place = ".".join(_path(problem, document))[:200]
    details = problem.get("ctx", {})
    reason, field = "", place.partition(".")[0]
    match problem["type"]:
        case "missing":
            reason = f"`{field}` {'is missing' if place == field else 'lacks a field'}"
            message = f"{place} is required."
        case "union_tag_invalid":
            message = (
                f"{place} is of the kind {details['tag'][:40]!r}, which is not supported. "
                f"Choose from {details['expected_tags']}."
            )
        case "union_tag_not_found":
            message = f"{place} needs a {details['discriminator']}."
        case "value_error":
            message = f"{place}: {details['error']}" if place else str(details["error"])
        case "model_type" | "model_attributes_type" | "dict_type":
            message = f"{place}: Input should be an object."
        case _:
            message = f"{place}: {problem['msg']}."
            reason = f"its field `{field}` is not valid ({problem['type'].replace('_', ' ')})"
    return ApiError(400, message, param=place or None, reason=reason)


def _path(problem: Mapping[str, Any], document: Any) -> list[str]:
    """The steps that lead through the document, without pydantic's names for a union's forms."""
    path, steps = [], list(problem["loc"][1:])
    missing = [steps.pop()] if problem["type"] == "missing" and steps else []
    for step, following in zip_longest(steps, steps[1:]):
        if isinstance(document, dict):
            leads_on = step in document and not _is_tag(step, following, document, problem["input"])
        else:
            leads_on = isinstance(document, list) and isinstance(step, int)
        if leads_on:
            path.append(str(step))
            document = document[step]
    return path + missing


def _is_tag(step: object, following: object, holder: dict[str, Any], culprit: object) -> bool:
    """A form is named by its `type`, which is often a key too: {"type": "text", "text": ...}."""
    if step != holder.get("type"):
        return False
    if following is None:
        return isinstance(culprit, dict) and culprit.get("type") == step
    return following in holder
