"""A model on disk, with all that is needed to load it."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from localmla.checkpoint.architecture import Architecture
from localmla.checkpoint.gguf.file import parts_of
from localmla.checkpoint.manifest import MANIFEST, read_manifest
from localmla.checkpoint.sources import kind_of
from localmla.errors import InputError, ModelError
from localmla.reporting import Reporter
from localmla.retrieval.layout import RetrievalKind, retrieval_kind
from localmla.store.apps.held import Held
from localmla.store.origin import installed_gguf, refuse_lfs_pointers_in

if TYPE_CHECKING:
    from localmla.chat.processor import ChatProcessor
    from localmla.checkpoint.reader import Checkpoint

NO_BASE = "--base is for a GGUF file, and this is a whole model. Leave it out."


@dataclass(frozen=True)
class Runnable:
    path: Path  # a folder, or a GGUF file's first part
    base: Path | None = None  # a folder whose config and tokenizer replace a GGUF file's own
    held: Held | None = None

    @classmethod
    def at(cls, source: Path | Held) -> "Runnable":
        if isinstance(source, Held):
            if source.problem:
                raise ModelError(f"{source.app.title}'s {source.name} cannot run. {source.problem}")
            return cls(model_path(source.path), held=source)
        path = model_path(source)
        manifest = installed_gguf(path)
        return cls(path, path.parent if manifest and "config.json" in manifest.sha256 else None)

    def on_base(self, base: Path | None) -> "Runnable":
        if base and self.path.is_dir():
            raise InputError(NO_BASE)
        return Runnable(self.path, base or self.base, self.held)

    @property
    def retrieval_kind(self) -> RetrievalKind | None:
        return retrieval_kind(self.path)

    def refuse_retriever(self) -> None:
        if kind := self.retrieval_kind:
            raise no_chat_model(kind)

    def open(self, reporter: Reporter) -> "Checkpoint":
        from localmla.checkpoint.opening import open_source

        self.refuse_retriever()
        if self.held:
            reporter.notice(self.held.notice)
        return open_source(self.path, self.base)

    def chat_processor(
        self, architecture: Architecture, sampling: Mapping[str, float] | None = None
    ) -> "ChatProcessor":
        from localmla.chat.processor import ChatProcessor

        self.refuse_retriever()
        presets = self.held.presets if self.held else None
        return ChatProcessor(self.base or self.path, architecture, sampling, presets)


def no_chat_model(kind: RetrievalKind) -> ModelError:
    what, route = ("an embedder", "embeddings") if kind == "embedder" else ("a reranker", "rerank")
    return ModelError(
        f"This model is {what}, and writes no text. Use it through /v1/{route} of `localmla "
        "serve`, or name a chat model (see `localmla list`)."
    )


def model_path(path: Path) -> Path:
    """The folder, or the first part of the GGUF model that is meant."""
    kind = kind_of(path) if path.is_dir() else "gguf"
    if kind == "adapter":
        raise ModelError(f"{path} is an adapter. Install it with `localmla pull {path}`.")
    if kind == "model":
        refuse_lfs_pointers_in(path)
        return path
    manifest = read_manifest(path) if path.is_dir() else None
    return parts_of(path / manifest.gguf.name if manifest and manifest.gguf else path)[0]


def manifest_folder(path: Path) -> Path | None:
    """The folder whose manifest is about this model, if localmla has written or installed it."""
    if path.is_dir():
        return path if (path / MANIFEST).exists() else None
    return path.parent if installed_gguf(path) else None


def without_links(path: Path) -> Path:
    """A file keeps its name, by which its parts are found: in the hub's cache each is a link."""
    return path.resolve() if path.is_dir() else path.parent.resolve() / path.name
