"""Locks that the system lifts however their process ends."""

import fcntl
from pathlib import Path
from typing import IO


def try_to_lock(path: Path) -> IO[bytes] | None:
    """Held until the file is closed. None if someone else has it.

    This is for callers that cannot wait for filelock to be imported.
    """
    file = path.open("ab")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        file.close()
        return None
    return file


def wait_for_lock(path: Path, *, is_shared: bool) -> IO[bytes]:
    """Held until the file is closed. filelock has no lock that several processes share."""
    file = path.open("ab")
    fcntl.flock(file, fcntl.LOCK_SH if is_shared else fcntl.LOCK_EX)
    return file
