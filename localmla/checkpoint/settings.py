"""Typed access to the JSON files of a model folder, with errors that name the file and key."""

import json
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any, NoReturn

from localmla.errors import ModelError

MAX_JSON_BYTES = 64 * 2**20  # the shard index of Kimi K2, the largest known, is 13 MB
MAX_SIZE = 2**24


class Settings:
    """A JSON object. A key that is null counts as absent; with no default, that is an error."""

    def __init__(self, values: Mapping[str, Any], origin: str) -> None:
        self.values = values
        self.origin = origin

    @classmethod
    def read(cls, path: Path, optional: bool = False) -> "Settings":
        if not path.is_file():
            if optional:
                return cls({}, path.name)
            raise ModelError(f"{path.parent} has no {path.name}. Name a whole model folder.")
        if path.stat().st_size > MAX_JSON_BYTES:
            raise ModelError(f"{path} is over the limit of {MAX_JSON_BYTES // 2**20} MiB.")
        try:
            values = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise ModelError(f"{path} is not valid JSON: {error}. Mend or replace it.") from None
        if not isinstance(values, dict):
            raise ModelError(f"{path} must hold a JSON object. Mend or replace it.")
        return cls(values, path.name)

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def over(self, defaults: Mapping[str, Any]) -> "Settings":
        return Settings({**defaults, **self.values}, self.origin)

    def without(self, keys: Container[str]) -> "Settings":
        return Settings({k: v for k, v in self.values.items() if k not in keys}, self.origin)

    def refuse(self, key: str, wanted: str) -> NoReturn:
        found = f"is {json.dumps(self.values[key])[:80]}" if key in self else "is missing"
        raise ModelError(f"{self.origin}: {key[:80]} {found}; localmla needs {wanted}.")

    def _get(self, key: str, default: Any) -> Any:
        return self.values[key] if key in self else default

    def whole(
        self, key: str, default: int | None = None, least: int = 1, most: int = MAX_SIZE
    ) -> int:
        value = self._get(key, default)
        if type(value) is not int or not least <= value <= most:
            self.refuse(key, f"a whole number from {least} to {most}")
        return value

    def number(self, key: str, default: float | None = None, zero: bool = False) -> float:
        value = self._get(key, default)
        if not _is_number(value) or value < 0 or (value == 0 and not zero):
            self.refuse(key, "a number of 0 or more" if zero else "a number above 0")
        return float(value)

    def numbers(self, key: str, count: int) -> tuple[float, ...]:
        values = self.items(key)
        if len(values) != count or not all(_is_number(value) and value > 0 for value in values):
            self.refuse(key, f"a list of {count} numbers above 0")
        return tuple(values)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self._get(key, default)
        if not isinstance(value, bool):
            self.refuse(key, "true or false")
        return value

    def choice(self, key: str, choices: tuple[str, ...], default: str | None = None) -> str:
        value = self._get(key, default)
        if not isinstance(value, str) or value.lower() not in choices:
            self.refuse(key, f"one of {', '.join(choices)}")
        return value.lower()

    def choices(self, key: str, choices: tuple[str, ...], layers: int) -> list[str]:
        """A list with one of `choices` for each layer."""
        values = self.items(key)
        if len(values) != layers or any(value not in choices for value in values):
            self.refuse(key, f"{' or '.join(map(json.dumps, choices))} for each of {layers} layers")
        return values

    def items(self, key: str) -> list[Any]:
        """A list; a lone value counts as a list of one."""
        value = self._get(key, [])
        return value if isinstance(value, list) else [value]

    def section(self, key: str) -> "Settings":
        value = self._get(key, {})
        if not isinstance(value, dict):
            self.refuse(key, "an object")
        return Settings(value, f"{self.origin}, in {key}")


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e30  # false for NaN too
