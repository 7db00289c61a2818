"""Which files of a model's folder, and of its exports, localmla wrote and may delete."""

import hashlib
import os
import re
from pathlib import Path

from localmla.checkpoint.manifest import MANIFEST
from localmla.files import DRAFT_SUFFIX, delete, home, plain_files, with_folder
from localmla.quant.staging import PARTIAL, listed_in, output_files, unfinished_work

SOURCE = "source"  # the folder of an original that was kept, and what follows its name's colon
_RETIRED = ".localmla-removing.json"  # the manifest of a model that is being removed
_FINGERPRINT = re.compile(r"[0-9a-f]{16}")


def model_files(folder: Path, manifest: str = MANIFEST) -> list[Path]:
    """Those that the manifest lists, and the manifest last."""
    files = plain_files(folder)
    if manifest not in files:
        return []
    names = listed_in(files[manifest]) - {manifest} | {MANIFEST + DRAFT_SUFFIX}
    return [*(files[name] for name in sorted(names) if name in files), files[manifest]]


def retire(folder: Path) -> None:
    """Half a model must not look whole, and yet its manifest must last to say what is ours."""
    (folder / MANIFEST).replace(folder / _RETIRED)


def remains_of(folder: Path) -> list[Path]:
    """What is ours of a model that is half made or half removed."""
    paths = [*unfinished_work(folder), *model_files(folder, _RETIRED)]
    return with_folder(folder, paths) if paths else []


def finish_removal(folder: Path) -> None:
    if paths := model_files(folder, _RETIRED):
        delete(with_folder(folder, paths))


def model_folders(parent: Path) -> list[Path]:
    """Those that are there, and those of which only hidden work is."""
    names = (path.name for path in parent.glob("*"))
    plain = {name[1:].rpartition(PARTIAL)[0] if name[0] == "." else name for name in names}
    return [parent / name for name in sorted(plain) if name and name[0] != "."]


def exports_of(model: Path) -> Path:
    """Where `serve --engine` keeps the export of a model's folder."""
    path = Path(os.path.realpath(model))
    if path.is_file() and (path.parent / MANIFEST).exists():  # an installed GGUF file
        path = path.parent
    if path.parent.name == SOURCE:  # a kept original is removed with the folder above it
        path = path.parent
    return home() / "cache" / "exports-1" / hashlib.sha256(os.fsencode(path)).hexdigest()[:16]


def export_files(model: Path) -> list[Path]:
    """Each export's config comes first, since it marks the export as whole."""
    place, paths = exports_of(model), []
    for export in [] if place.is_symlink() else model_folders(place):
        if _FINGERPRINT.fullmatch(export.name):
            files = sorted(output_files(export), key=lambda path: path.name != "config.json")
            paths += with_folder(export, [*files, *unfinished_work(export)])
    return with_folder(place, paths)
