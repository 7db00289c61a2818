"""Writes what a GGUF file says about chatting as the files of a model folder."""

import contextlib
import json
from pathlib import Path
from typing import Any

from localmla.chat.gguf.source import GgufSource
from localmla.chat.template import DEFAULT
from localmla.errors import ModelError


def write_chat_files(gguf_file: Path, out: Path) -> None:
    """The folder `out` then gives the same prompts, end tokens and sampling as the file."""
    source = GgufSource(gguf_file)
    config: dict[str, Any] = {
        **source.names,
        "add_bos_token": source.adds_bos,
        "tokenizer_class": "PreTrainedTokenizerFast",
    }
    with contextlib.suppress(ModelError):  # a base model has no template
        templates = source.templates()
        listed = [{"name": name, "template": text} for name, text in templates.items()]
        config["chat_template"] = templates[DEFAULT] if list(templates) == [DEFAULT] else listed
    ends = sorted(source.end_tokens()) or None
    generation = {**source.generation_config().values, "eos_token_id": ends}
    (out / "tokenizer.json").write_text(source.pipeline.to_str(), "utf-8")
    for name, values in {"tokenizer_config": config, "generation_config": generation}.items():
        (out / f"{name}.json").write_text(json.dumps(values, indent=2) + "\n", "utf-8")
