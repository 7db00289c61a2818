"""One revision of a hub repository, gathered in a folder."""

import contextlib
import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path, PurePosixPath

from localmla.chat.files import CHAT_FILES
from localmla.checkpoint.manifest import MANIFEST, MODEL_CARD
from localmla.checkpoint.quantization import PACKING_FILES
from localmla.checkpoint.shards import WEIGHT_FILES
from localmla.checkpoint.sources import ADAPTER_CONFIG, Kind
from localmla.errors import InputError, ModelError, ResourceError
from localmla.quant.extras import LICENCE_FILE
from localmla.reporting import DOWNLOADING, Advance, Reporter
from localmla.store.home import SOURCE, Slot
from localmla.store.hub import Repository
from localmla.store.origin import Origin

REQUESTS_AT_ONCE = 8
_SMALL_FILES = {"config.json", MANIFEST, MODEL_CARD, ADAPTER_CONFIG, *CHAT_FILES, *PACKING_FILES}
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".gguf")
_LASTING_SUFFIXES = (*_WEIGHT_SUFFIXES, ".used")
_GGUF_PART = re.compile(r"-\d{5}-of-\d{5}(?=\.gguf$)", re.IGNORECASE)
_GGUF_ACCESSORY = re.compile("imatrix|mmproj")  # a guess: some models have such a name too


