"""Files and folders that no other user can read."""

import errno
import os
from pathlib import Path


def make_private_folder(folder: Path) -> None:
    """Creates it or closes it to others. One that belongs to another user is refused."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    status = folder.stat()
    if status.st_uid != os.geteuid():
        raise PermissionError(errno.EPERM, "It belongs to another user", str(folder))
    if status.st_mode & 0o077:
        folder.chmod(0o700)


def file_in_memory(content: bytes) -> Path:
    """The path leads to the file only in this process, and in any program that it becomes."""
    descriptor = os.memfd_create("localmla", 0)
    os.write(descriptor, content)
    return Path(f"/proc/self/fd/{descriptor}")
