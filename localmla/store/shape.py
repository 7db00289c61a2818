"""A model's architecture and formats, from its config and headers. No weights are fetched."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from localmla.checkpoint.architecture import Architecture
from localmla.checkpoint.config import claimed_mtp_layers, parse_architecture
from localmla.checkpoint.gguf.base import base_config
from localmla.checkpoint.gguf.config import gguf_config
from localmla.checkpoint.gguf.shape import gguf_shape
from localmla.checkpoint.inventory import Entry, Inventory
from localmla.checkpoint.manifest import read_manifest
from localmla.checkpoint.settings import Settings
from localmla.checkpoint.shards import Stored, open_tensors
from localmla.errors import InputError
from localmla.files import disk_bytes, home
from localmla.formats.format import Format
from localmla.quant.job import Wanted
from localmla.quant.recipe import Recipe
from localmla.reporting import Reporter
from localmla.retrieval.layout import kind_among
from localmla.store.apps.held import Held
from localmla.store.bases import base_folder
from localmla.store.home import Slot
from localmla.store.install import folder_of, spelt_out
from localmla.store.making import Order
from localmla.store.names import Model, resolve
from localmla.store.origin import Origin
from localmla.store.ready_quantized import kept_formats
from localmla.store.runnable import NO_BASE, Runnable, no_chat_model


class Shape(NamedTuple):
    architecture: Architecture
    format_of: Callable[[Entry], Format]
    predicts: bool  # whether it has an MTP layer, or its config says so


class _Look(NamedTuple):
    origin: Origin
    headers: Callable[[], dict[str, Stored]]
    base: Path | None = None  # that a GGUF file was installed with


def shape_of(model: Model, recipe: Recipe, reporter: Reporter, base: Model | None = None) -> Shape:
    """The formats that a model has, or would have by a recipe."""
    lent = None if base is None else base_folder(base, reporter)
    source = resolve(model)
    if isinstance(source, Held):
        reporter.notice(source.notice)
    if isinstance(source, Slot) and (source.names_gguf or not recipe.scheme):
        source = folder_of(source) or source
    if isinstance(source, Slot):
        order = spelt_out(Order(source, Wanted(recipe)))
        source, recipe = order.source, order.wanted.recipe
    with _look_at(source, reporter) as look:
        if look.origin.kind == "gguf":
            return _of_gguf(look.origin, recipe, lent or look.base)
        if lent:
            raise InputError(NO_BASE)
        if kind := kind_among(look.origin.present, look.origin.fetch):
            raise no_chat_model(kind)
        return _of_folder(look, recipe)


def shape_on_disk(model: Runnable) -> Shape:
    """Of a chat model, as it would be loaded."""
    if not model.path.is_dir():
        return _of_gguf(Origin(model.path), Recipe(), model.base)
    return _of_folder(_Look(Origin(model.path), lambda: open_tensors(model.path)), Recipe())


def largest_file(model: Model) -> Path | None:
    """Of the model, or if that is not on this computer yet, of the installed models."""
    source = resolve(model)
    if isinstance(source, Slot):
        source = folder_of(source) or home() / "models"
    path = source.path if isinstance(source, Held) else source
    files = [file for file in (path, *path.rglob("*")) if file.is_file()]
    # A download that is under way leaves holes, which read as fast as RAM.
    whole = (file for file in files if disk_bytes([file.resolve()]) >= 0.9 * file.stat().st_size)
    return max(whole, key=lambda file: file.stat().st_size, default=None)


@contextlib.contextmanager
def _look_at(source: Path | Slot | Held, reporter: Reporter) -> Iterator[_Look]:
    if isinstance(source, Slot) and not source.names_gguf:
        if source.scheme and not folder_of(source):
            raise source.not_installed()
        source = next((each.folder for each in source.schemes()), source.kept_source()) or source
    if not isinstance(source, Slot):
        found = Runnable.at(source)
        yield _Look(Origin(found.path), lambda: open_tensors(found.path), found.base)
        return
    if not source.on_hub:
        raise source.not_installed()
    from localmla.store.snapshot import Snapshot
    from localmla.store.streaming import ShardStream

    with Snapshot.for_a_look(source, reporter) as there:
        yield _Look(there, lambda: ShardStream(there, there.weights(), True, reporter).headers)


def _of_gguf(origin: Origin, recipe: Recipe, base: Path | None) -> Shape:
    header = origin.gguf_header
    config = base_config(base, header) if base else None
    if recipe.scheme:
        return _by_recipe(config or gguf_config(header), recipe)
    return Shape(*gguf_shape(header, config))


def _of_folder(look: _Look, recipe: Recipe) -> Shape:
    config = Settings.read(look.origin.fetch("config.json"))
    architecture, usual, predicts = shape = _by_recipe(config, recipe)
    if manifest := None if recipe.scheme else read_manifest(look.origin.folder):
        return Shape(architecture, lambda e: manifest.format_of(e) or usual(e), predicts)
    if not (formats := kept_formats(look.origin, config, recipe, look.headers)):
        return shape
    has_mtp = Inventory(architecture).norms(len(architecture.layers))[0] in formats
    return Shape(architecture, lambda entry: formats.get(entry) or usual(entry), has_mtp)


def _by_recipe(config: Settings, recipe: Recipe) -> Shape:
    architecture = parse_architecture(config)
    return Shape(
        architecture,
        lambda entry: recipe.format(architecture, entry),
        claimed_mtp_layers(config) > 0,
    )
