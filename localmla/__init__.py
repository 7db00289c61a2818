"""Run large mixture-of-experts and latent-attention models on the computer you own.

The names listed here are the whole public interface; every submodule is private.
"""

from localmla.api.model import Model, load
from localmla.api.replies import Reply, Stream, ToolCall
from localmla.api.retrieval import Embedder, Ranked, Reranker, load_embedder, load_reranker
from localmla.chat.updates import Score
from localmla.engine.events import Event, Finished, PromptProgress, Token
from localmla.errors import InputError, LocalmlaError, ModelError, ResourceError

__all__ = [
    "Embedder",
    "Event",
    "Finished",
    "InputError",
    "LocalmlaError",
    "Model",
    "ModelError",
    "PromptProgress",
    "Ranked",
    "Reply",
    "Reranker",
    "ResourceError",
    "Score",
    "Stream",
    "Token",
    "ToolCall",
    "load",
    "load_embedder",
    "load_reranker",
]
