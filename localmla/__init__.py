"""Run large mixture-of-experts and latent-attention models on the computer you own.

The names listed here are the whole public interface; every submodule is private.
"""

from localmla.api.model import Model, load
from localmla.api.replies import Reply, Stream, ToolCall
from localmla.chat.updates import Score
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
    "Reply",
    "ResourceError",
    "Score",
    "Stream",
    "Token",
    "ToolCall",
    "load",
]
