"""Which GGUF model of a hub repository is meant, or else which one to recommend."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from localmla.checkpoint.gguf.config import gguf_config
from localmla.checkpoint.gguf.file import join_parts, open_gguf
from localmla.checkpoint.gguf.header import Header, read_header
from localmla.checkpoint.shards import Span
from localmla.engine.options import Options
from localmla.engine.planning.budget import Budget
from localmla.errors import InputError, ModelError
from localmla.sizes import show_file_size
from localmla.spelling import suggestion
from localmla.store.fit import FROM_DISK, IN_VRAM, where_it_runs
from localmla.store.gguf_tags import LATEST, Tagged, has_part, tagged_models, with_tag
from localmla.store.home import Slot
from localmla.store.tables import table_bytes_in
from localmla.store.threads import DaemonPool

if TYPE_CHECKING:
    from localmla.store.hub import Repository

_MOST_BITS = 8  # more only costs memory and speed
_LEAST_BITS_FOR_SPEED = 4  # below it, fitting into VRAM is not worth the loss of quality
_MOST_NAMED = 40
_QUESTIONS_AT_ONCE = 16


class Choice(NamedTuple):
    model: Tagged
    size_bytes: int
    runs: str


class ChoiceNeededError(InputError):
    """The repository has several models, and none was named. `pull` shows them as a table."""

    def __init__(self, repository: str, choices: Sequence[Choice], best: Choice) -> None:
        self.repository, self.choices, self.best = repository, choices, best
        sizes = [f"{one.model.tag} ({show_file_size(one.size_bytes)})" for one in choices]
        super().__init__(
            f"{repository} has several GGUF models: {', '.join(sizes[:_MOST_NAMED])}. Name one. "
            f"The best for this machine is {repository}:{best.model.tag}."
        )


def choose_gguf(slot: Slot, hub: "Repository") -> Tagged:
    everything = tagged_models(hub.files, slot.file)
    if slot.file:
        meant = [model for model in everything if has_part(model.parts, slot.file)]
    elif slot.scheme and slot.scheme != LATEST:
        meant = with_tag(everything, slot.scheme)
    else:
        meant = everything
    if not meant:
        raise _not_there(slot, everything)
    if whole := [model for model in meant if hub.files.issuperset(model.parts)]:
        if len(meant) == 1:
            return whole[0]
        raise _choice_among(whole, hub)
    missing = next(part for part in meant[0].parts if part not in hub.files)
    raise ModelError(f"{hub.name} lacks the part {missing}. Choose another file or repository.")


def remote_header(model: Tagged, hub: "Repository") -> Header:
    """Of all its parts. Little more than their headers is downloaded."""
    cached = [hub.cached(part) for part in model.parts]
    if cached[0] and all(cached):
        return open_gguf(cached[0]).header

    def fill(part: str, offset: int, buffer: memoryview) -> None:
        buffer[:] = hub.read(Span(part, offset, offset + len(buffer)))

    def read(part: str) -> Header:
        size, title = hub.describe(part).size, f"{hub.name}/{part}"
        return read_header(functools.partial(fill, part), size, title, part.rpartition("/")[2])

    return join_parts([read(part) for part in model.parts])


def best_of(choices: Sequence[Choice]) -> Choice:
    """The largest that VRAM holds, or else the largest that memory does, or else the smallest."""
    useful = [one for one in choices if one.model.bits <= _MOST_BITS] or choices
    quick = [c for c in useful if c.runs == IN_VRAM and c.model.bits >= _LEAST_BITS_FOR_SPEED]
    if fitting := quick or [one for one in useful if one.runs != FROM_DISK]:
        return max(fitting, key=lambda one: one.size_bytes)
    return min(useful, key=lambda one: one.size_bytes)


def _choice_among(models: Sequence[Tagged], hub: "Repository") -> ChoiceNeededError:
    parts, budget = [part for model in models for part in model.parts], Budget.of(Options())
    with DaemonPool(_QUESTIONS_AT_ONCE) as pool:
        sizes = dict(zip(parts, (file.size for file in pool.map(hub.describe, parts)), strict=True))
    totals = sorted((sum(sizes[part] for part in model.parts), model) for model in models)
    choices = [Choice(model, size, where_it_runs(size, budget)) for size, model in totals]
    gguf_config(header := remote_header(best_of(choices).model, hub))  # or it cannot run
    if table_bytes_in(header):  # each type has a table of another size
        tables = (table_bytes_in(remote_header(one.model, hub)) for one in choices)
        choices = [
            one._replace(runs=where_it_runs(one.size_bytes, budget, table))
            for one, table in zip(choices, tables, strict=True)
        ]
    return ChoiceNeededError(hub.name, choices, best_of(choices))


def _not_there(slot: Slot, models: Sequence[Tagged]) -> ModelError:
    if not models:
        return ModelError(
            f"{slot.repository} has no GGUF model. Name it alone, or name a repository of its GGUF "
            "files, which usually ends in -GGUF."
        )
    tags, wanted = [model.tag for model in models], slot.file or (slot.scheme or "").upper()
    return ModelError(
        f"{slot.repository} has no {wanted}. {suggestion(wanted, tags)}Name one as "
        f"{slot.repository}:TYPE, from: {', '.join(tags[:_MOST_NAMED])}."
    )
