"""How much of a model is an n-gram table, which takes disk but no memory."""

import contextlib
from collections.abc import Mapping
from pathlib import Path

from localmla.checkpoint.config import parse_architecture
from localmla.checkpoint.gguf.file import open_gguf, parts_of
from localmla.checkpoint.gguf.header import Header, read_leading_metadata
from localmla.checkpoint.gguf.names import NGRAM_TABLE
from localmla.checkpoint.inventory import Entry, Inventory
from localmla.checkpoint.settings import Settings
from localmla.checkpoint.shards import OpenFile, open_tensors
from localmla.checkpoint.sources import kind_of, read_config
from localmla.errors import LocalmlaError
from localmla.formats.format import Format


def may_have_table(gguf_architecture: str) -> bool:
    return gguf_architecture.startswith("qwen4")


def table_bytes_in(header: Header) -> int:
    table = header.tensors.get(NGRAM_TABLE)
    return table.span.nbytes if table else 0


def table_bytes_of(config: Settings, formats: Mapping[Entry, Format]) -> int:
    """Once installed. It keeps the source's format, which is bf16 unless `formats` say more."""
    architecture = parse_architecture(config)
    shards = Inventory(architecture).ngram_table(architecture.ngram_layer or 0)
    return sum(formats.get(each, Format("bfloat16")).stored_bytes(*each.shape) for each in shards)


def table_bytes_at(path: Path) -> int:
    """Of a folder or a GGUF file. Only a model that may have a table has its tensors listed."""
    with contextlib.suppress(LocalmlaError, OSError):  # loading it will say what is wrong
        if kind_of(path) == "gguf":
            is_worth_it = may_have_table(_architecture_of(path))
            return table_bytes_in(open_gguf(path).header) if is_worth_it else 0
        if read_config(path).items("ple_layer_ids"):
            tensors = open_tensors(path).items()
            return sum(each.span.nbytes for name, each in tensors if ".ngram_embedding." in name)
    return 0


def _architecture_of(gguf: Path) -> str:
    first = parts_of(gguf)[0]
    metadata = read_leading_metadata(OpenFile(first).fill, first.stat().st_size, first.name)
    return metadata.text("general.architecture", "")
