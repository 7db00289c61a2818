"""What sentence-transformers is shown of a model: its weights and data, and no way to run code.

That package and transformers obey settings that name a class to import, a kernel to download or
another model to load. So they get a folder of links, with configs from which those are taken out.
"""

import json
from pathlib import Path
from typing import Any

from localmla.checkpoint.settings import Settings
from localmla.errors import ModelError
from localmla.retrieval.layout import (
    MODEL_CONFIG,
    MODULES,
    TRANSFORMER_CONFIG,
    files_in,
    read_modules,
)

# Of config.json. Scores always go through a sigmoid, so the activation that it names is not used.
_NAMING_CODE = (
    "auto_map",
    "attn_implementation",
    "_attn_implementation",
    "_attn_implementation_internal",
    "experts_implementation",
    "_experts_implementation",
    "_experts_implementation_internal",
    "configuration_files",
    "transformers_weights",
    "sbert_ce_default_activation_function",
    "sentence_transformers",
)
_TRANSFORMER_SETTINGS = (
    "do_lower_case",
    "document_length",
    "max_seq_length",
    "modality_config",
    "module_output_name",
    "processing_kwargs",
    "query_length",
    "transformer_task",
)
_TOKENIZER_SETTINGS = ("model_max_length", "padding_side")
_TEXT_MODALITIES = ("text", "message")  # with any other, a text could be taken for a file or a URL


def stage(model: Path, stage: Path, known_classes: list[str]) -> None:
    """Fills the empty folder `stage`. `known_classes` are those that transformers has."""
    for name, path in files_in(model).items():
        (target := stage / name).parent.mkdir(exist_ok=True)
        if (document := _cleaned(name, path, known_classes)) is None:
            target.symlink_to(path.resolve())
        else:
            target.write_text(json.dumps(document), "utf-8")


def _cleaned(name: str, path: Path, known_classes: list[str]) -> Any:
    """None for a file that can stay as it is."""
    if name == MODULES:
        numbered = enumerate(read_modules(path))
        return [{"idx": n, "name": str(n), "path": m.folder, "type": m.type} for n, m in numbered]
    if name == "config.json":
        return _model_config(Settings.read(path), known_classes)
    if name == TRANSFORMER_CONFIG:
        return _transformer_config(Settings.read(path))
    if name == "tokenizer_config.json":
        values = Settings.read(path).without(("auto_map", "fast_tokenizer_files")).values
        return {key: value for key, value in values.items() if not key.endswith("_file")}
    if name.endswith("/config.json"):
        config = Settings.read(path)
        activation = str(config.values.get("activation_function", "torch.nn.Identity"))
        if not activation.startswith("torch.nn."):
            config.refuse("activation_function", "one of torch.nn")
        return config.values
    return Settings.read(path).values if name == MODEL_CONFIG else None


def _model_config(config: Settings, known_classes: list[str]) -> dict[str, Any]:
    classes = config.items("architectures")
    if "auto_map" in config and not any(name in known_classes for name in classes):
        raise ModelError(
            "This model needs code of its own, and localmla runs none. Choose one whose "
            "architecture transformers has."
        )
    if "quantization_config" in config:
        raise ModelError("This embedder or reranker is quantized. Choose its original.")
    return dict(_without_code(config.values))


def _without_code(value: Any) -> Any:
    """At every depth, since a config may hold that of an inner model."""
    if not isinstance(value, dict):
        return value
    return {key: _without_code(each) for key, each in value.items() if key not in _NAMING_CODE}


def _transformer_config(config: Settings) -> dict[str, Any]:
    modalities = config.section("modality_config")
    for name in modalities.values:
        if (
            name not in _TEXT_MODALITIES
            or modalities.section(name).values.get("method") != "forward"
        ):
            config.refuse("modality_config", "a model that reads only text")
    kept = {key: config.values[key] for key in _TRANSFORMER_SETTINGS if key in config}
    given = {**config.section("tokenizer_args").values, **config.section("processor_kwargs").values}
    return kept | {"processor_kwargs": {k: given[k] for k in _TOKENIZER_SETTINGS if k in given}}
