"""Ctrl-C at a chosen line of the product."""

import contextlib
import itertools
import sys

from localmla.checkpoint.reader import Checkpoint


@contextlib.contextmanager
def interrupted_at(number, source):
    """Before the line of that number among those that run in files with `source` in their path.

    Yields a list, which afterwards holds the interrupt if the code got that far.
    """
    lines, caught, before = itertools.count(), [], sys.gettrace()

    def on_line(frame, event, argument):
        if event == "line" and next(lines) == number:
            raise KeyboardInterrupt
        return on_line

    def on_call(frame, event, argument):
        code = frame.f_code  # Python ignores an error in a generator expression that it closes
        return on_line if source in code.co_filename and code.co_name != "<genexpr>" else None

    sys.settrace(on_call)
    try:
        yield caught
    except KeyboardInterrupt as interrupt:
        caught.append(interrupt)
    finally:
        sys.settrace(before)


def interrupt_first_read(monkeypatch, last):
    """Ctrl-C comes when a checkpoint is first asked for this matrix. Returns all that are."""
    read, seen = Checkpoint.matrix, []

    def read_or_stop(checkpoint, entry):
        seen.append(entry)
        if entry == last and seen.count(last) == 1:
            raise KeyboardInterrupt
        return read(checkpoint, entry)

    monkeypatch.setattr(Checkpoint, "matrix", read_or_stop)
    return seen
