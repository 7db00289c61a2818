"""One revision of a hub repository, gathered in a folder."""

import collections
import contextlib
import hashlib
import os
import re
import tempfile
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import Future
from functools import cached_property
from pathlib import Path, PurePosixPath

from localmla.checkpoint.gguf.header import Header
from localmla.checkpoint.shards import WEIGHT_FILES, Span
from localmla.checkpoint.sources import ADAPTER_CONFIG, Kind
from localmla.errors import ModelError
from localmla.files import delete
from localmla.quant.job import damaged_twice
from localmla.reporting import DOWNLOADING, Advance, Reporter
from localmla.store.gguf_choice import choose_gguf, remote_header
from localmla.store.gguf_tags import Tagged, tagged_models
from localmla.store.home import Slot
from localmla.store.hub import CONNECTIONS, Repository
from localmla.store.origin import Origin
from localmla.store.pieces import Fetcher, cut, path_of, pieces_in, size_on_disk
from localmla.store.revisions import Revisions, is_small_file, note_of
from localmla.store.threads import DaemonPool

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".gguf")
_NOTE_ON_WEIGHTS = re.compile(r"\..+\.(safetensors|bin|gguf)\.(\w+|\d+\.\w+)", re.IGNORECASE)
_NOTE_ON_GGUF = re.compile(r"\.(.+\.gguf)\.(partial|\d+\.piece)", re.IGNORECASE)


