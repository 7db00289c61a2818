"""What `list` says of a held model, from the start of its header alone."""

from pathlib import Path
from typing import Any, NamedTuple

from localmla.chat.files import VOCABULARIES
from localmla.checkpoint.config import parse_architecture
from localmla.checkpoint.families import FAMILIES
from localmla.checkpoint.gguf.dialects import OTHER_SPELLINGS
from localmla.checkpoint.gguf.families import GGUF_FAMILIES
from localmla.checkpoint.gguf.header import read_leading_metadata
from localmla.checkpoint.settings import Settings
from localmla.checkpoint.shards import OpenFile, weight_files
from localmla.errors import LocalmlaError
from localmla.store.apps.held import Held
from localmla.store.apps.reading import entries_of, list_in, size_of, small_json, text_in
from localmla.store.tables import may_have_table, table_bytes_at

# llama.cpp's names of models that write no replies: of images, embeddings and speech.
_NO_CHAT = ("clip", "bert", "embed", "encoder", "whisper", "tokenizer-dec", "flux", "sdxl")
_WRITERS = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel")


class Survey(NamedTuple):
    size_bytes: int
    problem: str = ""  # for which it cannot run
    table_bytes: int = 0  # of an n-gram table, for which alone more of a header is read


def survey(model: Held) -> Survey | None:
    """None if it is no chat model."""
    sizes = {part: size_of(part) for part in model.parts}
    size = sum(filter(None, sizes.values()))
    if model.problem:
        return Survey(size, model.problem)
    if missing := [part for part, nbytes in sizes.items() if nbytes is None]:
        return Survey(size, f"The part {missing[0].name} is missing.")
    try:
        return _of_gguf(model.path, size) if model.parts else _of_folder(model.path)
    except LocalmlaError as error:
        return Survey(size, str(error))
    except OSError as error:
        return Survey(size, f"It cannot be read: {error.strerror}.")


def _of_gguf(path: Path, size: int) -> Survey | None:
    metadata = read_leading_metadata(OpenFile(path).fill, path.stat().st_size, "The file")
    architecture = metadata.text("general.architecture", "")
    if (
        metadata.text("general.type", "model") != "model"
        or metadata.values.get(f"{architecture}.pooling_type") not in (None, 0)
        or any(word in architecture for word in _NO_CHAT)
    ):
        return None
    if OTHER_SPELLINGS.get(architecture, architecture) not in GGUF_FAMILIES:
        return Survey(size, f"localmla does not run the architecture {architecture!r:.60}.")
    return Survey(size, table_bytes=table_bytes_at(path) if may_have_table(architecture) else 0)


def _of_folder(folder: Path) -> Survey | None:
    config, present = small_json(folder / "config.json"), {e.name for e in entries_of(folder)}
    # modules.json marks an embedding model of sentence-transformers.
    if "modules.json" in present or not _writes_text(config):
        return None
    sizes = [size_of(folder / name) for name in weight_files(present, folder.joinpath)]
    size = sum(filter(None, sizes))
    try:
        parse_architecture(Settings(config, "config.json"))
    except LocalmlaError as error:
        return Survey(size, str(error))
    if None in sizes or not present.intersection(VOCABULARIES):
        return Survey(size, "Its download is not whole.")
    return Survey(size, table_bytes=table_bytes_at(folder))


def _writes_text(config: Any) -> bool:
    if not (classes := list_in(config, "architectures")):
        return text_in(config, "model_type").removesuffix("_text") in FAMILIES
    is_decoder = not config.get("is_encoder_decoder")
    return is_decoder and any(str(name).endswith(_WRITERS) for name in classes)
