"""Reading and writing at an offset of a file."""

import os


def read_at(descriptor: int, buffer: memoryview, offset: int) -> int:
    """Returns the count of bytes. Any number of threads may share the descriptor."""
    return os.preadv(descriptor, [buffer], offset)


def start_writeback(descriptor: int, offset: int, nbytes: int) -> None:
    """Sends written bytes on their way to the disk, so that a flush has little to wait for."""
    os.posix_fadvise(descriptor, offset, nbytes, os.POSIX_FADV_DONTNEED)
