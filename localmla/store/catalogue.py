"""The models that have a short name: ours, and those in the user's own `models.toml`.

A mistake in the user's file stops only a command that is given the name that it is about.
"""

import functools
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from localmla.errors import InputError
from localmla.files import home
from localmla.toml_file import Table, known_keys, may_hold, read_optional_toml, tables_by_model

_WORD = r"(?!.*(?:--|\.\.))\w[\w.-]{0,95}"
SHORT_NAME = re.compile(_WORD, re.ASCII)
REPOSITORY = re.compile(f"{_WORD}/{_WORD}", re.ASCII)

_ALIAS = re.compile(f"{_WORD}(:{_WORD})?", re.ASCII)
_FILE_NAME = "models.toml"
_REPOSITORIES = ("repository", "ready_quantized")
_SIZES = ("download_gb", "installed_gb", "table_gb", "ready_gb")
_NUMBER = re.compile(r"\s*\d{1,6}(\.\d+)?\s*", re.ASCII)  # it may be in quotes


@dataclass(frozen=True)
class Listing:
    """A size of 0 is not known."""

    name: str
    repository: str
    description: str = ""
    download_gb: float = 0
    installed_gb: float = 0
    table_gb: float = 0  # of that, an n-gram table, which takes no memory
    ready_quantized: str | None = None  # a repository that is the smaller download
    ready_gb: float = 0
    aliases: tuple[str, ...] = ()  # its names in other apps, such as Ollama's `gpt-oss:20b`
    rank: int = 0  # from 1, the best, among the models that the app recommends


class _File(NamedTuple):
    path: Path
    entries: dict[str, Listing | InputError]
    error: InputError | None = None  # for which none of it can be read

    def mistake_about(self, name: str) -> InputError | None:
        if self.error and may_hold(self.path, name):
            return self.error
        return entry if isinstance(entry := self.entries.get(name), InputError) else None


def catalogue() -> dict[str, Listing]:
    """Without the names that the user's file has a mistake about."""
    users = _read(home() / _FILE_NAME)
    entries = _read(Path(__file__).with_name(_FILE_NAME)).entries | users.entries
    return {
        name: entry
        for name, entry in entries.items()
        if isinstance(entry, Listing) and not users.mistake_about(name)
    }


def listing_named(name: str) -> Listing | None:
    name = name.lower()
    if SHORT_NAME.fullmatch(name) and (mistake := _read(home() / _FILE_NAME).mistake_about(name)):
        raise InputError(str(mistake))
    return catalogue().get(name)


def catalogue_mistakes() -> list[str]:
    users = _read(home() / _FILE_NAME)
    found = (users.error, *users.entries.values())
    return [str(each) for each in found if isinstance(each, InputError)]


def listing_with_alias(name: str) -> Listing | None:
    """Of two that claim it, the user's own."""
    listings = reversed(catalogue().values())
    return next((item for item in listings if name.lower() in item.aliases), None)


def listing_of(repository: str) -> Listing | None:
    wanted = repository.lower()
    return next((item for item in catalogue().values() if item.repository.lower() == wanted), None)


@functools.cache
def _read(file: Path) -> _File:
    try:
        tables = tables_by_model(read_optional_toml(file), file)
    except InputError as error:
        return _File(file, {}, error)
    entries: dict[str, Listing | InputError] = {}
    for name, table in tables:
        try:
            if not SHORT_NAME.fullmatch(name):
                raise InputError(
                    f"In {file}, {name[:100]!r} cannot be a model's name. Use letters, digits, "
                    "dots and single hyphens."
                )
            if name.lower() in entries:
                raise InputError(f"In {file}, {name} stands twice, in two spellings. Remove one.")
            entries[name.lower()] = _listing(name.lower(), table, f"In [{name}] of {file}, the")
        except InputError as error:
            entries[name.lower()] = error
    return _File(file, entries)


def _listing(name: str, table: Table, the: str) -> Listing:
    fields = known_keys(table, (*_REPOSITORIES, "description", *_SIZES, "aliases", "rank"), the)
    if "repository" not in fields:
        raise InputError(f'{the} repository is missing. Add a line: repository = "org/name".')
    for key, value in fields.items():
        if key in _SIZES:
            wanted = "a number of GB, such as 9.5"
            fields[key] = size = float(value) if _NUMBER.fullmatch(str(value)) else 0
            usable = size > 0
        elif key in _REPOSITORIES:
            wanted = 'its "org/name" on the hub'
            usable = isinstance(value, str) and bool(REPOSITORY.fullmatch(value))
        elif key == "aliases":
            wanted, names = 'a list of names, such as ["mine:8b"]', _names(value)
            fields[key], usable = names, all(map(_ALIAS.fullmatch, names))
        elif key == "rank":
            wanted, usable = (
                "a whole number from 1",
                bool(re.fullmatch(r"[1-9]\d{0,5}", str(value))),
            )
            fields[key] = int(value) if usable else 0
        else:
            wanted, usable = "text in quotes", isinstance(value, str)
        if not usable:
            raise InputError(f"{the} {key} is {repr(value)[:100]}. Give {wanted}.")
    if ("ready_quantized" in fields) != ("ready_gb" in fields):
        raise InputError(f"{the} keys ready_quantized and ready_gb go together. Give both.")
    return Listing(name, **fields)


def _names(value: object) -> tuple[str, ...]:
    names = value if isinstance(value, list) else [value]
    return tuple(name.strip().lower() if isinstance(name, str) else "" for name in names)
