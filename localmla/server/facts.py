"""What can be told of a model from its files, without loading it."""

import contextlib
import functools
import hashlib
import math
from typing import NamedTuple

from localmla.chat.encoder import Encoder
from localmla.chat.infill import markers_among
from localmla.chat.markups import choose_markup
from localmla.chat.markups.blocks import BlockMarkup
from localmla.checkpoint.gguf.file import open_gguf
from localmla.checkpoint.inventory import Inventory
from localmla.checkpoint.manifest import read_manifest
from localmla.checkpoint.settings import Settings
from localmla.checkpoint.shards import open_tensors
from localmla.checkpoint.sources import read_architecture, read_config
from localmla.errors import LocalmlaError
from localmla.retrieval.layout import TRANSFORMER_CONFIG
from localmla.store.gguf_install import licence_in
from localmla.store.origin import Origin
from localmla.store.runnable import Runnable
from localmla.worker.stamp import Stamp, bytes_of, stamp_of

_REMEMBERED = 512  # models


class Facts(NamedTuple):
    """Those that a damaged model does not tell are empty."""

    digest: str  # of the files' names, sizes and dates
    file_bytes: int
    format: str
    scheme: str = ""
    family: str = ""
    parameters: int = 0
    max_context: int = 0
    hidden: int = 0
    licence: str = ""


class Skills(NamedTuple):
    template: str = ""
    reasons: bool = False
    fills_gaps: bool = False


def facts_of(model: Runnable) -> Facts:
    return _facts(model, stamp_of(model))


def skills_of(model: Runnable) -> Skills:
    """Of a chat model. It reads the tokenizer, which may take a second."""
    return _skills(model, stamp_of(model))


@functools.lru_cache(_REMEMBERED)
def _facts(model: Runnable, stamp: Stamp) -> Facts:
    digest, is_folder = hashlib.sha256(ascii(sorted(stamp)).encode()), model.path.is_dir()
    facts = Facts(digest.hexdigest(), bytes_of(stamp), "safetensors" if is_folder else "gguf")
    with contextlib.suppress(LocalmlaError, OSError):
        if not is_folder:
            tag, licence = (
                Origin(model.path).gguf_model.tag,
                licence_in(open_gguf(model.path).header),
            )
            facts = facts._replace(scheme=tag.upper(), licence=licence or "")
        elif manifest := read_manifest(model.path):
            facts = facts._replace(scheme=manifest.recipe, licence=manifest.licence or "")
        described = _with_retriever if model.retrieval_kind else _with_chat_model
        facts = described(facts, model)
    return facts


def _with_chat_model(facts: Facts, model: Runnable) -> Facts:
    architecture = read_architecture(model.base or model.path)
    return facts._replace(
        family=architecture.family,
        parameters=sum(math.prod(entry.shape) for entry in Inventory(architecture)),
        max_context=architecture.max_context,
        hidden=architecture.hidden,
    )


def _with_retriever(facts: Facts, model: Runnable) -> Facts:
    config = read_config(model.path)
    own = Settings.read(model.path / TRANSFORMER_CONFIG, optional=True)
    positions = config.whole("max_position_embeddings", 0, least=0)
    return facts._replace(
        scheme="none",
        family=str(config.values.get("model_type", "")),
        parameters=sum(math.prod(tensor.shape) for tensor in open_tensors(model.path).values()),
        max_context=own.whole("max_seq_length", positions, least=0),
        hidden=config.whole("hidden_size", 0, least=0),
    )


@functools.lru_cache(_REMEMBERED)
def _skills(model: Runnable, stamp: Stamp) -> Skills:
    skills = Skills()
    with contextlib.suppress(LocalmlaError, OSError):
        encoder = Encoder(model.base or model.path)
        skills = Skills(fills_gaps=markers_among(encoder.controls) is not None)
        markup = choose_markup(source := encoder.template.source)
        reasons = isinstance(markup, BlockMarkup) or markup.thought[0] in source
        skills = skills._replace(template=source, reasons=reasons)
    return skills
