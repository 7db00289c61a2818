"""The C library's heap."""

import ctypes


def trim_heap() -> None:
    """Returns freed memory to the system. glibc would keep it for the thread that last used it."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # only glibc has it, or needs it
        trim(0)
