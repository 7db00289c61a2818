"""Opens a source of any kind as a checkpoint."""

from pathlib import Path

from localmla.checkpoint.lora import MergedCheckpoint
from localmla.checkpoint.reader import Checkpoint
from localmla.checkpoint.shards import Stored
from localmla.checkpoint.sources import kind_of
from localmla.errors import InputError


def open_source(
    path: Path, base: Path | None = None, tensors: dict[str, Stored] | None = None
) -> Checkpoint:
    """A GGUF file takes its config and tokenizer from `base`. An adapter is merged into it.

    `tensors` stand in for the weight files of the model, or of an adapter's base.
    """
    kind = kind_of(path)
    if kind == "model":
        if base:
            raise InputError(f"{path} is a whole model. Leave out --base.")
        return Checkpoint(path, tensors)
    if base is None:
        need = "a model to be merged into" if kind == "adapter" else "a config and a tokenizer"
        raise InputError(f"{path} needs {need}. Name the original model with --base MODEL.")
    if kind == "adapter":
        return MergedCheckpoint(path, base, tensors)
    from localmla.checkpoint.gguf_model import GgufCheckpoint  # slow to import

    return GgufCheckpoint(path, base)
