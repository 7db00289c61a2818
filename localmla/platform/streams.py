"""Standard streams that are closed, full, or no longer read."""

import io
import os
import sys
from typing import TYPE_CHECKING

from localmla.errors import ResourceError

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

_STDIN, _STDOUT, _STDERR = range(3)


class _Output(io.FileIO):
    """A result fails once. The rest of it is dropped, so that Python's last flush succeeds."""

    has_failed = False

    def write(self, data: "ReadableBuffer", /) -> int:
        size = memoryview(data).nbytes
        try:
            return size if self.has_failed else super().write(data)
        except OSError as error:
            if self.fileno() == _STDERR:  # a notice that cannot be shown stops no work
                return size
            self.has_failed = True
            if isinstance(error, BrokenPipeError):  # the reader has had enough, as `head` does
                raise
            raise ResourceError(
                f"The output cannot be written: {error.strerror}. Send it elsewhere."
            ) from None


def mend_standard_streams() -> None:
    """A closed stream becomes the null device, or the next file to open would take its number."""
    for number in (_STDIN, _STDOUT, _STDERR):
        try:
            os.fstat(number)
        except OSError:
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)  # takes the lowest number
    if sys.stdout is sys.__stdout__:
        sys.stdout = _text_stream(_STDOUT)
    if sys.stderr is sys.__stderr__:
        sys.stderr = _text_stream(_STDERR)


def _text_stream(number: int) -> io.TextIOWrapper:
    encoding = getattr(sys.__stdout__ or sys.__stderr__, "encoding", None)
    binary = io.BufferedWriter(_Output(number, "w", closefd=False))
    return io.TextIOWrapper(binary, encoding, "backslashreplace", line_buffering=True)
