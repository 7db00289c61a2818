"""What a request's `model` means. It is never a path to open or a repository to pull."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from localmla.errors import InputError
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


class Names:
    def __init__(self, default: str | None, aliases: Sequence[tuple[str, str | None]]) -> None:
        self.default = Model.named_by_owner(default) if default is not None else None
        self._default_as_typed = default
        self._aliases: dict[str, Model] = {}
        for name, target in aliases:
            model = Model.named_by_owner(target) if target else self.default
            assert model is not None
            self._aliases[name] = model

    def listed(self) -> dict[str, Model]:
        """The default comes first, since many clients pick the first."""
        installed = [
            Model.at(one.name, one.folder) for slot in Slot.all() for one in slot.schemes()
        ]
        models = [*filter(None, [self.default]), *installed, *self._aliases.values()]
        exact = {name: model for name, model in self._aliases.items() if "*" not in name}
        listed: dict[str, Model] = {}
        for model in models:
            listed.setdefault(model.name, model)
        return listed | exact

    def find(self, name: str) -> Model:
        listed, wanted = self.listed(), name.strip().lower()
        if self.default and name == self._default_as_typed:
            return self.default
        if not wanted and (self.default or len(set(listed.values())) == 1):
            return next(iter(listed.values()))
        for known, model in listed.items():
            if known.lower() == wanted:
                return model
        with contextlib.suppress(InputError):
            if slot := parse_name(wanted).find():
                return Model.at(slot.name, slot.folder)
        for pattern, model in self._aliases.items():
            if matches(wanted, pattern):
                return model
        choice = f"Choose from {', '.join(listed)}" if listed else "There are none yet"
        problem = f"The model {name!r} is not installed" if wanted else "No model is named"
        raise ApiError(
            404 if wanted else 400,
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
