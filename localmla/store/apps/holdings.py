"""All that the other apps hold, by name. Only folders and small records are read for this."""

import collections
import itertools
import os
import re
from collections.abc import Sequence
from functools import cached_property

from localmla.errors import InputError
from localmla.spelling import choose
from localmla.store.addresses import is_address, without_address
from localmla.store.apps import hub_cache, llama_cpp, lm_studio, ollama
from localmla.store.apps.held import Held

VARIABLE = "LOCALMLA_APPS"
MAX_MODELS = 2000  # of each app

# Where several hold the same file of the same repository, the first one's is used.
_APPS = {app.APP.key: app.models for app in (hub_cache, llama_cpp, lm_studio, ollama)}
_QUALIFIED = re.compile(rf"({'|'.join(map(re.escape, _APPS))})://(.*)", re.IGNORECASE | re.DOTALL)


class Holdings:
    """Looks once, when it is first asked."""

    def __init__(self, apps: Sequence[str] = ()) -> None:
        self._apps = apps

    @cached_property
    def models(self) -> list[Held]:
        """Of two with one name in the folders of one app, the first. A file counts once."""
        found: dict[tuple[str, str], Held] = {}
        apps_by_path: dict[object, str] = {}
        for key in self._apps or _chosen_apps():
            for model in itertools.islice(_APPS[key](), MAX_MODELS):
                if apps_by_path.setdefault(model.path, key) == key:
                    found.setdefault((key, _key(model.hub_name or model.name)), model)
        return list(found.values())

    def named(self, text: str) -> list[Held]:
        """More than one, if the name is ambiguous."""
        app = None
        if qualified := _QUALIFIED.fullmatch(text):
            app, text = qualified[1].lower(), qualified[2]
        for index in self._indexes:
            found = [
                model
                for model in index.get(_key(text), ())
                if app in (None, model.app.key) and (model.hub_name or not is_address(text))
            ]
            if found:
                sources = {model.hub_name.lower() for model in found}
                return found[:1] if len(sources) == 1 and "" not in sources else found
        return []

    @cached_property
    def _indexes(self) -> list[dict[str, list[Held]]]:
        """By full name, and by short name."""
        full, short = (collections.defaultdict[str, list[Held]](list) for _ in range(2))
        for model in self.models:
            for index, names in (full, model.names), (short, model.short_names):
                for key in set(map(_key, names)):
                    index[key].append(model)
        return [full, short]


def is_qualified(text: str) -> bool:
    """Whether it names its app, as `ollama://qwen3:30b` does."""
    return bool(_QUALIFIED.fullmatch(text))


def spellings(model: Held) -> list[str]:
    """The app's own name for it, and then ones that are less likely to be taken."""
    return [model.name, *(f"{model.app.key}://{name}" for name in model.names)]


def _key(name: str) -> str:
    return without_address(name).lower()


def _chosen_apps() -> list[str]:
    words = os.environ.get(VARIABLE, "").replace(",", " ").split()
    try:
        chosen = [choose(word, [*_APPS, "none"], "the app") for word in words]
    except InputError as error:
        raise InputError(f"In {VARIABLE}, {error}") from None
    return [key for key in _APPS if key in chosen or not chosen]
