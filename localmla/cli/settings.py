"""What stands in for a flag that is left out: a variable, or else a line of `config.toml`."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from localmla.engine.options import Options
from localmla.engine.request import Request
from localmla.errors import InputError, LocalmlaError
from localmla.files import home
from localmla.quant.recipe import SCHEMES
from localmla.reporting import Reporter
from localmla.sizes import parse_context, parse_seconds
from localmla.spelling import suggestion
from localmla.store.home import Slot
from localmla.store.names import resolve
from localmla.toml_file import Table, known_keys, read_optional_toml, tables_by_model

ENGINE_KEYS = ("device", "threads", "vram", "ram", "context", "kv_cache", "speculate")
SAMPLING_KEYS = ("temperature", "top_p", "top_k", "min_p")
MODEL_KEYS = (*ENGINE_KEYS, *SAMPLING_KEYS, "max_tokens", "system")
SERVER_KEYS = ("host", "port", "api_key", "idle_unload")
KEYS = (*MODEL_KEYS, *SERVER_KEYS)
_WHOLE = ("threads", "top_k", "max_tokens", "port")
_FRACTIONAL = ("temperature", "top_p", "min_p")
_FREE_TEXT = ("system", "host", "api_key")
_LAST_PORT = 65535


class Override(NamedTuple):
    model: Path | Slot
    values: Table


@dataclass(frozen=True)
class Settings:
    defaults: Table
    overrides: list[Override]  # the more exact, the later
    variables: Table

    @classmethod
    def read(cls, reporter: Reporter) -> "Settings":
        file = config_file()
        table = known_keys(read_optional_toml(file), (*KEYS, "models"), f"In {file}, the")
        models = table.pop("models", {})
        if not isinstance(models, dict):
            raise InputError(f"In {file}, models is no table. Start each with [models.NAME].")
        defaults = {key: _value(key, value, f"In {file},") for key, value in table.items()}
        variables = {
            key: _value(key, text, f"In {variable_of(key)},")
            for key in KEYS
            if (text := os.environ.get(variable_of(key)))
        }
        return cls(defaults, _overrides(models, file, reporter), variables)

    def values(self, model: str | Path | None = None, /, **flags: Any) -> Table:
        """A flag that is None was not given. What nobody has set is left out."""
        values = dict(self.defaults)
        if model is not None and self.overrides:
            named = resolve(model)
            for override in self.overrides:
                if _covers(override.model, named):
                    values |= override.values
        return values | self.variables | given(flags)

    def options(self, model: str | Path | None = None, /, **flags: Any) -> Options:
        values = self.values(model, **flags)
        engine, sampling = (
            {key: values[key] for key in keys if key in values}
            for keys in (ENGINE_KEYS, SAMPLING_KEYS)
        )
        return Options(**engine, sampling=sampling)


def config_file() -> Path:
    return home() / "config.toml"


def variable_of(key: str) -> str:
    return f"LOCALMLA_{key.upper()}"


def given(flags: Mapping[str, Any]) -> Table:
    return {key: value for key, value in flags.items() if value is not None}


def _overrides(models: Table, file: Path, reporter: Reporter) -> list[Override]:
    overrides = []
    for name, table in tables_by_model(models, file):
        place = f"In [models.{name[:200]}] of {file},"
        table = known_keys(table, KEYS, f"{place} the")
        if misplaced := table.keys() & SERVER_KEYS:
            raise InputError(f"{place} {min(misplaced)} is for no one model. Move it to the top.")
        values = {key: _value(key, value, place) for key, value in table.items()}
        if model := _model_named(name, place, reporter):
            overrides.append(Override(model, values))
    return sorted(overrides, key=lambda o: isinstance(o.model, Path) or bool(o.model.scheme))


def _model_named(name: str, place: str, reporter: Reporter) -> Path | Slot | None:
    """One that is not known is no error, or removing a model would stop all the others."""
    try:
        model = resolve(name)
    except LocalmlaError as error:
        reporter.notice(f"{place} nothing applies: {error}")
        return None
    if isinstance(model, Slot) and (hint := model.if_mistyped() or _if_scheme_mistyped(model)):
        reporter.notice(f"{place} that model is not installed. {hint.strip()}")
    return model


def _if_scheme_mistyped(model: Slot) -> str:
    known = [*SCHEMES, *(each.folder.name for each in model.schemes())]
    if not model.scheme or model.scheme in known or model.scheme.partition("-")[0] in SCHEMES:
        return ""
    return suggestion(model.scheme, known, 0)


def _covers(wanted: Path | Slot, model: Path | Slot) -> bool:
    if isinstance(model, Path):
        schemes = wanted.schemes() if isinstance(wanted, Slot) and not wanted.scheme else [wanted]
        return any(_folder(each) == model.resolve() for each in schemes)
    if isinstance(wanted, Slot) and not wanted.scheme:
        return wanted.root == model.root
    if isinstance(wanted, Slot) and wanted.root != model.root:
        return False
    return _folder(wanted) == _folder(model)


def _folder(model: Path | Slot) -> Path:
    return (model if isinstance(model, Path) else (model.find() or model).folder).resolve()


def _value(key: str, written: Any, place: str) -> Any:
    """Checked as its flag would be. A number may be in quotes."""
    try:
        value = _typed(key, written)
        if key in ENGINE_KEYS:
            Options(**{key: value})
        elif key in SAMPLING_KEYS:
            Options(sampling={key: value})
        elif key == "max_tokens":
            Request((), value)
        elif key == "idle_unload":
            parse_seconds(value, key)
        elif key == "port" and not 0 <= value <= _LAST_PORT:
            raise InputError(f"port is {value}. Choose from 0 to {_LAST_PORT}.")
    except InputError as error:
        raise InputError(f"{place} {error}") from None
    return value


def _typed(key: str, written: Any) -> Any:
    """The message never shows text, which may be a secret."""
    if key == "context":
        return parse_context(str(written))
    kind = int if key in _WHOLE else float if key in _FRACTIONAL else str
    wanted = {int: "a whole number", float: "a number", str: "text in quotes"}[kind]
    try:
        if isinstance(written, str) or (type(written) in (int, float) and key not in _FREE_TEXT):
            return kind(str(written))
    except ValueError:
        pass
    shown = "" if kind is str else f", not {repr(written)[:100]}"
    raise InputError(f"{key} must be {wanted}{shown}.")
