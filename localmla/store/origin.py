"""The files that a model is made from."""

import contextlib
import json
import re
from collections.abc import Collection
from pathlib import Path

from localmla.chat.files import CHAT_FILES
from localmla.checkpoint.gguf.file import open_gguf, parts_of
from localmla.checkpoint.gguf.header import Header
from localmla.checkpoint.manifest import Manifest, read_manifest
from localmla.checkpoint.shards import refuse_lfs_pointer, weight_files
from localmla.checkpoint.sources import ADAPTER_WEIGHTS, Kind, kind_of
from localmla.errors import ModelError
from localmla.reporting import Reporter
from localmla.store.gguf_tags import SUFFIX, Tagged, main_type, parts_beside, type_in

_USABLE_NAME = re.compile(rf"[^./\\][^/\\]{{0,180}}\{SUFFIX}", re.IGNORECASE)


def refuse_lfs_pointers_in(folder: Path) -> None:
    """Among the config and the tokenizer's files. Weights are looked at when they are opened."""
    unread = {"tiktoken.model"} if (folder / "tokenizer.json").exists() else set()
    for name in sorted({"config.json", *CHAT_FILES} - unread):
        refuse_lfs_pointer(folder / name)


def installed_gguf(file: Path) -> Manifest | None:
    """The manifest beside a GGUF file, if it is about that file."""
    with contextlib.suppress(ModelError):  # a loose file may lie beside anything
        manifest = read_manifest(file.parent)
        return manifest if manifest and manifest.gguf and manifest.gguf.name == file.name else None
    return None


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
        if kind_of(path) == "gguf":
            path = parts_of(path / manifest.gguf.name if manifest and manifest.gguf else path)[0]
            manifest = installed_gguf(path)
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
        paths = self.folder.glob("[!.]*") if self.path.is_dir() else parts_of(self.path)
        files = {path.name: path.stat() for path in paths if path.is_file()}
        stamps = sorted((name, file.st_size, file.st_mtime_ns) for name, file in files.items())
        return json.dumps([self.path.name, stamps])

    @property
    def gguf_header(self) -> Header:
        return open_gguf(self.path).header

    @property
    def gguf_model(self) -> Tagged:
        """Under the names that its parts have once installed. Ollama's have no suffix."""
        name, count = self.path.name, len(parts_of(self.path))
        tag = type_in(name) or main_type(self.gguf_header)
        if (manifest := installed_gguf(self.path)) and manifest.gguf:
            name, tag = manifest.gguf.file, manifest.recipe
        elif not _USABLE_NAME.fullmatch(name):
            name = "model" + (f"-00001-of-{count:05}" if count > 1 else "") + SUFFIX
        return Tagged(tag, parts_beside(name) if count > 1 else (name,))

    def is_download(self, name: str) -> bool:
        """Whether the file is, or will be, a copy of our own that nobody else needs."""
        return False

    def checksum(self, name: str) -> str | None:
        """If the file is known to have it."""
        return None

    def weights(self) -> list[str]:
        """The files that hold the tensors."""
        if self.kind == "adapter":
            return [name for name in ADAPTER_WEIGHTS if name in self.present][:1]
        if self.kind == "gguf":
            return [path.name for path in parts_of(self.path)]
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
