"""How offloading tells the engine that a step must run again."""

from localmla.errors import ResourceError


class StepLostError(ResourceError):
    """The steps in flight gave no usable output. Nothing of them was committed."""
