"""What a request's `model` means. It is never a path to open or a repository to pull."""

import contextlib
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path

from localmla.errors import InputError, LocalmlaError, ModelError
from localmla.retrieval.layout import RetrievalKind
from localmla.server.errors import ApiError
from localmla.store.addresses import without_address
from localmla.store.apps.held import Held
from localmla.store.apps.holdings import Holdings
from localmla.store.apps.survey import survey
from localmla.store.catalogue import listing_with_alias
from localmla.store.gguf_tags import stem_of
from localmla.store.home import Slot
from localmla.store.install import installed
from localmla.store.names import held_named, name_of, offered_models, parse_name, resolve
from localmla.store.runnable import Runnable, without_links

LATEST = ":latest"  # the tag that Ollama's clients give a name that has none
_KINDS = {None: "a chat model", "embedder": "an embedder", "reranker": "a reranker"}
_EXAMPLES = {
    "embedder": "sentence-transformers/all-MiniLM-L6-v2",
    "reranker": "cross-encoder/ms-marco-MiniLM-L6-v2",
}


@dataclass(frozen=True)
class Model:
    name: str = field(compare=False)
    source: Runnable
    created: int = field(compare=False)

    @cached_property
    def kind(self) -> RetrievalKind | None:
        """None for a chat model."""
        return self.source.retrieval_kind

    @classmethod
    def at(cls, name: str, source: Runnable) -> "Model":
        path, base = without_links(source.path), source.base and source.base.resolve()
        return cls(name, Runnable(path, base, source.held), int(path.stat().st_mtime))

    @classmethod
    def in_slot(cls, slot: Slot) -> "Model":
        """One that is damaged is listed too. Loading it tells what is wrong."""
        with contextlib.suppress(ModelError):
            if slot.gguf:
                return cls.at(slot.name, Runnable.at(slot.folder))
        return cls.at(slot.name, Runnable(slot.folder))

    @classmethod
    def named_by_owner(cls, text: str, base: Path | None = None) -> "Model":
        """On the command line, where a folder or a file may be named too."""
        model, source = installed(text).on_base(base), resolve(text)
        if isinstance(source, Slot):
            return cls.at((source.find() or source).name, model)
        if isinstance(source, Held):
            return cls.at(name_of(source) or source.name, model)
        return cls.at(source.resolve().name if source.is_dir() else stem_of(source.name), model)


class _Target:
    """A model that the command line names. It may be removed or replaced while the server runs."""

    def __init__(self, text: str, base: Path | None = None) -> None:
        self.text, self._source, self._base = text, resolve(text), base
        self.name = Model.named_by_owner(text, base).name
        first = installed(text).on_base(base)
        self._first = dataclasses.replace(first, path=first.path.absolute())

    def current(self) -> Model | None:
        try:
            if isinstance(self._source, Held):
                return self._held_now(self._source)
            if isinstance(self._source, Slot):
                # Once the model is removed, its name could come to mean a folder of that name.
                is_same = resolve(self.text) == self._source
                with contextlib.suppress(InputError):  # a second scheme has made it ambiguous
                    return Model.named_by_owner(self.text, self._base) if is_same else None
            return Model.at(self.name, self._first)
        except (LocalmlaError, OSError):
            return None

    def _held_now(self, first: Held) -> Model | None:
        """What that app has under that name, whatever else has come to have the name since."""
        for held in Holdings([first.app.key]).models:
            if held.names == first.names:
                return Model.at(self.name, Runnable.at(held).on_base(self._base))
        return None


