"""The files that a model is made from."""

import json
from collections.abc import Collection
from pathlib import Path

from localmla.chat.files import CHAT_FILES
from localmla.checkpoint.gguf.file import gguf_files
from localmla.checkpoint.manifest import read_manifest
from localmla.checkpoint.shards import refuse_lfs_pointer, weight_files
from localmla.checkpoint.sources import ADAPTER_WEIGHTS, Kind, kind_of
from localmla.reporting import Reporter


def refuse_lfs_pointers_in(folder: Path) -> None:
    """Among the config and the tokenizer's files. Weights are looked at when they are opened."""
    unread = {"tiktoken.model"} if (folder / "tokenizer.json").exists() else set()
    for name in sorted({"config.json", *CHAT_FILES} - unread):
        refuse_lfs_pointer(folder / name)


class Origin:
    """A folder or a GGUF file on this computer, so there is nothing to fetch."""

    def __init__(
        self, path: Path, repository: str | None = None, revision: str | None = None
    ) -> None:
        self.path = path
        self.folder = path if path.is_dir() else path.parent
        self.repository, self.revision = repository, revision

    @classmethod
    def at(cls, path: Path) -> "Origin":
        """A model that localmla has written still knows where it came from."""
        manifest = read_manifest(path) if path.is_dir() else None
        return cls(path, manifest.source, manifest.revision) if manifest else cls(path)

    @property
    def kind(self) -> Kind:
        return kind_of(self.path)

    @property
    def present(self) -> Collection[str]:
        return {path.name for path in self.folder.iterdir()}

    @property
    def identity(self) -> str:
        """Changes whenever the files may have."""
        pattern = "[!.]*" if self.path.is_dir() else f"*{self.path.suffix}"
        files = {path.name: path.stat() for path in self.folder.glob(pattern) if path.is_file()}
        stamps = sorted((name, file.st_size, file.st_mtime_ns) for name, file in files.items())
        return json.dumps([self.path.name, stamps])

    def weights(self) -> list[str]:
        """The files that hold the tensors."""
        if self.kind == "adapter":
            return [name for name in ADAPTER_WEIGHTS if name in self.present][:1]
        if self.kind == "gguf":
            return [path.name for path in gguf_files(self.path) or [self.path]]
        return weight_files(self.present, self.fetch)

    def small_files(self) -> list[str]:
        """What must be fetched of config, tokenizer, licence and model card."""
        return []

    def fetch(self, name: str) -> Path:
        return self.folder / name

    def fetch_all(self, names: list[str], reporter: Reporter) -> None:
        pass

    def size_of(self, name: str) -> int:
        return path.stat().st_size if (path := self.folder / name).is_file() else 0

    def missing_bytes(self, names: list[str]) -> int:
        return 0
