"""What stands in for a flag that is left out: a variable, or else a line of `config.toml`.

A mistake is kept as the value of the key that it is about. It stops a command only when that
command asks for the key and nothing overrides it.
"""

import contextlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from localmla.chat.request import NO_LIMIT
from localmla.engine.options import Options
from localmla.engine.request import check_whole
from localmla.errors import InputError, LocalmlaError
from localmla.files import home
from localmla.platform import gpu
from localmla.quant.recipe import SCHEMES
from localmla.reporting import Reporter
from localmla.sizes import parse_context, parse_seconds
from localmla.spelling import choose, nearest, suggestion
from localmla.store.apps.held import Held
from localmla.store.home import Slot
from localmla.store.names import Resolved, resolve
from localmla.store.runnable import model_path
from localmla.toml_file import Table, may_hold, read_optional_toml, tables_by_model

ENGINE_KEYS = ("device", "threads", "vram", "ram", "context", "kv_cache", "speculate")
SAMPLING_KEYS = ("temperature", "top_p", "top_k", "min_p")
MODEL_KEYS = (*ENGINE_KEYS, *SAMPLING_KEYS, "max_tokens", "system")
SERVER_KEYS = ("host", "port", "api_key", "idle_unload")
KEYS = (*MODEL_KEYS, *SERVER_KEYS)
NO_SAMPLING_FLAGS = dict.fromkeys(SAMPLING_KEYS)  # for a command that takes those from here alone
_WHOLE = ("threads", "top_k", "max_tokens", "port")
_FRACTIONAL = ("temperature", "top_p", "min_p")
_FREE_TEXT = ("system", "host", "api_key")
_LAST_PORT = 65535


class Override(NamedTuple):
    model: Resolved
    values: Table


@dataclass(frozen=True)
class Settings:
    """In each of the tables, a value that is wrong is an `InputError`."""

    defaults: Table
    overrides: list[Override]  # the more exact, the later
    variables: Table

    @classmethod
    def read(cls, reporter: Reporter) -> "Settings":
        variables = {
            key: _value(key, text, f"In {variable_of(key)},")
            for key in KEYS
            if (text := os.environ.get(variable_of(key)))
        }
        return cls(*_read_file(config_file(), reporter), variables)

    def values(self, model: str | Path | Held | None = None, /, **flags: Any) -> Table:
        """For the keys of these flags alone, of which those that are None were not given.

        What nobody has set is left out.
        """
        values = self._winners(model, flags)
        for value in values.values():
            if isinstance(value, InputError):
                raise InputError(str(value))
        return values

    def options(self, model: str | Path | Held | None = None, /, **flags: Any) -> Options:
        if flags.get("vram") is None and _has_no_use_for_vram(self._winners(model, flags)):
            flags.pop("vram", None)
        values = self.values(model, **flags)
        engine, sampling = (
            {key: values[key] for key in keys if key in values}
            for keys in (ENGINE_KEYS, SAMPLING_KEYS)
        )
        return Options(**engine, sampling=sampling)

    def mistakes(self) -> list[str]:
        """All of them, whichever command they would stop."""
        tables = [self.defaults, *(each.values for each in self.overrides), self.variables]
        values = (value for table in tables for value in table.values())
        return list(dict.fromkeys(str(each) for each in values if isinstance(each, InputError)))

    def _winners(self, model: str | Path | Held | None, flags: Table) -> Table:
        values = dict(self.defaults)
        if model is not None and self.overrides:
            named = model if isinstance(model, Held) else resolve(model)
            for override in self.overrides:
                if _covers(override.model, named):
                    values |= override.values
        values |= self.variables | given(flags)
        return {key: value for key, value in values.items() if key in flags}


def config_file() -> Path:
    return home() / "config.toml"


def variable_of(key: str) -> str:
    return f"LOCALMLA_{key.upper()}"


def given(flags: Mapping[str, Any]) -> Table:
    return {key: value for key, value in flags.items() if value is not None}


def _has_no_use_for_vram(values: Table) -> bool:
    """A size can be planned for with no card. A share of the card cannot."""
    vram = values.get("vram")
    is_share = isinstance(vram, str) and "%" in vram
    is_on_cpu = str(values.get("device")).strip().lower() == "cpu"
    return is_on_cpu or (is_share and gpu.video_memory() is None)


