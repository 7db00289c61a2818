"""Reads the TOML files that people write: recipes, settings and their own catalogue."""

import tomllib
from collections.abc import Collection
from pathlib import Path
from typing import Any

from localmla.errors import InputError
from localmla.sizes import KIB
from localmla.spelling import choose
from localmla.text import decode_text

MAX_TOML_BYTES = 256 * KIB
_MOST_DOTS = 16  # in a model's name

Table = dict[str, Any]


def read_toml(file: Path) -> Table:
    with file.open("rb") as stream:
        data = stream.read(MAX_TOML_BYTES + 1)
    if len(data) > MAX_TOML_BYTES:
        raise InputError(f"{file} is over the limit of {MAX_TOML_BYTES // KIB} KiB. Shorten it.")
    text = decode_text(data, file)
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is not valid TOML: {error}. Mend it.") from None


def read_optional_toml(file: Path) -> Table:
    try:
        return read_toml(file)
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except OSError as error:
        raise InputError(f"{file} cannot be read: {error.strerror}. Mend or remove it.") from None


def may_hold(file: Path, word: str) -> bool:
    """Whether a file that could not be read as TOML may have this key or name in it."""
    try:
        with file.open("rb") as stream:
            data = stream.read(MAX_TOML_BYTES + 1)
    except OSError:
        return True
    letters = data.replace(b"\0", b"").replace(b"-", b"_").lower()  # of UTF-16 too
    return len(data) > MAX_TOML_BYTES or word.replace("-", "_").lower().encode() in letters


def known_keys(table: Table, keys: Collection[str], the: str) -> Table:
    """A key may be in any letter case, and have hyphens like a flag."""
    known = {choose(key.replace("-", "_"), keys, f"{the} key"): v for key, v in table.items()}
    if len(known) < len(table):
        raise InputError(f"{the} same key stands twice, in two spellings. Remove one.")
    return known


def tables_by_model(table: Table, file: Path, lead: str = "") -> list[tuple[str, Table]]:
    """To TOML, `[glm-4.7-flash]` is a table within `glm-4`. Here it is one name again."""
    found = []
    for key, value in table.items():
        name = lead + key
        if not isinstance(value, dict) or name.count(".") > _MOST_DOTS:
            raise InputError(f"In {file}, {name[:100]!r} is no model's table. Give it a [header].")
        inner = {key: item for key, item in value.items() if isinstance(item, dict)}
        values = {key: item for key, item in value.items() if key not in inner}
        if values or not inner:
            found.append((name, values))
        found += tables_by_model(inner, file, f"{name}.")
    return found
