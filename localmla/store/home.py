"""What is stored under `LOCALMLA_HOME`."""

import contextlib
import hashlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from localmla.checkpoint.manifest import MANIFEST
from localmla.errors import InputError, ModelError, ResourceError
from localmla.files import home, remove, written_bytes
from localmla.quant.recipe import DEFAULT_SCHEME
from localmla.reporting import Reporter
from localmla.spelling import suggestion
from localmla.store.catalogue import catalogue, listing_of

LOCAL = "local/"  # leads the name of a model that was installed from a folder
SOURCE = "source"  # follows the colon in the name of an original that was kept
SCHEME_NAME = re.compile(r"[a-z0-9][a-z0-9_.-]{0,63}")
_DOWNLOAD = "download"
_SLIP_LIKENESS = 0.9  # below it, two repositories of one maker would pass for a slip


@dataclass(frozen=True)
class Slot:
    """The place of one model: its installed schemes, and what a pull has got so far."""

    repository: str  # or a name that the user has given
    scheme: str | None = None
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
    def root(self) -> Path:
        return home() / "models" / self.repository.lower().replace("/", "--")

    @property
    def folder(self) -> Path:
        return self.root / (self.scheme or DEFAULT_SCHEME)

    @property
    def download(self) -> Path:
        return self.root / _DOWNLOAD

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
        if self.installed:
            return Slot(self.repository, self.folder.name)
        calibrated = f"{self.scheme}-calibrated"
        found = [s for s in self.schemes() if not self.scheme or s.scheme == calibrated]
        if len(found) > 1:
            names = ", ".join(slot.name for slot in found)
            raise InputError(f"{self.name} is installed in several schemes. Name one: {names}.")
        return found[0] if found else None

    def kept_source(self) -> Path | None:
        """Its name is the revision. It may hold links into the user's hub cache."""
        folder = next((self.root / SOURCE).glob("*"), None)
        return folder if folder and all(path.exists() for path in folder.iterdir()) else None

    def leftovers(self) -> list[Path]:
        """Of a pull or a `quantize` that did not finish."""
        whole = {self.root / SOURCE, *(slot.folder for slot in self.schemes())}
        return [path for path in self.root.glob("*") if path not in whole]

    def if_mistyped(self) -> str:
        """For a repository that is neither listed nor here: a sentence with one very like it."""
        if listing_of(self.repository) or self.schemes():
            return ""
        known = [*known_names(), *(listing.repository for listing in catalogue().values())]
        others = (name for name in known if name.lower() != self.repository.lower())
        return suggestion(self.repository, others, _SLIP_LIKENESS)

    def not_installed(self) -> ModelError:
        name = self.bare_name + (f":{self.scheme}" if self.scheme else "")
        if others := ", ".join(slot.name for slot in self.schemes()):
            return ModelError(f"{name} is not installed. There is {others}; see `localmla list`.")
        pullable = self.on_hub and self.scheme != SOURCE
        fix = f"Run `localmla pull {name}`, or see" if pullable else "See"
        return ModelError(f"{name} is not installed. {self.if_mistyped()}{fix} `localmla list`.")

    @contextlib.contextmanager
    def locked(self, reporter: Reporter | None) -> Iterator[None]:
        """Waits for another process, if there is a reporter to say so. It may be nested."""
        from filelock import FileLock, Timeout

        lock = FileLock(home() / "locks" / self.root.name, is_singleton=True)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            if reporter is None:
                raise ResourceError(
                    f"Another localmla is pulling {self.bare_name}. Stop it first."
                ) from None
            reporter.notice(f"Waiting for another localmla that is pulling {self.bare_name}.")
            lock.acquire()
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                self.root.rmdir()  # only if nothing is in it
            lock.release()

    def remove(self) -> tuple[str, int]:
        """Returns what it has removed, in words, and the bytes freed."""
        if not self.root.exists():
            hint = self.if_mistyped()
            raise ModelError(f"{self.name} is not installed. {hint}See `localmla list`.")
        with self.locked(None):
            what, doomed = self._doomed()
            doomed = [*map(exports_of, doomed), *doomed]
            nbytes = sum(map(written_bytes, doomed))
            for path in doomed:
                remove(path, first=MANIFEST)  # half a model must not look whole
        return what, nbytes

    def _doomed(self) -> tuple[str, list[Path]]:
        """A scheme is taken exactly. A bare name means leftovers, the model, or a kept source."""
        if not self.scheme and (leftovers := self.leftovers()):
            return f"the unfinished files of {self.bare_name}", leftovers
        if (found := self.find()) and self.scheme in (None, found.scheme):
            return found.name, [found.folder]
        if (self.root / SOURCE).exists() and self.scheme in (None, SOURCE):
            return f"{self.bare_name}:{SOURCE}", [self.root / SOURCE]
        raise self.not_installed()


def known_names() -> list[str]:
    return [*catalogue(), *(slot.bare_name for slot in Slot.all())]


def exports_of(model: Path) -> Path:
    """Where `serve --engine` keeps the export of a model's folder."""
    path = Path(os.path.realpath(model))
    if path.parent.name == SOURCE:  # a kept original is removed with the folder above it
        path = path.parent
    return home() / "cache" / "exports-1" / hashlib.sha256(os.fsencode(path)).hexdigest()[:16]
