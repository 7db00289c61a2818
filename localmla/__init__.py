"""Run large mixture-of-experts and latent-attention models on the computer you own.

The names listed here are the whole public interface; every submodule is private.
"""

from localmla.api import Model, load
from localmla.engine.events import Event, Finished, PromptProgress, Token
from localmla.errors import InputError, LocalmlaError, ModelError, ResourceError

__all__ = [
    "Event",
    "Finished",
    "InputError",
    "LocalmlaError",
    "Model",
    "ModelError",
    "PromptProgress",
    "ResourceError",
    "Token",
    "load",
]
