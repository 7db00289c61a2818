"""What is stored under `LOCALMLA_HOME`."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from localmla.checkpoint.manifest import MANIFEST, InstalledGguf, read_manifest
from localmla.errors import InputError, ModelError, ResourceError
from localmla.files import delete, disk_bytes, holding_lock, home, is_plain_folder
from localmla.quant.recipe import DEFAULT_SCHEME
from localmla.reporting import Reporter
from localmla.store import owned
from localmla.store.catalogue import catalogue, listing_of
from localmla.store.gguf_tags import is_part_of, is_tag
from localmla.store.likeness import model_hint
from localmla.store.owned import SOURCE
from localmla.store.revisions import Revisions

LOCAL = "local/"  # leads the name of a model that was installed from a folder
SCHEME_NAME = re.compile(r"[a-z0-9][a-z0-9_.-]{0,63}")
_DOWNLOAD = "download"
_SLIP_LIKENESS = 0.9  # below it, two repositories of one maker would pass for a slip


class Removal(NamedTuple):
    what: str  # in words
    freed_bytes: int
    spared: list[Path]  # what lay among our files, but is not ours


@dataclass(frozen=True)
class Slot:
    """The place of one model: its installed schemes, and what a pull has got so far."""

    repository: str  # or a name that the user has given
    scheme: str | None = None  # or the tag of a GGUF file
    file: str | None = None  # one GGUF file of the repository

    @classmethod
    def all(cls) -> list["Slot"]:
        folders = sorted(path for path in (home() / "models").glob("*") if path.is_dir())
        return [cls(folder.name.replace("--", "/")) for folder in folders]

    @property
    def bare_name(self) -> str:
        listing = listing_of(self.repository)
        return listing.name if listing else self.repository

    @property
    def name(self) -> str:
        return self.bare_name + ("" if self.scheme in (None, DEFAULT_SCHEME) else f":{self.scheme}")

    @property
    def on_hub(self) -> bool:
        return "/" in self.repository and not self.repository.lower().startswith(LOCAL)

    @property
    def names_gguf(self) -> bool:
        """Whether it asks for one of a hub repository's GGUF files."""
        return bool(self.file) or (self.on_hub and is_tag(self.scheme or ""))

    @property
    def gguf(self) -> InstalledGguf | None:
        """If what is installed here is a GGUF file."""
        with contextlib.suppress(ModelError):  # whoever opens the model reports the damage
            return manifest.gguf if (manifest := read_manifest(self.folder)) else None
        return None

    @property
    def root(self) -> Path:
        return home() / "models" / self.repository.lower().replace("/", "--")

    @property
    def folder(self) -> Path:
        return self.root / (self.scheme or DEFAULT_SCHEME)

    @property
    def download(self) -> Revisions:
        return Revisions(self.root / _DOWNLOAD)

    @property
    def kept(self) -> Revisions:
        return Revisions(self.root / SOURCE)

    @property
    def installed(self) -> bool:
        return (self.folder / MANIFEST).is_file()

    def in_scheme(self, scheme: str) -> "Slot":
        """The name may come from a recipe's file, or from someone else's manifest."""
        usable = SCHEME_NAME.fullmatch(scheme) and scheme not in (SOURCE, _DOWNLOAD)
        return Slot(self.repository, scheme if usable else "custom")

    def schemes(self) -> list["Slot"]:
        """Those installed, with the default one first."""
        names = [path.parent.name for path in self.root.glob(f"[!.]*/{MANIFEST}")]
        names.sort(key=lambda name: (name != DEFAULT_SCHEME, name))
        return [Slot(self.repository, name) for name in names]

    def find(self) -> "Slot | None":
        """The installed scheme that this name means. `int4` may mean a lone `int4-calibrated`."""
        if self.installed and not self.file:
            return Slot(self.repository, self.folder.name)
        if self.names_gguf:
            return next(filter(self._means, self.schemes()), None)
        calibrated = f"{self.scheme}-calibrated"
        found = [s for s in self.schemes() if not self.scheme or s.scheme == calibrated]
        if len(found) > 1:
            names = ", ".join(slot.name for slot in found)
            raise InputError(f"{self.name} is installed in several schemes. Name one: {names}.")
        return found[0] if found else None

    def _means(self, installed: "Slot") -> bool:
        if (gguf := installed.gguf) is None:
            return False
        return is_part_of(gguf.file, self.file) if self.file else self.scheme in gguf.tags

    def kept_source(self) -> Path | None:
        """If it is whole. Its name is the revision. It may hold links into the user's hub cache."""
        for revision, names in self.kept.names().items():
            folder = self.kept.folder / revision
            if names and all((folder / name).exists() for name in names):
                return folder
        return None

    def leftovers(self) -> list[Path]:
        """Our files of a pull or a removal that did not finish."""
        folders = [f for f in owned.model_folders(self.root) if f.name not in (SOURCE, _DOWNLOAD)]
        remains = [path for folder in folders for path in owned.remains_of(folder)]
        return [*self.download.paths(), *remains]

    def if_mistyped(self) -> str:
        """For a repository that is neither listed nor here: a sentence with one very like it."""
        if listing_of(self.repository) or self.schemes():
            return ""
        known = [*known_names(), *(listing.repository for listing in catalogue().values())]
        others = (name for name in known if name.lower() != self.repository.lower())
        return model_hint(self.repository, others, _SLIP_LIKENESS)

    def not_installed(self) -> ModelError:
        name = self.bare_name + (f":{self.scheme}" if self.scheme else "")
        name = f"{self.repository}/{self.file}" if self.file else name
        if others := ", ".join(slot.name for slot in self.schemes()):
            return ModelError(f"{name} is not installed. There is {others}; see `localmla list`.")
        pullable = self.on_hub and self.scheme != SOURCE
        fix = f"Run `localmla pull {name}`, or see" if pullable else "See"
        return ModelError(f"{name} is not installed. {self.if_mistyped()}{fix} `localmla list`.")

    @contextlib.contextmanager
    def locked(self, reporter: Reporter | None) -> Iterator[None]:
        """Waits for another process, if there is a reporter to say so. It may be nested."""

        def before_waiting() -> None:
            if reporter is None:
                raise ResourceError(f"Another localmla is pulling {self.bare_name}. Stop it first.")
            reporter.notice(f"Waiting for another localmla that is pulling {self.bare_name}.")

        with holding_lock(home() / "locks" / self.root.name, before_waiting):
            try:
                yield
            finally:
                with contextlib.suppress(OSError):
                    self.root.rmdir()  # only if nothing is in it

    def remove(self) -> Removal:
        """A scheme is taken exactly. A bare name means leftovers, the model, or a kept source."""
        _refuse_link(self.root)
        if self.names_gguf and (meant := self.find()) and meant != self:
            return meant.remove()
        if self.file:
            raise self.not_installed()
        if not self.root.exists():
            hint = self.if_mistyped()
            raise ModelError(f"{self.name} is not installed. {hint}See `localmla list`.")
        with self.locked(None):
            if not self.scheme and (leftovers := self.leftovers()):
                return self._delete(f"the unfinished files of {self.bare_name}", leftovers)
            if (found := self.find()) and self.scheme in (None, found.scheme):
                _refuse_link(found.folder)
                _refuse_link(found.folder / MANIFEST)
                if not self.scheme:
                    found._refuse_if_renamed()
                exports = owned.export_files(found.folder)
                owned.retire(found.folder)
                return self._delete(found.name, [*owned.remains_of(found.folder), *exports])
            if self.scheme in (None, SOURCE) and (kept := self.kept.paths()):
                exports = owned.export_files(self.kept.folder)
                return self._delete(f"{self.bare_name}:{SOURCE}", [*exports, *kept])
            raise self.not_installed()

    def _refuse_if_renamed(self) -> None:
        """The user's own copy of a model looks just like one installed as `--name MODEL:OTHER`."""
        if self.scheme == DEFAULT_SCHEME:
            return
        with contextlib.suppress(ModelError):  # a damaged manifest vouches for no folder
            if (manifest := read_manifest(self.folder)) and self.in_scheme(manifest.recipe) == self:
                return
        raise InputError(
            f"{self.folder} is not named for its scheme, so it may be a copy of your own. To "
            f"remove it, name it in full: localmla rm {self.name}"
        )

    def _delete(self, what: str, paths: list[Path]) -> Removal:
        freed_bytes = disk_bytes(paths)
        delete(paths)
        folders = {path.parent for path in paths if self.root in path.parent.parents}
        stays = [path for folder in folders if is_plain_folder(folder) for path in folder.iterdir()]
        ours = {*folders, *(p for each in self.schemes() for p in owned.model_files(each.folder))}
        return Removal(what, freed_bytes, sorted(set(stays) - ours))


def _refuse_link(path: Path) -> None:
    if path.is_symlink():
        raise InputError(
            f"{path} is a link to {path.readlink()}, and localmla deletes nothing through a link. "
            "Remove the link yourself, and what it leads to if you mean to."
        )


def known_names() -> list[str]:
    return [*catalogue(), *(slot.bare_name for slot in Slot.all())]
