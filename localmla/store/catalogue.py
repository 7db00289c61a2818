"""The models that have a short name: ours, and those in the user's own `models.toml`."""

import functools
import re
from dataclasses import dataclass
from pathlib import Path

from localmla.errors import InputError
from localmla.files import home
from localmla.toml_file import Table, known_keys, read_optional_toml, tables_by_model

_WORD = r"(?!.*(?:--|\.\.))\w[\w.-]{0,95}"
SHORT_NAME = re.compile(_WORD, re.ASCII)
REPOSITORY = re.compile(f"{_WORD}/{_WORD}", re.ASCII)

_FILE_NAME = "models.toml"
_REPOSITORIES = ("repository", "ready_quantized")
_SIZES = ("download_gb", "installed_gb", "ready_gb")
_NUMBER = re.compile(r"\s*\d{1,6}(\.\d+)?\s*", re.ASCII)  # it may be in quotes


@dataclass(frozen=True)
class Listing:
    """A size of 0 is not known."""

    name: str
    repository: str
    description: str = ""
    download_gb: float = 0
    installed_gb: float = 0
    ready_quantized: str | None = None  # a repository that is the smaller download
    ready_gb: float = 0


def catalogue() -> dict[str, Listing]:
    return _read(Path(__file__).with_name(_FILE_NAME)) | _read(home() / _FILE_NAME)


def listing_of(repository: str) -> Listing | None:
    wanted = repository.lower()
    return next((item for item in catalogue().values() if item.repository.lower() == wanted), None)


@functools.cache
def _read(file: Path) -> dict[str, Listing]:
    listings: dict[str, Listing] = {}
    for name, table in tables_by_model(read_optional_toml(file), file):
        if not SHORT_NAME.fullmatch(name):
            raise InputError(
                f"In {file}, {name[:100]!r} cannot be a model's name. Use letters, digits, dots "
                "and single hyphens."
            )
        if name.lower() in listings:
            raise InputError(f"In {file}, {name} stands twice, in two spellings. Remove one.")
        listings[name.lower()] = _listing(name.lower(), table, f"In [{name}] of {file}, the")
    return listings


def _listing(name: str, table: Table, the: str) -> Listing:
    fields = known_keys(table, (*_REPOSITORIES, "description", *_SIZES), the)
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
        else:
            wanted, usable = "text in quotes", isinstance(value, str)
        if not usable:
            raise InputError(f"{the} {key} is {repr(value)[:100]}. Give {wanted}.")
    if ("ready_quantized" in fields) != ("ready_gb" in fields):
        raise InputError(f"{the} keys ready_quantized and ready_gb go together. Give both.")
    return Listing(name, **fields)
