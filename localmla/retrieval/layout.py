"""The files of a model in sentence-transformers' layout. Nothing here needs that package.

A module's files lie in a folder of its own, as `1_Pooling/config.json`. An installed model is one
flat folder, in which that file is `1_Pooling.config.json`.
"""

import contextlib
import json
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, Literal, NamedTuple

from localmla.checkpoint.settings import MAX_JSON_BYTES, Settings
from localmla.checkpoint.shards import refuse_lfs_pointer, weight_files
from localmla.errors import ModelError

RetrievalKind = Literal["embedder", "reranker"]
Fetch = Callable[[str], Path]  # a file of the model's top folder, by its name

MODULES, WEIGHTS = "modules.json", "model.safetensors"
MODEL_CONFIG, TRANSFORMER_CONFIG = "config_sentence_transformers.json", "sentence_bert_config.json"
_BESIDE_WEIGHTS = (
    MODULES,
    MODEL_CONFIG,
    TRANSFORMER_CONFIG,
    "added_tokens.json",
    "chat_template.jinja",
    "config.json",
    "merges.txt",
    "sentencepiece.bpe.model",
    "special_tokens_map.json",
    "spiece.model",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.json",
    "vocab.txt",
)
# The modules that may follow the transformer. They load nothing but JSON and safetensors.
_LATER_CLASSES = ("Pooling", "Normalize", "Dense", "LayerNorm", "LogitScore")
_MODULE_TYPE = re.compile(r"sentence_transformers(?:\.[a-z_]+){0,3}\.(\w+)", re.ASCII)
_MODULE_FOLDER = re.compile(r"\w{1,64}", re.ASCII)
_MAX_MODULES = 16


class Module(NamedTuple):
    type: str  # the dotted name of its class
    folder: str  # empty for the transformer


def flat_name(name: str) -> str:
    return name.replace("/", ".")


def kind_among(present: Collection[str], fetch: Fetch) -> RetrievalKind | None:
    """None for any other model."""
    if MODULES in present:
        stated = Settings.read(fetch(MODEL_CONFIG)).values if MODEL_CONFIG in present else {}
        return "reranker" if stated.get("model_type") == "CrossEncoder" else "embedder"
    if "config.json" not in present:
        return None
    refuse_lfs_pointer(config := fetch("config.json"))
    classes = Settings.read(config).items("architectures")
    return (
        "reranker" if any(str(c).endswith("ForSequenceClassification") for c in classes) else None
    )


def retrieval_kind(path: Path) -> RetrievalKind | None:
    """A model that is damaged is none, and whoever opens it reports the damage."""
    with contextlib.suppress(ModelError, OSError):
        present = [
            name for name in (MODULES, MODEL_CONFIG, "config.json") if (path / name).exists()
        ]
        return kind_among(present, path.joinpath)
    return None


def read_modules(path: Path) -> list[Module]:
    """Refuses a model that would have any other code run."""
    listed: Any = None
    with path.open("rb") as file, contextlib.suppress(ValueError, RecursionError):
        listed = json.loads(file.read(MAX_JSON_BYTES))
    is_list = isinstance(listed, list) and 0 < len(listed) <= _MAX_MODULES
    if not (is_list and all(isinstance(each, dict) for each in listed)):
        raise ModelError(
            f"{MODULES} is no list of 1 to {_MAX_MODULES} modules. Mend or replace it."
        )
    modules = [Module(str(each.get("type")), str(each.get("path"))) for each in listed]
    for number, module in enumerate(modules):
        match = _MODULE_TYPE.fullmatch(module.type)
        if not match or match[1] not in (_LATER_CLASSES if number else ("Transformer",)):
            raise ModelError(
                f"This model has the module {module.type[:100]!r}. localmla runs no code from a "
                "model, and of sentence-transformers' modules only a Transformer, followed by any "
                f"of {', '.join(_LATER_CLASSES)}. Choose another model."
            )
        if not (_MODULE_FOLDER.fullmatch(module.folder) if number else module.folder == ""):
            raise ModelError(
                f"{MODULES} puts a module in {module.folder[:100]!r}. localmla needs the first in "
                "the model's own folder, and each other in a folder straight below it."
            )
    return modules


def model_files(present: Collection[str], fetch: Fetch) -> list[str]:
    """All that may be read, by their names in the original layout. No pickle is among them."""
    stated = Settings.read(fetch(MODEL_CONFIG)).values if MODEL_CONFIG in present else {}
    if (kind := stated.get("model_type")) not in (None, "SentenceTransformer", "CrossEncoder"):
        raise ModelError(
            f"This is a {kind!r:.60}. localmla runs dense embedders and cross-encoders."
        )
    if "config.json" not in present:
        raise ModelError("This model has no config.json. Name a whole model.")
    index = f"{WEIGHTS}.index.json"
    has_weights = WEIGHTS in present or index in present
    shards = weight_files({WEIGHTS, index}.intersection(present), fetch) if has_weights else []
    if not shards or not all(name.endswith(".safetensors") for name in shards):
        raise ModelError(
            f"This model has no {WEIGHTS}, and localmla opens no pickle of an embedder or a "
            "reranker. Choose a copy in safetensors."
        )
    wanted = [*_BESIDE_WEIGHTS, index]
    for module in read_modules(fetch(MODULES))[1:] if MODULES in present else ():
        wanted += [f"{module.folder}/config.json", f"{module.folder}/{WEIGHTS}"]
    found = (name for name in wanted if name in present or flat_name(name) in present)
    return list(dict.fromkeys([*found, *shards]))


def files_in(folder: Path) -> dict[str, Path]:
    """`model_files` with their paths, in a folder of either layout."""
    paths = [*folder.glob("*"), *folder.glob("[!.]*/*")]
    present = {path.relative_to(folder).as_posix(): path for path in paths if path.is_file()}
    names = model_files(present, folder.joinpath)
    files = {name: present.get(name) or folder / flat_name(name) for name in names}
    for path in files.values():
        if not path.is_file():
            raise ModelError(f"{folder} has no {path.name}. Download the model again.")
        refuse_lfs_pointer(path)
    return files
