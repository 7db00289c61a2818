"""What is stored under `LOCALMLA_HOME`."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

from localmla.checkpoint.manifest import MANIFEST
from localmla.errors import ModelError, ResourceError
from localmla.files import folder_bytes, home, remove
from localmla.quant.recipe import DEFAULT_SCHEME
from localmla.store.names import short_name


@dataclass(frozen=True)
class Slot:
    """The place of one repository: its installed model, or what a pull has got so far."""

    repository: str

    @classmethod
    def all(cls) -> list["Slot"]:
        folders = sorted(path for path in (home() / "models").glob("*--*") if path.is_dir())
        return [cls(folder.name.replace("--", "/")) for folder in folders]

    @property
    def name(self) -> str:
        return short_name(self.repository)

    @property
    def root(self) -> Path:
        return home() / "models" / self.repository.lower().replace("/", "--")

    @property
    def folder(self) -> Path:
        return self.root / DEFAULT_SCHEME

    @property
    def download(self) -> Path:
        return self.root / "download"

    @property
    def lock(self) -> Path:
        return home() / "locks" / self.root.name

    @property
    def installed(self) -> bool:
        return (self.folder / MANIFEST).is_file()

    def leftovers(self) -> list[Path]:
        """Of a pull or a `quantize` that did not finish."""
        return [
            path for path in self.root.glob("*") if not (path == self.folder and self.installed)
        ]

    def remove(self) -> int:
        """Leftovers if there are any, and else the model. Returns the bytes freed."""
        from filelock import FileLock, Timeout

        if not self.root.exists():
            raise ModelError(f"{self.name} is not installed. See `localmla list`.")
        try:
            with FileLock(self.lock, blocking=False):
                doomed = self.leftovers() or [self.folder]
                nbytes = sum(map(folder_bytes, doomed))
                for path in doomed:
                    remove(path, first=MANIFEST)  # half a model must not look whole
                with contextlib.suppress(OSError):
                    self.root.rmdir()
        except Timeout:
            raise ResourceError(
                f"Another localmla is pulling {self.name}. Stop it first."
            ) from None
        return nbytes
