"""Errors that a user can act on. Each message names the cause and the fix."""

import contextlib
from collections.abc import Iterator


class LocalmlaError(Exception):
    """The base of every error that localmla reports without a traceback."""

    reason: str = ""  # for a log: the cause as a clause, which quotes nothing of a request


class ModelError(LocalmlaError):
    """A model is missing, damaged or not supported."""


class InputError(LocalmlaError, ValueError):
    """A prompt, message or option is not usable."""


class ResourceError(LocalmlaError):
    """The machine lacks the memory, disk or device for the job."""


@contextlib.contextmanager
def refusing_because(reason: str) -> Iterator[None]:
    """Gives an error that is raised inside this `reason`, unless it has one."""
    try:
        yield
    except LocalmlaError as error:
        error.reason = error.reason or reason
        raise
