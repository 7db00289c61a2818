"""From a name to a model on disk, of the kind that is asked for."""

import os

from localmla.errors import InputError, ModelError
from localmla.reporting import Reporter
from localmla.retrieval.layout import RetrievalKind
from localmla.sizes import show_file_size
from localmla.store.install import LARGE_DOWNLOAD_BYTES, runnable
from localmla.store.making import Cost
from localmla.store.runnable import Runnable

_KINDS = {
    None: ("a chat model", "load"),
    "embedder": ("an embedder", "load_embedder"),
    "reranker": ("a reranker", "load_reranker"),
}


def at_hand(
    model: str | os.PathLike[str],
    kind: RetrievalKind | None,
    base: str | os.PathLike[str] | None = None,
) -> Runnable:
    source = runnable(model, Reporter(), _refuse_large, base)
    if source.retrieval_kind != kind:
        what, function = _KINDS[source.retrieval_kind]
        raise ModelError(f"{model} is {what}. Load it with localmla.{function}.")
    return source


def _refuse_large(cost: Cost) -> None:
    if cost.download_bytes > LARGE_DOWNLOAD_BYTES:
        raise InputError(
            f"{cost.name} is not installed, and is a download of "
            f"{show_file_size(cost.download_bytes)}. Run `localmla pull {cost.name}` first."
        )