class Snapshot(Origin):
    """A file that is in the user's own hub cache is linked, and not fetched again."""

    def __init__(self, slot: Slot, root: Path, reporter: Reporter) -> None:
        # A new commit must not undo days of download, so the revision under way is tried first.
        self.hub = Repository(slot.repository, [path.name for path in root.glob("*")], reporter)
        self._slot = slot
        folder = root / self.hub.revision
        for older in set(root.glob("*")) - {folder}:
            shutil.rmtree(older)
        folder.mkdir(parents=True, exist_ok=True)
        super().__init__(folder, slot.repository, self.hub.revision)
        self.has_begun = False  # on the weights
        self._distrust_earlier_files()
        if self.kind == "gguf":
            self.path = self.place_of(self._gguf_parts[0])
        elif self.kind == "model" and "config.json" not in self.present:
            raise ModelError(
                f"{slot.repository} has no config.json. Name a Hugging Face style model."
            )

    def _distrust_earlier_files(self) -> None:
        """Weights are held to the hub's checksums once more. Small files have none, and go."""
        for path in [path for path in self.folder.iterdir() if not path.is_symlink()]:
            if path.name.lower().endswith(_WEIGHT_SUFFIXES):
                path.replace(self.note(path.name, "partial"))
            elif not path.name.lower().removesuffix(".partial").endswith(_LASTING_SUFFIXES):
                path.unlink()

    @classmethod
    @contextlib.contextmanager
    def of(cls, slot: Slot, reporter: Reporter) -> Iterator["Snapshot"]:
        """Its folder outlasts only a failure, and only if there are weights to go on with."""
        with slot.locked(reporter):
            resuming, snapshot = slot.download.exists(), None
            try:
                yield (snapshot := cls(slot, slot.download, reporter))
            except BaseException:
                if not (resuming or (snapshot and snapshot.has_begun)):
                    shutil.rmtree(slot.download, ignore_errors=True)
                raise
            shutil.rmtree(slot.download)

    @classmethod
    @contextlib.contextmanager
    def for_a_look(cls, slot: Slot, reporter: Reporter) -> Iterator["Snapshot"]:
        """For small files only. It leaves any pull of that repository alone."""
        with tempfile.TemporaryDirectory() as root:
            yield cls(slot, Path(root), reporter)

    @cached_property
    def kind(self) -> Kind:
        if self._slot.file:
            return "gguf"
        if any(name.startswith(WEIGHT_FILES) for name in self.present):
            return "model"
        if ADAPTER_CONFIG in self.present:
            return "adapter"
        return "gguf" if self._gguf_sets else "model"

    @property
    def present(self) -> Collection[str]:
        return self.hub.files

    @property
    def identity(self) -> str:
        return f"{self.hub.revision}/{self.path.name}"

    def weights(self) -> list[str]:
        return self._gguf_parts if self.kind == "gguf" else super().weights()

    def small_files(self) -> list[str]:
        return sorted(n for n in self.present if n in _SMALL_FILES or LICENCE_FILE.fullmatch(n))

    @cached_property
    def _gguf_sets(self) -> list[list[str]]:
        sets: dict[str, list[str]] = {}
        for name in sorted(self.present):
            if name.lower().endswith(".gguf"):
                sets.setdefault(_GGUF_PART.sub("", name), []).append(name)
        return [p for p in sets.values() if self._is_named(p) or not _GGUF_ACCESSORY.search(p[0])]

    def _is_named(self, parts: list[str]) -> bool:
        return (self._slot.file or "").lower() in map(str.lower, parts)

    @cached_property
    def _gguf_parts(self) -> list[str]:
        file, sets = self._slot.file, self._gguf_sets
        chosen = [parts for parts in sets if not file or self._is_named(parts)]
        if len(chosen) == 1:
            return chosen[0]
        firsts = [parts[0] for parts in sets]
        problem = f"has no {file}" if file else "has several GGUF models"
        raise InputError(
            f"{self.repository} {problem}. Name one as {self.repository}/FILE.gguf, from: "
            f"{', '.join(firsts[:40]) or 'none'}. Q4_0 and Q8_0 keep their values."
        )

    def place_of(self, name: str) -> Path:
        return self.folder / PurePosixPath(name).name

    def at_hand(self, name: str) -> Path | None:
        path = self.place_of(name)
        return path if path.is_file() else self.hub.cached(name)

    def size_of(self, name: str) -> int:
        path = self.at_hand(name)
        return path.stat().st_size if path else self.hub.describe(name).size

    def note(self, name: str, what: str) -> Path:
        """A hidden file about another."""
        return self.folder / f".{PurePosixPath(name).name}.{what}"

    def missing_bytes(self, names: list[str]) -> int:
        missing = [name for name in names if not self.at_hand(name)]
        with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
            whole = sum(pool.map(self.size_of, missing))
        partials = (self.note(name, "partial") for name in missing)
        return max(0, whole - sum(path.stat().st_size for path in partials if path.exists()))

    def fetch_all(self, names: list[str], reporter: Reporter) -> None:
        with reporter.task(DOWNLOADING, self.missing_bytes(names)) as advance:
            for name in names:
                self.fetch(name, advance)

    def fetch(self, name: str, advance: Advance = lambda _: None) -> Path:
        path, found = self.place_of(name), self.at_hand(name)
        self.has_begun |= name.lower().endswith(_WEIGHT_SUFFIXES)
        if found is None and not (self._download(name, advance) or self._download(name, advance)):
            raise ResourceError(
                f"{name} arrived damaged twice, and is removed. Check any proxy or mirror, and "
                "run the command again."
            )
        if found and found != path:
            path.unlink(missing_ok=True)
            path.symlink_to(found.resolve())
        return path

    def _download(self, name: str, advance: Advance) -> bool:
        """Whether it matches the hub's checksum."""
        partial, remote = self.note(name, "partial"), self.hub.describe(name)
        with partial.open("a+b") as file:
            if file.tell() > remote.size:
                file.truncate(0)
            file.seek(0)
            digest = hashlib.file_digest(file, "sha256")
            for chunk in self.hub.stream(name, file.tell(), remote.size):
                advance(len(chunk))
                file.write(chunk)
                digest.update(chunk)
            file.flush()
            os.fsync(file.fileno())
        if remote.sha256 not in (None, digest.hexdigest()):
            partial.unlink()
            return False
        partial.replace(self.place_of(name))
        return True

    def keep(self, reporter: Reporter) -> Path:
        """Completes the folder, and moves it to where it stays."""
        self.fetch_all([*self.small_files(), *self.weights()], reporter)
        for note in self.folder.glob(".*"):
            note.unlink()
        kept = self._slot.root / SOURCE
        for earlier in (kept / self.folder.name).glob("*"):  # another of its GGUF files, say
            if earlier.exists() and not self.place_of(earlier.name).exists():
                earlier.replace(self.place_of(earlier.name))
        shutil.rmtree(kept, ignore_errors=True)
        kept.mkdir()
        return self.folder.replace(kept / self.folder.name)
