"""What a request's `model` means. It is never a path to open or a repository to pull."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from localmla.errors import InputError, ModelError
from localmla.server.errors import ApiError
from localmla.store.home import Slot
from localmla.store.install import installed_folder
from localmla.store.names import parse_name, resolve


@dataclass(frozen=True)
class Model:
    name: str = field(compare=False)
    folder: Path
    created: int = field(compare=False)

    @classmethod
    def at(cls, name: str, folder: Path) -> "Model":
        return cls(name, folder.resolve(), int(folder.stat().st_mtime))

    @classmethod
    def named_by_owner(cls, text: str) -> "Model":
        """On the command line, where a folder may be named too."""
        folder, source = installed_folder(text), resolve(text)
        if isinstance(source, Slot):
            return cls.at((source.find() or source).name, folder)
        return cls.at(folder.resolve().name, folder)


class _Target:
    """A model that the command line names. It may be removed or replaced while the server runs."""

    def __init__(self, text: str) -> None:
        self.text, self._source = text, resolve(text)
        self.name = Model.named_by_owner(text).name
        self._first_folder = installed_folder(text).absolute()

    def current(self) -> Model | None:
        try:
            if isinstance(self._source, Slot):
                # Once the model is removed, its name could come to mean a folder of that name.
                is_same = resolve(self.text) == self._source
                with contextlib.suppress(InputError):  # a second scheme has made it ambiguous
                    return Model.named_by_owner(self.text) if is_same else None
            return Model.at(self.name, self._first_folder)
        except (ModelError, OSError):
            return None


class Names:
    """Every name is looked up afresh for each request."""

    def __init__(self, default: str | None, aliases: Sequence[tuple[str, str | None]]) -> None:
        self._default = _Target(default) if default is not None else None
        self._aliases: dict[str, _Target] = {}
        for name, text in aliases:
            target = _Target(text) if text else self._default
            assert target is not None
            self._aliases[name] = target

    @property
    def default(self) -> Model | None:
        return self._default.current() if self._default else None

    def listed(self) -> dict[str, Model]:
        """The default comes first, since many clients pick the first."""
        installed = [
            Model.at(one.name, one.folder) for slot in Slot.all() for one in slot.schemes()
        ]
        aliased = {name: target.current() for name, target in self._aliases.items()}
        exact = {name: model for name, model in aliased.items() if model and "*" not in name}
        listed: dict[str, Model] = {}
        for model in filter(None, [self.default, *installed, *aliased.values()]):
            listed.setdefault(model.name, model)
        return listed | exact

    def find(self, name: str) -> Model:
        wanted = name.strip().lower()
        if self._default and (not wanted or name == self._default.text):
            return self._model_of(self._default)
        listed = self.listed()
        if not wanted and len(set(listed.values())) == 1:
            return next(iter(listed.values()))
        for known, model in listed.items():
            if known.lower() == wanted:
                return model
        with contextlib.suppress(InputError):
            if slot := parse_name(wanted).find():
                return Model.at(slot.name, slot.folder)
        for pattern, target in self._aliases.items():
            if matches(wanted, pattern):
                return self._model_of(target)
        raise self._not_found(name if wanted else "")

    def _model_of(self, target: _Target) -> Model:
        if model := target.current():
            return model
        raise self._not_found(target.name)

    def _not_found(self, name: str) -> ApiError:
        listed = self.listed()
        choice = f"Choose from {', '.join(listed)}" if listed else "There are none yet"
        problem = f"The model {name!r} is not installed" if name else "No model is named"
        return ApiError(
            404 if name else 400,
            f"{problem}. {choice}. `localmla pull` installs a model, and `localmla serve --alias` "
            "gives one another name.",
            code="model_not_found",
            param="model",
        )


def parse_alias(text: str, has_default: bool) -> tuple[str, str | None]:
    name, equals, target = (part.strip() for part in text.partition("="))
    if not name or (not target and (equals or not has_default)):
        raise InputError(f"--alias is {text!r}. Write NAME=MODEL, or NAME if a MODEL is served.")
    return name, target or None


def matches(name: str, pattern: str) -> bool:
    """Brackets stand for themselves, as in `sonnet[1m]` and `http://[::1]`."""
    return fnmatchcase(name.lower(), pattern.lower().replace("[", "[[]"))
