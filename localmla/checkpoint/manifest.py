"""`localmla.json`: the mark of a finished, quantized model, and what is known about it."""

import dataclasses
import functools
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast, get_args

from localmla.checkpoint.inventory import Entry
from localmla.checkpoint.settings import Settings
from localmla.errors import ModelError
from localmla.files import replace_file
from localmla.formats.format import ELEMENTS, Float, Format

MANIFEST = "localmla.json"
MODEL_CARD = "README.md"
FORMAT_VERSION = 4

_ANY_EXPERT = functools.partial(re.compile(r"(?<=\.experts\.)\d+").sub, "*")
_ANY_LAYER = functools.partial(re.compile(r"(?<=\.layers\.)\d+").sub, "*")
_FLOATS: tuple[str, ...] = get_args(Float)


@dataclass(frozen=True)
class InstalledGguf:
    """A GGUF model that was installed unchanged."""

    file: str  # its first part's path in the repository
    tags: list[str]  # that have meant it

    @property
    def name(self) -> str:
        """Of that part, beside the manifest."""
        return self.file.rpartition("/")[2]


@dataclass(frozen=True)
class Manifest:
    """The first release wrote no field after `sha256`."""

    format_version: int
    recipe: str  # the name that follows the colon in `model:int4`
    source: str | None  # the hub repository; a local folder's path is not recorded
    revision: str | None
    sha256: dict[str, str]  # by file name
    base: str | None = None  # the repository that went with an adapter or a GGUF file
    licence: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    kept_values: bool = False  # whether the source's own rounding stands in for the recipe's
    formats: dict[str, Format] = field(default_factory=dict)  # by name; `*` is any number
    bits_per_weight: float | None = None
    largest_errors: dict[str, float] = field(default_factory=dict)
    quality: dict[str, Any] | None = None
    gguf: InstalledGguf | None = None

    def format_of(self, entry: Entry) -> Format | None:
        in_layer = _ANY_EXPERT(entry.name)
        names = entry.name, in_layer, _ANY_LAYER(in_layer)
        return next((self.formats[name] for name in names if name in self.formats), None)

    def document(self) -> dict[str, Any]:
        formats = {name: _fields(format) for name, format in self.formats.items()}
        document = {**dataclasses.asdict(self), "formats": formats}
        return {key: value for key, value in document.items() if value or key != "gguf"}

    def write(self, folder: Path) -> None:
        replace_file(folder / MANIFEST, (json.dumps(self.document(), indent=2) + "\n").encode())


def format_table(formats: Mapping[Entry, Format]) -> dict[str, Format]:
    """One line serves all experts of a layer if they agree, and likewise all layers."""
    exact = {entry.name: format for entry, format in formats.items() if entry.role != "vector"}
    table: dict[str, Format] = {}
    for pattern, in_layers in _grouped(exact, lambda name: _ANY_LAYER(_ANY_EXPERT(name))).items():
        if len(set(in_layers.values())) == 1:
            table[pattern] = next(iter(in_layers.values()))
            continue
        for name, in_layer in _grouped(in_layers, _ANY_EXPERT).items():
            first, *others = set(in_layer.values())
            table.update(in_layer if others else {name: first})
    return table


def _grouped(
    formats: Mapping[str, Format], pattern_of: Callable[[str], str]
) -> dict[str, dict[str, Format]]:
    groups: dict[str, dict[str, Format]] = {}
    for name, format in formats.items():
        groups.setdefault(pattern_of(name), {})[name] = format
    return groups


def read_manifest(folder: Path) -> Manifest | None:
    if not (folder / MANIFEST).exists():
        return None
    settings = Settings.read(folder / MANIFEST)
    if (version := settings.whole("format_version")) > FORMAT_VERSION:
        raise ModelError(
            f"{folder} is stored in format {version}, and this localmla reads up to "
            f"{FORMAT_VERSION}. Upgrade localmla."
        )
    checksums, formats, errors = map(settings.section, ("sha256", "formats", "largest_errors"))
    if not all(re.fullmatch(r"[^./\\\0][^/\\\0]{0,200}", name) for name in checksums.values):
        settings.refuse("sha256", "the names of files beside it")
    return Manifest(
        format_version=version,
        recipe=str(settings.values.get("recipe")),
        source=_text(settings, "source"),
        revision=_text(settings, "revision"),
        sha256=dict(checksums.values),
        base=_text(settings, "base"),
        licence=_text(settings, "licence"),
        settings=dict(settings.section("settings").values),
        kept_values=settings.flag("kept_values"),
        formats={name: _format(formats.section(name)) for name in formats.values},
        bits_per_weight=settings.number("bits_per_weight", 0, zero=True) or None,
        largest_errors={name: errors.number(name, zero=True) for name in errors.values},
        quality=dict(settings.section("quality").values) or None,
        gguf=_gguf(settings.section("gguf"), checksums) if "gguf" in settings else None,
    )


def _gguf(settings: Settings, checksums: Settings) -> InstalledGguf:
    gguf = InstalledGguf(str(settings.values.get("file")), list(map(str, settings.items("tags"))))
    if gguf.name not in checksums.values:
        settings.refuse("file", "a file that has a checksum")
    return gguf


def record_quality(folder: Path, result: Mapping[str, Any]) -> None:
    """The latest result stands. A folder that localmla did not write is left alone."""
    if manifest := read_manifest(folder):
        dataclasses.replace(manifest, quality=dict(result)).write(folder)


def _text(settings: Settings, key: str) -> str | None:
    return str(settings.values[key]) if key in settings else None


def _fields(format: Format) -> dict[str, Any]:
    """`order_differs` is rare, and written only where it is true."""
    return {k: value for k, value in format._asdict().items() if value or k != "order_differs"}


def _format(settings: Settings) -> Format:
    return Format(
        settings.choice("element", tuple(ELEMENTS)),
        settings.whole("group", least=0),
        cast(Float, settings.choice("scale", _FLOATS)),
        settings.whole("band"),
        settings.flag("zeros"),
        settings.flag("ordered"),
        settings.flag("order_differs"),
    )
