"""LM Studio's models, which lie in `PUBLISHER/REPOSITORY/FILE.gguf`."""

import collections
import dataclasses
import re
from collections.abc import Iterator
from pathlib import Path

from localmla.files import expanded
from localmla.store.apps.held import App, Held, held_ggufs
from localmla.store.apps.reading import files_below, list_in, small_json, small_text, text_in
from localmla.store.gguf_tags import type_in

APP = App("lmstudio", "LM Studio")
_HOMES = ("~/.lmstudio", "~/.cache/lm-studio")
_REMOVAL = "Delete it in LM Studio, under My Models."


def models() -> Iterator[Held]:
    pointed = (small_text(expanded("~/.lmstudio-home-pointer")) or "").strip().strip('"')
    for home in dict.fromkeys(map(expanded, filter(None, (pointed, *_HOMES)))):
        # Earlier releases kept their settings with the desktop's.
        files = home / "settings.json", expanded("~/.config/LM Studio/settings.json")
        moved = (expanded(text_in(small_json(file), "downloadsFolder")) for file in files)
        for folder in dict.fromkeys((*filter(Path.is_absolute, moved), home / "models")):
            yield from _models_in(folder, _catalogue_keys(home))


def _models_in(folder: Path, catalogue_keys: dict[str, list[str]]) -> Iterator[Held]:
    repositories: dict[str, dict[str, Path]] = collections.defaultdict(dict)
    for name, path in files_below(folder, depth=4).items():
        if match := re.fullmatch(r"([^/]+/[^/]+)/(.+)", name):
            repositories[match[1]][match[2]] = path
    for repository, files in repositories.items():
        key = re.sub(r"[-_.]gguf$", "", repository.lower())
        keys = [key.partition("/")[2], *catalogue_keys.get(repository.lower(), ()), key]
        for model, held in held_ggufs(APP, repository, files, _REMOVAL):
            variant = model.tag.lower()
            types = {variant, type_in(model.file).lower().removeprefix("ud-")} - {""}
            yield dataclasses.replace(
                held,
                names=(*(f"{key}@{variant}" for key in keys), *held.names),
                short_names=(*keys, *(f"{k}@{t}" for k in keys for t in types), *held.short_names),
            )


def _catalogue_keys(home: Path) -> dict[str, list[str]]:
    """By repository. A model from LM Studio's catalogue goes by a key such as `qwen/qwen3-8b`."""
    keys: dict[str, list[str]] = collections.defaultdict(list)
    for name, path in files_below(home / "hub" / "models", depth=3).items():
        if match := re.fullmatch(r"([^/]+/[^/]+)/manifest\.json", name):
            for dependency in list_in(small_json(path), "dependencies"):
                for source in list_in(dependency, "sources"):
                    repository = f"{text_in(source, 'user')}/{text_in(source, 'repo')}"
                    keys[repository.lower()].append(match[1])
    return keys
