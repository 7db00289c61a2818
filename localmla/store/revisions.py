"""A folder of files from the hub, as REVISION/NAME, with a record of which ones localmla wrote."""

import contextlib
import json
import os
import re
import zlib
from collections.abc import Iterable
from pathlib import Path

from localmla.chat.files import CHAT_FILES
from localmla.checkpoint.manifest import MANIFEST, MODEL_CARD
from localmla.checkpoint.quantization import PACKING_FILES
from localmla.checkpoint.shards import is_file_name, weight_files
from localmla.checkpoint.sources import ADAPTER_CONFIG
from localmla.errors import InputError, ModelError
from localmla.files import DRAFT_SUFFIX, is_plain_folder, plain_files, replace_file, with_folder
from localmla.quant.extras import LICENCE_FILE

RECORD = ".localmla-files.json"
RECORD_VERSION = 1

_SMALL_FILES = {"config.json", MANIFEST, MODEL_CARD, ADAPTER_CONFIG, *CHAT_FILES, *PACKING_FILES}
_NOTE = re.compile(rf"\..+\.(partial|used|\d+\.(piece|excerpt))({re.escape(DRAFT_SUFFIX)})?")
_COMMIT = re.compile(r"[0-9a-f]{40}")
_USUAL_WEIGHTS = re.compile(
    r"((pytorch_|adapter_|gptq_)?model([-.]?\d[\w.-]*|\.safetensors-[\w-]*)?"
    r"\.(safetensors|bin)(\.index\.json)?|.*\.(?i:gguf))"
)


def is_small_file(name: str) -> bool:
    """Whether it is a config, a tokenizer, a licence or a model card."""
    return name in _SMALL_FILES or bool(LICENCE_FILE.fullmatch(name))


def note_of(folder: Path, file: str, kind: str) -> Path:
    """A hidden file of ours about a file of the repository, such as a piece of it."""
    note = folder / f".{file.rpartition('/')[2]}.{kind}"
    assert _NOTE.fullmatch(note.name), "`rm` would not know it"
    return note


class Revisions:
    """An unfinished download, or a kept source. A name is recorded before its file is written."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def names(self) -> dict[str, set[str]]:
        """Our files by revision, whether or not they have arrived."""
        if record := plain_files(self.folder).get(RECORD):
            with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
                return _read(record)
        return self._unrecorded()

    def _unrecorded(self) -> dict[str, set[str]]:
        """Where the record is damaged or was never kept: what a pull fetches, under a commit."""
        folders = self.folder.iterdir() if is_plain_folder(self.folder) else ()
        return {
            folder.name: _fetched_by_a_pull(folder)
            for folder in folders
            if _COMMIT.fullmatch(folder.name) and is_plain_folder(folder)
        }

    def claim(self, revision: str, names: Iterable[str]) -> Path:
        """Records files that are about to be written, and returns their folder."""
        folder, recorded = self.folder / revision, self.names()
        new = set(names) - recorded.get(revision, set())
        links = [path for path in (self.folder, folder) if path.is_symlink()]
        if taken := links or [folder / name for name in new if os.path.lexists(folder / name)]:
            raise InputError(
                f"{taken[0]} is in the way of a download, and localmla did not make it. Move it."
            )
        if new or revision not in recorded or not (self.folder / RECORD).exists():
            self.folder.mkdir(parents=True, exist_ok=True)
            self._write({**recorded, revision: recorded.get(revision, set()) | new})
        folder.mkdir(exist_ok=True)
        return folder

    def forget_missing(self) -> None:
        """Or a file that the user later gives one of those names would pass for ours."""
        present = {
            revision: {name for name in names if os.path.lexists(self.folder / revision / name)}
            for revision, names in self.names().items()
        }
        self._write({revision: names for revision, names in present.items() if names})

    def files_of(self, revision: str) -> list[Path]:
        """Ours that are there, with our notes. Some may be our links into the user's hub cache."""
        folder, names = self.folder / revision, self.names().get(revision)
        if names is None or not is_plain_folder(folder):
            return []
        paths = (path for path in folder.iterdir() if not is_plain_folder(path))
        return sorted(path for path in paths if path.name in names or _NOTE.fullmatch(path.name))

    def paths_of(self, revision: str) -> list[Path]:
        return with_folder(self.folder / revision, self.files_of(revision))

    def paths(self) -> list[Path]:
        """All that is ours, in the order in which it can be deleted."""
        paths = [path for revision in self.names() for path in self.paths_of(revision)]
        files = plain_files(self.folder)
        record = [files[name] for name in (RECORD + DRAFT_SUFFIX, RECORD) if name in files]
        return with_folder(self.folder, [*paths, *record])

    def _write(self, names: dict[str, set[str]]) -> None:
        files = {revision: sorted(each) for revision, each in names.items()}
        record = {"version": RECORD_VERSION, "files": files}
        replace_file(self.folder / RECORD, json.dumps({**record, "crc32": _seal(record)}).encode())


def _fetched_by_a_pull(folder: Path) -> set[str]:
    present = {path.name for path in folder.iterdir()}
    names = {name for name in present if is_small_file(name) or _USUAL_WEIGHTS.fullmatch(name)}
    with contextlib.suppress(ModelError):  # the index may not have arrived
        names |= present.intersection(weight_files(present, folder.joinpath))
    return names


def _seal(record: object) -> int:
    return zlib.crc32(json.dumps(record).encode())


def _read(path: Path) -> dict[str, set[str]]:
    record = dict(json.loads(path.read_bytes()))
    if record.pop("crc32") != _seal(record) or not all(map(is_file_name, record["files"])):
        raise ValueError("it is damaged")
    if record["version"] > RECORD_VERSION:
        raise ModelError(f"A newer localmla has written {path}. Upgrade this one.")
    return {revision: set(names) for revision, names in record["files"].items()}
