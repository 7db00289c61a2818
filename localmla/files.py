"""Where localmla stores things, and how it writes, measures and deletes files."""

import contextlib
import hashlib
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import platformdirs

from localmla.errors import ResourceError
from localmla.sizes import show_file_size

DRAFT_SUFFIX = ".localmla-draft"


def home() -> Path:
    chosen = os.environ.get("LOCALMLA_HOME")
    return expanded(chosen) if chosen else platformdirs.user_data_path("localmla")


def expanded(path: str | os.PathLike[str]) -> Path:
    """A `~` that names no user stays, as in a shell."""
    return Path(os.path.expanduser(path))  # noqa: PTH111  pathlib's raises on ~notes.txt


def nearest_existing(folder: Path) -> Path:
    """The folder, or the one above it on whose disk it would be made."""
    return next(path for path in (folder, *Path(os.path.realpath(folder)).parents) if path.exists())


def replace_file(path: Path, data: bytes) -> None:
    """After a crash, the file has its old content or the new."""
    draft = path.with_name(path.name + DRAFT_SUFFIX)
    try:
        if draft.is_symlink():  # writing would change the file that it leads to
            draft.unlink()
        draft.write_bytes(data)
        flush(draft)
        draft.replace(path)
    except OSError as error:
        error.filename = str(path)  # a failed write names none
        raise
    finally:
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def holding_lock(path: Path, before_waiting: Callable[[], None]) -> Iterator[None]:
    """Against other processes and threads. One thread may nest it."""
    from filelock import FileLock, Timeout

    lock = FileLock(path, is_singleton=True)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        before_waiting()
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def flush(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


def is_plain_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def plain_files(folder: Path) -> dict[str, Path]:
    """By name. A link is no plain file, and a link to a folder holds none."""
    if not is_plain_folder(folder):
        return {}
    with os.scandir(folder) as entries:
        return {e.name: folder / e.name for e in entries if e.is_file(follow_symlinks=False)}


def with_folder(folder: Path, paths: Sequence[Path]) -> list[Path]:
    """The paths, and then the folder too, if deleting them would leave it empty."""
    emptied = is_plain_folder(folder) and set(folder.iterdir()) <= set(paths)
    return [*paths, folder] if emptied else list(paths)


def delete(paths: Iterable[Path]) -> None:
    """Each by name and in turn: a link and not what it leads to, and a folder only if empty.

    Nothing in localmla deletes a tree, since any tree may hold something of the user's.
    """
    for path in paths:
        if not is_plain_folder(path):
            path.unlink(missing_ok=True)
        elif not any(path.iterdir()):
            path.rmdir()


def in_short(names: Sequence[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(names[:3]) + more


def on_same_disk(one: Path, other: Path) -> bool:
    return nearest_existing(one).stat().st_dev == nearest_existing(other).stat().st_dev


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
    return sum(status.st_size for status in _statuses(folder.rglob("*")))


def written_bytes(folder: Path) -> int:
    return disk_bytes(folder.rglob("*"))


def disk_bytes(paths: Iterable[Path]) -> int:
    """Without the holes of files that are still being filled."""
    return sum(min(status.st_size, 512 * status.st_blocks) for status in _statuses(paths))


def _statuses(paths: Iterable[Path]) -> Iterator[os.stat_result]:
    for path in paths:
        with contextlib.suppress(FileNotFoundError):  # a pull may be at work there
            if not path.is_dir():
                yield path.lstat()


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
