"""Opens a source of any kind as a checkpoint."""

from pathlib import Path

from localmla.checkpoint.lora import MergedCheckpoint
from localmla.checkpoint.reader import Checkpoint
from localmla.checkpoint.shards import Stored
from localmla.checkpoint.sources import kind_of
from localmla.errors import InputError


def open_source(
    path: Path,
    base: Path | None = None,
    tensors: dict[str, Stored] | None = None,
    to_convert: bool = False,
) -> Checkpoint:
    """An adapter is merged into `base`. A GGUF file takes its config and tokenizer from it.

    `tensors` stand in for the weight files of the model, or of an adapter's base. `to_convert`
    gives a GGUF file's matrices in shapes and formats that a folder can hold.
    """
    kind = kind_of(path)
    if kind == "model" and base:
        raise InputError(f"{path} is a whole model. Leave out --base.")
    if kind != "adapter":
        return Checkpoint(path, tensors if kind == "model" else None, base, to_convert)
    if base is None:
        raise InputError(
            f"{path} needs a model to be merged into. Name the original model with --base MODEL."
        )
    return MergedCheckpoint(path, base, tensors)
