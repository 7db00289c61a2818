"""Checks a finished value against a normal schema, with jsonschema and in bounded time."""

import functools
import json
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from fractions import Fraction
from typing import TYPE_CHECKING, Any

from localmla.chat.constraints.normal import NormalSchema, Part
from localmla.chat.constraints.patterns import compile_pattern
from localmla.chat.schemas import containers

if TYPE_CHECKING:  # jsonschema is slow to import, and most replies have no schema
    from jsonschema import ValidationError

MAX_CHECK_S = 2.0
# Those that jsonschema checks with no optional package. Any other format only describes a string.
_FORMATS = ("date", "email", "ipv4", "ipv6", "uuid")
_Errors = Iterator["ValidationError"]
_deadline_s: ContextVar[float] = ContextVar("deadline_s")  # jsonschema passes no state of ours


class Checker:
    """All the checks of one checker share `MAX_CHECK_S` of its thread's CPU time."""

    def __init__(self, schema: NormalSchema) -> None:
        from jsonschema import FormatChecker

        self._deadline_s = time.thread_time() + MAX_CHECK_S
        parts = (part for _, part in containers(schema.root) if isinstance(part, dict))
        has_patterns = any("patternProperties" in part for part in parts)
        kind = _validator_class(has_patterns)
        self._validator = kind(schema.root, format_checker=FormatChecker(_FORMATS))

    @property
    def is_out_of_time(self) -> bool:
        return time.thread_time() > self._deadline_s

    def problem(self, value: Any) -> str | None:
        """What is wrong with the value, and at which field."""
        from jsonschema.exceptions import best_match

        _deadline_s.set(self._deadline_s)
        errors: list[ValidationError] = []
        try:
            errors.extend(self._validator.iter_errors(value))
        except (TimeoutError, RecursionError):
            if not errors:
                return "$ is too much work to check"
        error = best_match(errors)
        return None if error is None else f"{error.json_path[:200]}: {_shortened(error.message)}"

    def admits(self, part: Part, value: Any) -> bool:
        """Raises TimeoutError once the time is spent."""
        _deadline_s.set(self._deadline_s)
        try:
            return bool(self._validator.evolve(schema=part).is_valid(value))
        except RecursionError:
            raise TimeoutError from None

    def finds(self, pattern: str, text: str) -> bool:
        """Raises TimeoutError once the time is spent."""
        _deadline_s.set(self._deadline_s)
        return _finds(pattern, text)


def _error(message: str, path: Iterable[str] = ()) -> "ValidationError":
    from jsonschema import ValidationError

    return ValidationError(message, path=path)


def _time_left_s() -> float:
    if (left_s := _deadline_s.get() - time.thread_time()) <= 0:
        raise TimeoutError
    return left_s


def _finds(pattern: str, text: str) -> bool:
    if (compiled := compile_pattern(pattern)) is None:
        return True  # only llguidance reads this one, and has enforced it
    return compiled.search(text, timeout=_time_left_s(), concurrent=True) is not None


# jsonschema's own versions of the next three search with `re`, which cannot be interrupted.
def _pattern(_: Any, pattern: str, value: Any, __: Any) -> _Errors:
    try:
        if isinstance(value, str) and not _finds(pattern, value):
            yield _error(f"{value!r} does not match {pattern!r}")
    except TimeoutError:
        yield _error(f"{value!r} takes too long to match with {pattern!r}")


def _pattern_properties(validator: Any, parts: dict[str, Part], value: Any, _: Any) -> _Errors:
    for key in value if isinstance(value, dict) else ():
        for pattern, part in parts.items():
            if _finds(pattern, key):
                yield from validator.descend(value[key], part, path=key)


def _additional_properties(validator: Any, part: Part, value: Any, schema: Any) -> _Errors:
    for key in value if isinstance(value, dict) else ():
        patterns = schema.get("patternProperties", ())
        if key in schema.get("properties", ()) or any(_finds(each, key) for each in patterns):
            continue
        if part is False:
            yield _error("there is no such property", path=[key])
        else:
            yield from validator.descend(value[key], part, path=key)


def _multiple_of(_: Any, step: float, value: Any, __: Any) -> _Errors:
    """In decimal: as floats, 0.3 is no multiple of 0.1."""
    if type(value) in (int, float) and (
        abs(value) == float("inf") or Fraction(str(value)) % Fraction(str(step))
    ):
        yield _error(f"{value!r} is not a multiple of {step}")


def _unique_items(_: Any, is_unique: bool, value: Any, __: Any) -> _Errors:
    """jsonschema compares each pair of objects, which takes minutes for a long array."""
    if is_unique and isinstance(value, list):
        counts = Counter(json.dumps(item, sort_keys=True, ensure_ascii=False) for item in value)
        for item, count in counts.most_common(1):
            if count > 1:
                yield _error(f"{item} occurs {count} times, and items must be unique")


def _timed(check: Callable[..., Any]) -> Callable[..., Any]:
    """References and unions can make a small schema take exponential time."""

    def run(*arguments: Any) -> Any:
        if check is not _pattern:  # which reports it with the field's name
            _time_left_s()
        return check(*arguments)

    return run


def _shortened(message: str) -> str:
    """jsonschema's messages start with the value, however long, and end with the rule."""
    return message if len(message) <= 300 else f"{message[:150]} ... {message[-150:]}"


@functools.cache
def _validator_class(has_patterns: bool) -> Any:
    from jsonschema import Draft202012Validator, validators

    keywords = {
        **Draft202012Validator.VALIDATORS,
        "pattern": _pattern,
        "patternProperties": _pattern_properties,
        "additionalProperties": _additional_properties,
        "multipleOf": _multiple_of,
        "uniqueItems": _unique_items,
    }
    if has_patterns:  # `unevaluatedProperties` also searches with `re`, for each of them
        keywords["unevaluatedProperties"] = lambda *_: ()
    timed = {keyword: _timed(check) for keyword, check in keywords.items()}
    return validators.extend(Draft202012Validator, timed)
