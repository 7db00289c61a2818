"""A model in another app's folder."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from localmla.chat.presets import Presets
from localmla.store.gguf_tags import Tagged, tagged_models


class App(NamedTuple):
    key: str  # as in `ollama://qwen3:30b`
    title: str


@dataclass(frozen=True)
class Held:
    app: App
    names: tuple[str, ...]  # each says exactly which model it is, and the first is the app's own
    path: Path  # a GGUF file's first part, or a folder
    removal: str  # how the app removes it
    short_names: tuple[str, ...] = ()  # they count where no model has one of them as a full name
    hub_name: str = ""  # `org/name:tag`, if it came from the hub
    parts: tuple[Path, ...] = ()  # of a GGUF file
    presets: Presets = field(default_factory=Presets)
    unused: tuple[str, ...] = ()  # what the app has for it, and localmla does not use
    problem: str = ""  # for which it cannot run, as far as the app's own records tell

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def notice(self) -> str:
        unused = f" Not used: {', '.join(self.unused)}." if self.unused else ""
        return f"Using {self.name} from {self.app.title}, in place: {self.path}.{unused}"

    @property
    def notice_without_presets(self) -> str:
        """For a copy, a conversion or an export, which takes only the weights' file."""
        has_more = self.presets != Presets() or self.unused
        left = ", without its template, parameters and system prompt there" if has_more else ""
        return f"Taking {self.name} from {self.app.title}{left}."


def held_ggufs(
    app: App, repository: str, files: Mapping[str, Path], removal: str
) -> Iterator[tuple[Tagged, Held]]:
    """The models among the files of a hub repository, under the names that `pull` takes."""
    for model in tagged_models(files):
        present = next(files[part] for part in model.parts if part in files)
        parts = tuple(present.with_name(part.rpartition("/")[2]) for part in model.parts)
        name = f"{repository}:{model.tag}"
        names = name, *(f"{repository}/{part}" for part in model.parts)
        short = [f"{repository}:{tag}" for tag in model.loose_tags]
        short += [repository] * is_of_ggufs(repository)
        yield model, Held(app, names, parts[0], removal, tuple(short), name, parts)


def is_of_ggufs(repository: str) -> bool:
    """Any other may have safetensors too, which is what its bare name means."""
    return "gguf" in repository.lower()