class Names:
    """Every name is looked up afresh for each request."""

    def __init__(
        self,
        default: str | None,
        aliases: Sequence[tuple[str, str | None]],
        base: Path | None = None,
    ) -> None:
        """`base` is the default's."""
        self._default = _Target(default, base) if default is not None else None
        self._aliases: dict[str, _Target] = {}
        for name, text in aliases:
            target = _Target(text) if text else self._default
            assert target is not None
            self._aliases[name] = target

    @property
    def default(self) -> Model | None:
        return self._default.current() if self._default else None

    def listed(self) -> dict[str, Model]:
        """The default leads, since many clients pick the first. Those that cannot chat are last."""
        listed = self._own()
        taken = {name.lower() for name in listed}
        for name, held in offered_models().items():
            if name.lower() not in taken and not self._alias_for(name):
                with contextlib.suppress(LocalmlaError, OSError):
                    listed[name] = Model.at(name, Runnable.at(held))
        return dict(sorted(listed.items(), key=lambda item: item[1].kind is not None))

    def _own(self) -> dict[str, Model]:
        in_slots = [Model.in_slot(one) for slot in Slot.all() for one in slot.schemes()]
        aliased = {name: target.current() for name, target in self._aliases.items()}
        exact = {name: model for name, model in aliased.items() if model and "*" not in name}
        listed: dict[str, Model] = {}
        for model in filter(None, [self.default, *in_slots, *aliased.values()]):
            listed.setdefault(model.name, model)
        return listed | exact

    def find_for(self, kind: RetrievalKind | None, name: str) -> Model:
        """A model of this kind. With no name, that is the default or else the only one."""
        if not name.strip() and not (self._default and self._model_of(self._default).kind == kind):
            suitable = {model for model in self._own().values() if model.kind == kind}
            if len(suitable) == 1:
                return suitable.pop()
            raise self._not_found("", kind)
        if (model := self.find(name, kind)).kind != kind:
            problem = f"{model.name} is {_KINDS[model.kind]}, and this route needs {_KINDS[kind]}"
            raise ApiError(400, f"{problem}. {self._advice(kind)}", param="model", reason=problem)
        return model

    def find(self, name: str, kind: RetrievalKind | None = None) -> Model:
        """A model of any kind. If there is none, the error offers those of this `kind`."""
        wanted = name.strip().lower()
        if self._default and (not wanted or name == self._default.text):
            return self._model_of(self._default)
        if not wanted:
            return self.find_for(kind, "")
        listed, bare = self._own(), wanted.removesuffix(LATEST)
        is_exact = wanted in map(str.lower, listed)
        if bare not in ("", wanted) and not (is_exact or held_named(wanted)):
            wanted = bare
        for known, model in listed.items():
            if known.lower() == wanted:
                return model
        with contextlib.suppress(InputError):
            if slot := parse_name(without_address(wanted)).find():
                return Model.in_slot(slot)
        if target := self._alias_for(wanted):
            return self._model_of(target)
        if held := _held_model(wanted):
            return held
        listing = listing_with_alias(wanted)
        if listing and (slots := Slot(listing.repository).schemes()):
            return Model.in_slot(slots[0])
        raise self._not_found(name, kind)

    def _alias_for(self, name: str) -> _Target | None:
        return next((t for pattern, t in self._aliases.items() if matches(name, pattern)), None)

    def _model_of(self, target: _Target) -> Model:
        if model := target.current():
            return model
        raise self._not_found(target.name)

    def _advice(self, kind: RetrievalKind | None) -> str:
        names = [name for name, model in self.listed().items() if model.kind == kind]
        choice = f"Choose from {', '.join(names)}" if names else "There are none yet"
        pull = f"localmla pull {_EXAMPLES[kind]}" if kind else "localmla pull"
        return (
            f"{choice}. `{pull}` installs a model, and `localmla serve --alias` gives one another "
            "name."
        )

    def _not_found(self, name: str, kind: RetrievalKind | None = None) -> ApiError:
        problem = f"The model {name!r} is not installed" if name else "No model is named"
        return ApiError(
            404 if name else 400,
            f"{problem}. {self._advice(kind)}",
            code="model_not_found",
            param="model",
            reason="its model is not installed" if name else "it names no model",
        )


def _held_model(name: str) -> Model | None:
    """The name is only compared with those that a look into the apps' folders has found."""
    holdings = Holdings()
    if (held := held_named(name, holdings)) is None or (facts := survey(held)) is None:
        return None
    if facts.problem:
        raise ApiError(400, f"{held.name} cannot run. {facts.problem}", param="model")
    return Model.at(name_of(held, holdings) or held.name, Runnable.at(held))


def parse_alias(text: str, has_default: bool) -> tuple[str, str | None]:
    name, equals, target = (part.strip() for part in text.partition("="))
    if not name or (not target and (equals or not has_default)):
        raise InputError(f"--alias is {text!r}. Write NAME=MODEL, or NAME if a MODEL is served.")
    return name, target or None


def matches(name: str, pattern: str) -> bool:
    """Brackets stand for themselves, as in `sonnet[1m]` and `http://[::1]`."""
    return fnmatchcase(name.lower(), pattern.lower().replace("[", "[[]"))