def _read_file(file: Path, reporter: Reporter) -> tuple[Table, list[Override]]:
    try:
        table = read_optional_toml(file)
    except InputError as error:
        return _doubtful(file, error, reporter), []
    defaults = _values(table, (*KEYS, "models"), f"In {file},", reporter)
    try:
        tables = _model_tables(defaults.pop("models", {}), file)
    except InputError as error:
        return defaults | _doubtful(file, error, reporter), []
    overrides = []
    for name, table in tables:
        place = f"In [models.{name[:200]}] of {file},"
        values = _values(table, KEYS, place, reporter)
        for key in values.keys() & SERVER_KEYS:
            del values[key]
            defaults[key] = InputError(f"{place} {key} is for no one model. Move it to the top.")
        if model := _model_named(name, place, reporter):
            overrides.append(Override(model, values))
    overrides.sort(key=lambda each: not isinstance(each.model, Slot) or bool(each.model.scheme))
    return defaults, overrides


def _doubtful(file: Path, error: InputError, reporter: Reporter) -> Table:
    """A file that cannot be understood is a mistake in each key that it may set."""
    if not (keys := [key for key in KEYS if may_hold(file, key)]):
        reporter.notice(str(error))
    return dict.fromkeys(keys, error)


def _values(table: Table, keys: tuple[str, ...], place: str, reporter: Reporter) -> Table:
    """A mistyped key is a mistake in the key that is nearest to it."""
    values: Table = {}
    for spelling, written in table.items():
        try:
            key = choose(spelling.replace("-", "_"), keys, f"{place} the key")
            value = written if key == "models" else _value(key, written, place)
        except InputError as error:
            key, value = nearest(spelling.replace("-", "_").strip(), keys), error
        if not key:
            reporter.notice(str(value))
        elif key not in values or isinstance(value, InputError):
            values[key] = value
        elif not isinstance(values[key], InputError):
            values[key] = InputError(f"{place} {key} stands twice, in two spellings. Remove one.")
    return values


def _model_tables(models: Any, file: Path) -> list[tuple[str, Table]]:
    if isinstance(models, InputError):
        raise models
    if not isinstance(models, dict):
        raise InputError(f"In {file}, models is no table. Start each with [models.NAME].")
    return tables_by_model(models, file)


def _model_named(name: str, place: str, reporter: Reporter) -> Resolved | None:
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
    if model.names_gguf:
        return ""
    return suggestion(model.scheme, known, 0)


def _covers(wanted: Resolved, model: Resolved) -> bool:
    """Two of Ollama's models may share a file, so a name of theirs covers only its own."""
    if isinstance(wanted, Held) and isinstance(model, Held):
        return (wanted.app, wanted.names) == (model.app, model.names)
    if isinstance(wanted, Slot) and isinstance(model, Slot):
        if wanted.root != model.root or not (wanted.scheme or wanted.file):
            return wanted.root == model.root
    elif isinstance(wanted, Slot) and not (wanted.scheme or wanted.file):
        return any(_place(each) == _place(model) for each in wanted.schemes())
    return _place(wanted) == _place(model)


def _place(model: Resolved) -> Path:
    if isinstance(model, Slot):
        model = found.folder if (found := model.find()) else model.folder / (model.file or "")
    path = model.path if isinstance(model, Held) else model
    with contextlib.suppress(LocalmlaError):  # whoever opens the model reports it
        path = model_path(path)
    return path.resolve()


def _value(key: str, written: Any, place: str) -> Any:
    """Checked as its flag would be, or else the mistake. A number may be in quotes."""
    try:
        value = _typed(key, written)
        if key in ENGINE_KEYS:
            Options(**{key: value})
        elif key in SAMPLING_KEYS:
            Options(sampling={key: value})
        elif key == "max_tokens" and value != NO_LIMIT:
            check_whole(key, value, 1)
        elif key == "idle_unload":
            parse_seconds(value, key)
        elif key == "port" and not 0 <= value <= _LAST_PORT:
            raise InputError(f"port is {value}. Choose from 0 to {_LAST_PORT}.")
    except InputError as error:
        return InputError(f"{place} {error}")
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
