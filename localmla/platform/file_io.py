"""Reading and writing at an offset of a file."""

import os
from pathlib import Path


def read_at(descriptor: int, buffer: memoryview, offset: int) -> int:
    """Returns the count of bytes. Any number of threads may share the descriptor."""
    return os.preadv(descriptor, [buffer], offset)


def open_for_scattered_reads(path: Path) -> int:
    """A descriptor whose reads bring in no neighbouring pages."""
    descriptor = os.open(path, os.O_RDONLY)
    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
    return descriptor


def start_writeback(descriptor: int, offset: int, nbytes: int) -> None:
    """Sends written bytes on their way to the disk, so that a flush has little to wait for."""
    os.posix_fadvise(descriptor, offset, nbytes, os.POSIX_FADV_DONTNEED)