class Snapshot(Origin):
    """A file that is in the user's own hub cache is linked, and not fetched again."""

    def __init__(self, slot: Slot, download: Revisions, reporter: Reporter) -> None:
        # A new commit must not undo days of download, so the revision under way is tried first.
        self.hub = Repository(slot.repository, list(download.names()), reporter)
        self._slot, self._download = slot, download
        for older in download.names().keys() - {self.hub.revision}:
            delete(download.paths_of(older))
        super().__init__(download.claim(self.hub.revision, ()), slot.repository, self.hub.revision)
        self.has_begun = False  # on the weights
        self._ready: set[str] = set()
        self._distrust_earlier_files()
        if self.kind == "gguf":
            self.path = self.place_of(self.gguf_model.file)
        elif self.kind == "model" and "config.json" not in self.present:
            raise ModelError(
                f"{slot.repository} has no config.json. Name a Hugging Face style model."
            )

    def _distrust_earlier_files(self) -> None:
        """Weights are held to the hub's checksums once more. Small files have none, and go."""
        for path in self._download.files_of(self.hub.revision):
            if path.name.lower().endswith(_WEIGHT_SUFFIXES) and not path.is_symlink():
                path.replace(self.note(path.name, "partial"))
            elif path.is_symlink() or not _NOTE_ON_WEIGHTS.fullmatch(path.name):
                path.unlink()

    @classmethod
    @contextlib.contextmanager
    def of(cls, slot: Slot, reporter: Reporter) -> Iterator["Snapshot"]:
        """Its folder outlasts only a failure, and only if there are weights to go on with."""
        with slot.locked(reporter):
            resuming, snapshot = bool(slot.download.paths()), None
            try:
                yield (snapshot := cls(slot, slot.download, reporter))
            except BaseException:
                if not (resuming or (snapshot and snapshot.has_begun)):
                    delete(slot.download.paths())
                raise
            delete(snapshot._used_up())

    def _used_up(self) -> list[Path]:
        """The whole download, but for what has arrived of the repository's other GGUF files."""
        own = {self.place_of(name).name for name in self.weights()} if self.kind == "gguf" else ()
        files = self._download.files_of(self.hub.revision)
        notes = ((path, _NOTE_ON_GGUF.fullmatch(path.name)) for path in files)
        others = {path for path, match in notes if match and match[1] not in own}
        return [path for path in files if path not in others] if others else self._download.paths()

    @classmethod
    @contextlib.contextmanager
    def for_a_look(cls, slot: Slot, reporter: Reporter) -> Iterator["Snapshot"]:
        """For small files only. It leaves any pull of that repository alone."""
        with tempfile.TemporaryDirectory() as root:
            yield cls(slot, Revisions(Path(root)), reporter)

    @cached_property
    def kind(self) -> Kind:
        if self._slot.names_gguf:
            return "gguf"
        if any(name.startswith(WEIGHT_FILES) for name in self.present):
            return "model"
        if ADAPTER_CONFIG in self.present:
            return "adapter"
        return "gguf" if tagged_models(self.present) else "model"

    @property
    def present(self) -> Collection[str]:
        return self.hub.files

    @property
    def identity(self) -> str:
        return f"{self.hub.revision}/{self.path.name}"

    def weights(self) -> list[str]:
        return list(self.gguf_model.parts) if self.kind == "gguf" else super().weights()

    def small_files(self) -> list[str]:
        return sorted(filter(is_small_file, self.present))

    @cached_property
    def gguf_model(self) -> Tagged:
        return choose_gguf(self._slot, self.hub)

    @cached_property
    def gguf_header(self) -> Header:
        return remote_header(self.gguf_model, self.hub)

    def is_download(self, name: str) -> bool:
        return not self.hub.cached(name)

    def checksum(self, name: str) -> str | None:
        return self.hub.describe(name).sha256 if self.is_download(name) else None

    def place_of(self, name: str) -> Path:
        return self.folder / PurePosixPath(name).name

    def at_hand(self, name: str) -> Path | None:
        return self.place_of(name) if name in self._ready else self.hub.cached(name)

    def size_of(self, name: str) -> int:
        path = self.at_hand(name)
        return path.stat().st_size if path else self.hub.describe(name).size

    def note(self, name: str, kind: str) -> Path:
        return note_of(self.folder, name, kind)

    def missing_bytes(self, names: list[str]) -> int:
        missing = [name for name in names if not self.at_hand(name)]
        with DaemonPool(CONNECTIONS) as pool:
            whole = sum(pool.map(self.size_of, missing))
        files = {self.place_of(name).name for name in missing}
        in_pieces = sum(piece.nbytes for piece in pieces_in(self.folder) if piece.file in files)
        joined = sum(size_on_disk(self.note(name, "partial")) for name in missing)
        return max(0, whole - in_pieces - joined)

    def fetch_all(self, names: list[str], reporter: Reporter) -> None:
        with reporter.task(DOWNLOADING, self.missing_bytes(names)) as advance:
            self._fetch(names, advance)

    def fetch(self, name: str) -> Path:
        self._fetch([name], lambda _: None)
        return self.place_of(name)

    def _fetch(self, names: Iterable[str], advance: Advance) -> None:
        names = [name for name in dict.fromkeys(names) if name not in self._ready]
        self._download.claim(self.hub.revision, (self.place_of(name).name for name in names))
        self.has_begun |= any(name.lower().endswith(_WEIGHT_SUFFIXES) for name in names)
        for name in names:
            if cached := self.hub.cached(name):
                self.place_of(name).symlink_to(cached.resolve())
                self._ready.add(name)
        for _ in range(2):
            self._download_whole([name for name in names if name not in self._ready], advance)
        if damaged := [name for name in names if name not in self._ready]:
            raise damaged_twice(damaged[0])

    def _download_whole(self, names: list[str], advance: Advance) -> None:
        """Those that match the hub's checksums become ready."""
        pieces = [piece for name in names for piece in self._pieces_left(name)]
        with Fetcher(self.hub, self.folder, pieces, advance) as fetcher:
            arrivals = collections.defaultdict(list)
            for piece in pieces:
                arrivals[piece.file].append(fetcher.start(piece))
            for name in names:
                partial = self.note(name, "partial")
                digest = _join(partial, arrivals[name])
                if self.hub.describe(name).sha256 in (None, digest):
                    partial.replace(self.place_of(name))
                    self._ready.add(name)
                else:
                    partial.unlink()

    def _pieces_left(self, name: str) -> list[Span]:
        """Those that follow what has been joined, cut where an earlier run has cut them."""
        partial, size = self.note(name, "partial"), self.hub.describe(name).size
        if size_on_disk(partial) > size:
            partial.unlink()
        joined, file = size_on_disk(partial), self.place_of(name).name
        earlier = [piece for piece in pieces_in(self.folder) if piece.file == file]
        delete(path_of(self.folder, piece) for piece in earlier if piece.start < joined)
        pieces = cut(name, size, [joined, *(piece.start for piece in earlier)])
        return [piece for piece in pieces if piece.start >= joined]

    def keep(self, reporter: Reporter) -> Path:
        """Completes the files, and moves them to where they stay, in place of another revision."""
        names, kept = [*self.small_files(), *self.weights()], self._slot.kept
        self.fetch_all(names, reporter)
        files = sorted({self.place_of(name).name for name in self._ready})
        for older in kept.names().keys() - {self.hub.revision}:
            delete(kept.paths_of(older))
        folder = kept.claim(self.hub.revision, files)
        for file in files:
            (self.folder / file).replace(folder / file)
        delete(path for path in kept.files_of(self.hub.revision) if not path.exists())  # dead links
        kept.forget_missing()
        return folder


def _join(partial: Path, arrivals: list[Future[Path]]) -> str:
    """Appends each piece as it arrives, and returns the SHA-256 of the whole."""
    with partial.open("a+b") as file:
        file.seek(0)
        digest = hashlib.file_digest(file, "sha256")
        for arrival in arrivals:
            data = arrival.result().read_bytes()
            digest.update(data)
            file.write(data)
            file.flush()
            arrival.result().unlink()
        os.fsync(file.fileno())
    return digest.hexdigest()
