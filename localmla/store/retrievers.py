"""Installs an embedder or a reranker unchanged, with its kind as the name of its scheme."""

import dataclasses
import hashlib
from pathlib import Path
from typing import TYPE_CHECKING

from localmla.checkpoint.manifest import FORMAT_VERSION, MANIFEST, MODEL_CARD, Manifest
from localmla.checkpoint.shards import DamagedError, Span
from localmla.errors import ModelError
from localmla.files import sha256
from localmla.quant.extras import LICENCE_FILE, licence_terms
from localmla.quant.staging import new_folder
from localmla.reporting import Reporter
from localmla.retrieval.layout import RetrievalKind, files_in, flat_name, model_files
from localmla.sizes import MIB
from localmla.store.gguf_install import File, bring
from localmla.store.origin import Origin

if TYPE_CHECKING:
    from localmla.store.hub import Repository

_MAX_MODULE_BYTES = 256 * MIB  # of one file in a module's folder, which is fetched in one piece


def files_to_install(origin: Origin, is_remote: bool) -> list[str]:
    """By their names at the origin."""
    if is_remote:
        names = model_files(origin.present, origin.fetch)
    else:
        paths = files_in(origin.folder).values()
        names = [path.relative_to(origin.folder).as_posix() for path in paths]
    notes = (name for name in origin.present if name == MODEL_CARD or LICENCE_FILE.fullmatch(name))
    return [*names, *sorted(name for name in notes if is_remote or origin.size_of(name))]


def install_files(
    origin: Origin,
    hub: "Repository | None",
    names: list[str],
    kind: RetrievalKind,
    out: Path,
    reporter: Reporter,
) -> None:
    """A download's folder is flat, so the files of modules come straight from the `hub`."""
    origin.fetch_all([name for name in names if "/" not in name], reporter)
    checksums = dict.fromkeys(map(flat_name, names), "")
    licence = licence_terms([origin.folder]).get("license")
    manifest = Manifest(
        FORMAT_VERSION, kind, origin.repository, origin.revision, checksums, licence=licence
    )
    with new_folder(out, MANIFEST, reporter) as partial:
        manifest.write(partial)  # first, as the record of which files in that folder are ours
        for name in names:
            if hub and "/" in name:
                (partial / flat_name(name)).write_bytes(_module_file(hub, name))
            else:
                bring(File(origin, name), partial / flat_name(name))
        files_in(partial)  # refuses what cannot be loaded
        checksums = {name: sha256(partial / name) for name in checksums}
        dataclasses.replace(manifest, sha256=checksums).write(partial)


def _module_file(hub: "Repository", name: str) -> bytes:
    if cached := hub.cached(name):
        return cached.read_bytes()
    size, checksum = hub.describe(name)
    if size > _MAX_MODULE_BYTES:
        raise ModelError(f"{name} is over {_MAX_MODULE_BYTES // MIB} MiB. Choose another model.")
    data = hub.read(Span(name, 0, size))
    if checksum not in (None, hashlib.sha256(data).hexdigest()):
        raise DamagedError(f"{name} has arrived damaged. Run the command again.")
    return data
