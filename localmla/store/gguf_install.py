"""Installs a GGUF model unchanged: its files in a folder, beside a manifest."""

import dataclasses
import shutil
from pathlib import Path
from typing import NamedTuple

from localmla.chat.files import CHAT_FILES
from localmla.checkpoint.gguf.header import Header
from localmla.checkpoint.manifest import FORMAT_VERSION, MANIFEST, InstalledGguf, Manifest
from localmla.files import sha256
from localmla.quant.extras import LICENCE_FILE
from localmla.quant.staging import new_folder
from localmla.reporting import Reporter
from localmla.store.origin import Origin, installed_gguf


class File(NamedTuple):
    origin: Origin
    name: str  # there


def base_files(base: Origin) -> list[str]:
    """What `--base` brings to a GGUF file."""
    return [name for name in ("config.json", *CHAT_FILES) if name in base.present]


def files_to_install(origin: Origin, base: Origin | None) -> dict[str, File]:
    """By the names that they will have. A loose file's neighbours have nothing to do with it."""
    names = (part.rpartition("/")[2] for part in origin.gguf_model.parts)
    files = {name: File(origin, part) for name, part in zip(names, origin.weights(), strict=True)}
    licences = filter(LICENCE_FILE.fullmatch, sorted(origin.present) if origin.repository else ())
    files |= {name: File(origin, name) for name in licences}
    return files | ({name: File(base, name) for name in base_files(base)} if base else {})


def licence_in(header: Header) -> str | None:
    stated = (header.metadata.values.get(f"general.license{key}") for key in (".name", ""))
    return next((text[:200] for text in stated if text and isinstance(text, str)), None)


def new_manifest(origin: Origin, base: Origin | None) -> Manifest:
    """It has checksums only if the model is installed somewhere already."""
    if (earlier := installed_gguf(origin.path)) and (not base or base.folder == origin.folder):
        return earlier
    model = origin.gguf_model
    return Manifest(
        FORMAT_VERSION,
        recipe=model.tag.lower(),
        source=origin.repository,
        revision=origin.revision,
        sha256={},
        base=base.repository if base else None,
        licence=licence_in(origin.gguf_header),
        kept_values=True,
        gguf=InstalledGguf(model.file, [model.tag.lower()]),
    )


def install_files(
    files: dict[str, File], manifest: Manifest, out: Path, reporter: Reporter
) -> None:
    sizes = {name: file.origin.size_of(file.name) for name, file in files.items()}
    checksums = dict.fromkeys(files, "")
    with new_folder(out, MANIFEST, reporter) as partial:
        # The manifest comes first, as the record of which files in the partial folder are ours.
        dataclasses.replace(manifest, sha256=checksums).write(partial)
        with reporter.task("Installing", sum(sizes.values())) as advance:
            for name, file in files.items():
                known = manifest.sha256.get(name) or file.origin.checksum(file.name)
                bring(file, partial / name)
                checksums[name] = known or sha256(partial / name)
                advance(sizes[name])
        dataclasses.replace(manifest, sha256=checksums).write(partial)


def add_tag(folder: Path, manifest: Manifest, tag: str) -> None:
    """The hub has shown that `tag` means this file, so the next time needs no network."""
    if manifest.gguf and tag not in manifest.gguf.tags:
        gguf = dataclasses.replace(manifest.gguf, tags=[*manifest.gguf.tags, tag])
        dataclasses.replace(manifest, gguf=gguf).write(folder)


def bring(file: File, target: Path) -> None:
    source = file.origin.fetch(file.name)
    if not file.origin.is_download(file.name):
        shutil.copyfile(source, target)
        return
    try:
        target.hardlink_to(source)  # if the work stops now, the download is still whole
    except OSError:  # the disk has no hard links
        shutil.move(source, target)
