"""Folders that appear whole or not at all."""

import contextlib
import hashlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from localmla.errors import InputError, ResourceError
from localmla.sizes import show_file_size


def check_unused(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} exists and is not an empty folder. Remove it or name another.")


@contextlib.contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Yields a hidden folder to fill, which takes the name once it is safely on disk."""
    from filelock import FileLock

    folder = folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    partial = folder.with_name(f".{folder.name}.partial")
    lock = partial.with_suffix(".lock")
    with FileLock(lock):
        shutil.rmtree(partial, ignore_errors=True)  # left by a run that was killed
        try:
            check_unused(folder)
            partial.mkdir()
            yield partial
            for path in partial.iterdir():
                with path.open("rb") as file:
                    os.fsync(file.fileno())
            partial.replace(folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
            lock.unlink(missing_ok=True)


def check_space(needs: dict[Path, int]) -> None:
    """The folders need not exist yet, and may share a disk."""
    disks: dict[int, tuple[Path, int]] = {}
    for folder, nbytes in needs.items():
        existing = next(path for path in (folder, *folder.resolve().parents) if path.exists())
        disk = existing.stat().st_dev
        disks[disk] = existing, nbytes + disks.get(disk, (existing, 0))[1]
    for folder, nbytes in disks.values():
        if (free := shutil.disk_usage(folder).free) < nbytes:
            raise ResourceError(
                f"This needs {show_file_size(nbytes)} on the disk of {folder}, and "
                f"{show_file_size(free)} is free. Free some space, or use another disk "
                "(LOCALMLA_HOME, --out)."
            )


def folder_bytes(folder: Path) -> int:
    return sum(path.lstat().st_size for path in folder.rglob("*") if not path.is_dir())


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
