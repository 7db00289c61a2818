"""A model's folder or file appears whole or not at all: it is filled under a hidden name first."""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

from localmla.chat.files import CHAT_FILES
from localmla.checkpoint.manifest import MANIFEST, MODEL_CARD
from localmla.checkpoint.settings import MAX_JSON_BYTES
from localmla.errors import InputError
from localmla.files import (
    DRAFT_SUFFIX,
    delete,
    flush,
    holding_lock,
    in_short,
    is_plain_folder,
    plain_files,
    replace_file,
    with_folder,
)
from localmla.quant.extras import LICENCE_FILE
from localmla.reporting import Reporter

PARTIAL = ".partial"
_MOVING = f"{PARTIAL}.moving"  # lists the files that are moving out of the partial folder
_OUTPUT_NAMES = {"config.json", "model.safetensors.index.json", MANIFEST, MODEL_CARD, *CHAT_FILES}
_OUTPUT_SHARD = re.compile(
    r"(model-\d{5}-of-\d{5}|(model|mtp)\.layers\.[\w.]+|model-(experts-\d{5}|queries|hash))\.safetensors"
)
_CHECKSUM_LINE = re.compile(r'"([^"\n]+)": "[0-9a-f]{64}"')


def partial_of(folder: Path) -> Path:
    """Inside a folder that exists, which may be a mount point or someone's working directory."""
    return folder / PARTIAL if folder.is_dir() else _beside(folder)


def _beside(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}{PARTIAL}")


def journal_of(partial: Path) -> Path:
    """The file that says how far the work in a partial folder has come."""
    return partial.with_name(f"{partial.name}.journal")


def _lock_of(partial: Path) -> Path:
    return partial.with_name(f"{partial.name}.lock")


def listed_in(manifest: Path) -> set[str]:
    """The files that a manifest has checksums of. Of a damaged one, those that can be made out."""
    with manifest.open("rb") as file:
        text = file.read(MAX_JSON_BYTES).decode(errors="replace")
    try:
        return set(json.loads(text)["sha256"].keys())
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return set(_CHECKSUM_LINE.findall(text))


def output_files(folder: Path) -> list[Path]:
    """What a quantizer, an export or a copy has written, in a folder that was made for them."""
    files = plain_files(folder)
    copied = listed_in(files[MANIFEST]) if MANIFEST in files else set()
    outputs = [path for name, path in files.items() if name in copied or _is_output(name)]
    return sorted(outputs, key=lambda path: (path.name == MANIFEST, path.name))


def _is_output(name: str) -> bool:
    name = name.removesuffix(DRAFT_SUFFIX)
    return name in _OUTPUT_NAMES or any(p.fullmatch(name) for p in (_OUTPUT_SHARD, LICENCE_FILE))


def unfinished_work(folder: Path) -> list[Path]:
    """What stopped runs have left of `folder`, in the order in which it can be deleted."""
    paths = _work_in(_beside(folder))
    if is_plain_folder(folder):
        notes = plain_files(folder)
        moving = [notes[name] for name in (_MOVING + DRAFT_SUFFIX, _MOVING) if name in notes]
        paths += [*_half_moved(folder), *moving, *_work_in(folder / PARTIAL)]
    return paths


def _work_in(partial: Path) -> list[Path]:
    """A partial folder is ours while our lock or journal lies beside it, so those go last."""
    journal, beside = journal_of(partial).name, plain_files(partial.parent)
    names = (journal + DRAFT_SUFFIX, journal, _lock_of(partial).name)
    marks = [beside[name] for name in names if name in beside]
    return [*with_folder(partial, output_files(partial) if marks else []), *marks]


def check_unused(folder: Path) -> None:
    """Refuses a folder that holds anything but our own unfinished work."""
    real = Path(os.path.realpath(folder))  # `resolve` raises no OSError on a loop of links
    if real.exists() and not real.is_dir():
        raise InputError(f"{folder} exists and is not an empty folder. Remove it or name another.")
    ours, partial = set(unfinished_work(real)), partial_of(real)
    if os.path.lexists(partial) and partial not in ours:
        raise InputError(
            f"localmla works in {partial}, but did not write all that is there. Move that away."
        )
    if others := sorted(path.name for path in real.glob("*") if path not in ours):
        raise InputError(
            f"{folder} exists and is not an empty folder: it holds {in_short(others)}. Move that "
            "away, or choose another name."
        )


@contextlib.contextmanager
def new_folder(folder: Path, last: str, reporter: Reporter) -> Iterator[Path]:
    """Yields a hidden folder to fill. Its files arrive once safely on disk, `last` last.

    If the work stops after it has written a journal, the next call yields that folder as it was.
    """
    folder = Path(os.path.realpath(folder))
    folder.parent.mkdir(parents=True, exist_ok=True)
    check_unused(folder)  # before our lock makes the partial folder look like ours
    partial = partial_of(folder)
    lock, journal = _lock_of(partial), journal_of(partial)
    waiting = f"Waiting for another localmla that is writing {folder}."
    with holding_lock(lock, lambda: reporter.notice(waiting)):
        try:
            check_unused(folder)  # the process that held the lock may have filled it
            for path in _half_moved(folder):
                partial.mkdir(exist_ok=True)
                path.replace(partial / path.name)
            if not (journal.exists() and partial.exists()):
                start_again(partial)
            yield partial
            _publish(partial, folder, last)
            journal.unlink(missing_ok=True)
        finally:
            if not journal.exists():
                delete(with_folder(partial, output_files(partial)))
            lock.unlink(missing_ok=True)


def check_no_file(path: Path) -> None:
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a new file, such as {path / 'model.gguf'}.")
    if os.path.lexists(path):
        raise InputError(f"{path} exists. Move it away, or choose another name.")


@contextlib.contextmanager
def new_file(path: Path, reporter: Reporter) -> Iterator[Path]:
    """Yields a hidden name to write to. The file gets its own once it is safely on disk."""
    check_no_file(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft, lock = path.with_name(f".{path.name}{DRAFT_SUFFIX}"), _lock_of(_beside(path))
    waiting = f"Waiting for another localmla that is writing {path}."
    with holding_lock(lock, lambda: reporter.notice(waiting)):
        try:
            check_no_file(path)  # the process that held the lock may have written it
            draft.unlink(missing_ok=True)  # of a run that was killed
            yield draft
            flush(draft)
            check_no_file(path)  # a move would replace what the user has put there in the meantime
            draft.replace(path)
        except OSError as error:
            error.filename = error.filename or str(path)  # a failed write names none
            raise
        finally:
            draft.unlink(missing_ok=True)
            lock.unlink(missing_ok=True)


def start_again(partial: Path) -> None:
    delete([journal_of(partial), *output_files(partial)])
    partial.mkdir(exist_ok=True)


def _publish(partial: Path, folder: Path, last: str) -> None:
    paths = sorted(output_files(partial), key=lambda path: path.name == last)
    for path in paths:
        flush(path)
    check_unused(folder)  # a move would replace what the user has put there in the meantime
    if partial.parent == folder:
        replace_file(folder / _MOVING, b"/".join(os.fsencode(path.name) for path in paths))
        for path in paths:
            path.replace(folder / path.name)
        (folder / _MOVING).unlink()
    else:
        partial.replace(folder)


def _half_moved(folder: Path) -> list[Path]:
    """The files that had arrived when `_publish` was stopped short of the last."""
    present = plain_files(folder)
    if _MOVING not in present:
        return []
    names = os.fsdecode(present[_MOVING].read_bytes()).split("/")
    return [] if names[-1] in present else [present[name] for name in names if name in present]
