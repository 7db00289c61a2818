"""What a Modelfile has set for one of Ollama's models, from the layers beside its weights."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from localmla.chat.messages import read_messages
from localmla.chat.presets import Presets
from localmla.chat.stops import checked_stops
from localmla.engine.request import Sampling
from localmla.errors import InputError
from localmla.store.apps.reading import small_text

_SAMPLING = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repeat_penalty": "repetition_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "seed": "seed",
}
_HEEDED = ("system", "params", "messages", "license")
_TEMPLATE = "its Go template (the file's own template stands in)"
_IN_WORDS = {
    "template": _TEMPLATE,
    "prompt": _TEMPLATE,
    "projector": "its image projector",
    "draft": "its draft model",
}


class UnusableLayerError(Exception):
    """Without the layer, it would not be the model that its name stands for."""


def read_presets(layers: Mapping[str, Sequence[Path]]) -> tuple[Presets, tuple[str, ...]]:
    """Also what localmla has no use for, in words."""
    try:
        parameters = dict(json.loads(_text(layers, "params") or "{}"))
        stop = tuple(checked_stops(parameters.pop("stop", None) or ()))
        messages = json.loads(_text(layers, "messages") or "[]")
        leading = tuple(read_messages(messages)) if messages else ()
    except (ValueError, TypeError, RecursionError):
        raise UnusableLayerError("Its parameters or messages are damaged. Pull it again.") from None
    length = parameters.pop("num_predict", None)
    max_tokens = length if type(length) is int and length > 0 else None  # or it means no limit
    usable = [name for name, value in parameters.items() if _is_usable(name, value)]
    sampling = {_SAMPLING[name]: parameters.pop(name) for name in usable}
    others = [
        _IN_WORDS.get(kind, f"its {kind[:40]} layer") for kind in layers if kind not in _HEEDED
    ]
    unused = (*others, *(f"{name!s:.40} {value!s:.40}" for name, value in parameters.items()))
    return Presets(_text(layers, "system"), leading, stop, max_tokens, sampling), unused


def _text(layers: Mapping[str, Sequence[Path]], kind: str) -> str:
    text = small_text(layers[kind][-1]) if kind in layers else ""
    if text is None:
        raise UnusableLayerError(f"Its {kind} layer is missing or cannot be read. Pull it again.")
    return text


def _is_usable(name: str, value: Any) -> bool:
    try:
        Sampling(**{_SAMPLING[name]: value})
    except (KeyError, InputError):
        return False
    return True
