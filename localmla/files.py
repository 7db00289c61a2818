"""Where localmla stores things, and files and folders that appear whole or not at all."""

import contextlib
import hashlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import platformdirs

from localmla.errors import InputError, ResourceError
from localmla.sizes import show_file_size

_PARTIAL = ".partial"
_MOVING = f"{_PARTIAL}.moving"  # names the files on their way out of it, in order


def home() -> Path:
    chosen = os.environ.get("LOCALMLA_HOME")
    return expanded(chosen) if chosen else platformdirs.user_data_path("localmla")


def expanded(path: str | os.PathLike[str]) -> Path:
    """A `~` that names no user stays, as in a shell."""
    return Path(os.path.expanduser(path))  # noqa: PTH111  pathlib's raises on ~notes.txt


def nearest_existing(folder: Path) -> Path:
    """The folder, or the one above it on whose disk it would be made."""
    return next(path for path in (folder, *Path(os.path.realpath(folder)).parents) if path.exists())


def check_unused(folder: Path) -> None:
    ours = _half_moved(folder)
    if folder.exists() and (
        not folder.is_dir()
        or any(not p.name.startswith(_PARTIAL) and p not in ours for p in folder.iterdir())
    ):
        raise InputError(f"{folder} exists and is not an empty folder. Remove it or name another.")


def partial_of(folder: Path) -> Path:
    """Inside a folder that exists, which may be a mount point or someone's working directory."""
    return folder / _PARTIAL if folder.is_dir() else folder.with_name(f".{folder.name}{_PARTIAL}")


def journal_of(partial: Path) -> Path:
    """The file that says how far the work in a partial folder has come."""
    return partial.with_name(f"{partial.name}.journal")


@contextlib.contextmanager
def new_folder(folder: Path, last: str) -> Iterator[Path]:
    """Yields a hidden folder to fill. Its files arrive once safely on disk, `last` last.

    If the work stops after it has written a journal, the next call yields that folder as it was.
    """
    from filelock import FileLock

    folder = Path(os.path.realpath(folder))  # `resolve` raises no OSError on a loop of links
    folder.parent.mkdir(parents=True, exist_ok=True)
    partial = partial_of(folder)
    lock, journal = partial.with_name(f"{partial.name}.lock"), journal_of(partial)
    with FileLock(lock):
        try:
            check_unused(folder)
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
                shutil.rmtree(partial, ignore_errors=True)
            lock.unlink(missing_ok=True)


def start_again(partial: Path) -> None:
    journal_of(partial).unlink(missing_ok=True)
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()


def _publish(partial: Path, folder: Path, last: str) -> None:
    paths = sorted(partial.iterdir(), key=lambda path: path.name == last)
    for path in paths:
        flush(path)
    if partial.parent == folder:
        replace_file(folder / _MOVING, b"/".join(os.fsencode(path.name) for path in paths))
        for path in paths:
            path.replace(folder / path.name)
        (folder / _MOVING).unlink()
    else:
        partial.replace(folder)


def _half_moved(folder: Path) -> list[Path]:
    """The files that had arrived when `_publish` was stopped short of the last."""
    if not (folder / _MOVING).is_file():
        return []
    names = os.fsdecode((folder / _MOVING).read_bytes()).split("/")
    present = {path.name for path in folder.iterdir()}
    return [] if names[-1] in present else [folder / name for name in present & set(names)]


def replace_file(path: Path, data: bytes) -> None:
    """After a crash, the file has its old content or the new."""
    draft = path.with_name(f"{path.name}.localmla-draft")
    try:
        draft.write_bytes(data)
        flush(draft)
        draft.replace(path)
    except OSError as error:
        error.filename = str(path)  # a failed write names none
        raise
    finally:
        draft.unlink(missing_ok=True)


def flush(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


def remove(path: Path, first: str) -> None:
    """A file, a link (and not what it leads to), or a folder, starting with its file `first`."""
    if path.is_dir() and not path.is_symlink():
        (path / first).unlink(missing_ok=True)
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def check_space(*needs: tuple[Path, int]) -> None:
    """The folders need not exist yet, and may share a disk."""
    disks: dict[int, tuple[Path, int]] = {}
    for folder, nbytes in needs:
        existing = nearest_existing(folder)
        disk = existing.stat().st_dev
        disks[disk] = existing, max(0, nbytes) + disks.get(disk, (existing, 0))[1]
    for folder, nbytes in disks.values():
        if (free := shutil.disk_usage(folder).free) < nbytes:
            raise ResourceError(
                f"This needs {show_file_size(nbytes)} on the disk of {folder}, and "
                f"{show_file_size(free)} is free. Free some space, or use another disk "
                "(LOCALMLA_HOME, --out)."
            )


def folder_bytes(folder: Path) -> int:
    return sum(status.st_size for status in _files_in(folder))


def written_bytes(folder: Path) -> int:
    """Without the holes of files that are still being filled."""
    return sum(min(status.st_size, 512 * status.st_blocks) for status in _files_in(folder))


def _files_in(folder: Path) -> Iterator[os.stat_result]:
    for path in folder.rglob("*"):
        with contextlib.suppress(FileNotFoundError):  # a pull may be at work there
            if not path.is_dir():
                yield path.lstat()


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
