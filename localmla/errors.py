"""Errors that a user can act on. Each message names the cause and the fix."""


class LocalmlaError(Exception):
    """The base of every error that localmla reports without a traceback."""


class ModelError(LocalmlaError):
    """A model is missing, damaged or not supported."""


class InputError(LocalmlaError, ValueError):
    """A prompt, message or option is not usable."""


class ResourceError(LocalmlaError):
    """The machine lacks the memory, disk or device for the job."""
