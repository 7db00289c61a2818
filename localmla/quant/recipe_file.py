"""A recipe from what a user types: flags, and a TOML file."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from localmla.checkpoint.families import MAX_LAYERS
from localmla.errors import InputError
from localmla.formats.format import GROUP_SIZES
from localmla.quant.recipe import DEFAULT_SCHEME, ROLES, RULE_SCHEMES, SCHEMES, Recipe, Rule
from localmla.spelling import choose
from localmla.toml_file import known_keys, read_toml

MAX_RULES = 1024
_LAYERS = re.compile(r"(-?\d{1,3})|(\d{1,3})\s*-\s*(\d{1,3})", re.ASCII)


def make_recipe(
    scheme: str | None = None, group_size: int | None = None, file: Path | None = None
) -> Recipe:
    """The flags win over the top of the file."""
    flags = {"scheme": scheme, "group_size": group_size}
    given = {key: value for key, value in flags.items() if value is not None}
    if file is None:
        return Recipe(*_scheme(given, SCHEMES, "The"))
    table = _table(read_toml(file), ("scheme", "group_size", "rule"), f"In {file}, the")
    rules = _list(table.get("rule", []))
    if len(rules) > MAX_RULES:
        raise InputError(f"{file} has over {MAX_RULES} rules. Let a rule name several layers.")
    if not table:
        raise InputError(f'{file} sets nothing. Start it with a line such as scheme = "int4".')
    if scheme and choose(scheme, SCHEMES, "The scheme") != DEFAULT_SCHEME:
        table.pop("group_size", None)  # it went with the scheme that the flag replaces
    title = "-".join(re.findall(r"[a-z0-9]+", file.stem.lower()))[:40]
    return Recipe(
        *_scheme({**table, **given}, SCHEMES, f"In {file}, the"),
        tuple(_rule(rule, f"In rule {n} of {file}, the") for n, rule in enumerate(rules, 1)),
        "custom" if title in ("", *SCHEMES) else title,
    )


def _table(table: Any, keys: tuple[str, ...], the: str) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise InputError(f"{the} rule is no table. Start each rule with a line [[rule]].")
    return known_keys(table, keys, the)


def _rule(fields: Any, the: str) -> Rule:
    table = _table(fields, ("scheme", "group_size", "roles", "layers", "tensors"), the)
    scheme, group_size = _scheme(table, RULE_SCHEMES, the)
    if scheme is None:
        raise InputError(f'{the} scheme is missing. Add a line such as scheme = "int8".')
    if empty := [key for key, value in table.items() if value == []]:
        raise InputError(f"{the} list of {empty[0]} is empty. Fill it or remove it.")
    roles, layers, tensors = (
        [part.strip() for item in _list(table.get(key, [])) for part in str(item).split(",")]
        for key in ("roles", "layers", "tensors")
    )
    return Rule(
        scheme,
        group_size,
        tuple(choose(role, ROLES, f"{the} role") for role in roles),
        tuple(sorted({layer for text in layers for layer in _layers(text, the)})),
        tuple(tensor.lower() for tensor in tensors),
    )


def _scheme(
    table: Mapping[str, Any], schemes: tuple[str, ...], the: str
) -> tuple[str | None, int | None]:
    scheme = choose(str(table["scheme"]), schemes, f"{the} scheme") if "scheme" in table else None
    if "group_size" not in table:
        return scheme, None
    size = int(choose(str(table["group_size"]), list(map(str, GROUP_SIZES)), f"{the} group size"))
    if scheme not in (None, "int4", "int8"):
        raise InputError(f"{the} scheme {scheme} takes no group size. Leave it out.")
    return scheme or DEFAULT_SCHEME, size


def _layers(text: str, the: str) -> range:
    if match := _LAYERS.fullmatch(text):
        first, last = int(match[1] or match[2]), int(match[1] or match[3])
        if -MAX_LAYERS <= first <= last < MAX_LAYERS:
            return range(first, last + 1)
    raise InputError(
        f'{the} layer {text[:100]!r} is not usable. Write layers like [0, "4-7", -1], where -1 is '
        "the last."
    )


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
