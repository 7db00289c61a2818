"""What is stored under `LOCALMLA_HOME`."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from localmla.checkpoint.manifest import MANIFEST
from localmla.errors import ModelError, ResourceError
from localmla.files import folder_bytes
from localmla.quant.recipe import RECIPE
from localmla.store.names import short_name


def home() -> Path:
    chosen = os.environ.get("LOCALMLA_HOME")
    return Path(chosen).expanduser() if chosen else platformdirs.user_data_path("localmla")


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
        return self.root / RECIPE

    @property
    def download(self) -> Path:
        return self.root / "download"

    @property
    def lock(self) -> Path:
        return home() / "locks" / self.root.name

    @property
    def installed(self) -> bool:
        return (self.folder / MANIFEST).is_file()

    def remove(self) -> int:
        """The bytes freed."""
        from filelock import FileLock, Timeout

        if not self.root.exists():
            raise ModelError(f"{self.name} is not installed. See `localmla list`.")
        try:
            with FileLock(self.lock, blocking=False):
                nbytes = folder_bytes(self.root)
                (self.folder / MANIFEST).unlink(missing_ok=True)  # half a model must not look whole
                shutil.rmtree(self.root)
        except Timeout:
            raise ResourceError(
                f"Another localmla is pulling {self.name}. Stop it first."
            ) from None
        return nbytes
