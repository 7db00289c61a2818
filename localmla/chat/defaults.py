"""How a checkpoint wants to be sampled."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from localmla.checkpoint.settings import Settings
from localmla.engine.request import Sampling
from localmla.errors import InputError, ModelError

_CUTS = ("top_k", "top_p", "min_p")
# What -1 means to llama.cpp and vLLM, whose users write it out of habit.
_MINUS_ONE = {"seed": None, "top_k": 0}


def choose_sampling(generation: Settings, chosen: Mapping[str, Any]) -> Sampling:
    """The caller's choices, where None is no choice, over those of `generation_config.json`."""
    known = [field.name for field in fields(Sampling)]
    if unknown := chosen.keys() - known:
        raise InputError(f"{min(unknown)} is no sampling setting. They are {', '.join(known)}.")
    chosen = {name: value for name, value in chosen.items() if value is not None}
    defaults = {name: generation.values[name] for name in known if name in generation}
    samples = generation.flag("do_sample", "temperature" in defaults)
    if samples or chosen.keys() & _CUTS:
        defaults.setdefault("temperature", 1.0)
    else:
        defaults["temperature"] = 0.0
    try:
        _sampling(defaults)
    except InputError as error:
        raise ModelError(f"{generation.origin}: {error}") from None
    return _sampling({**defaults, **chosen})


def _sampling(values: Mapping[str, Any]) -> Sampling:
    meant = {name: value for name, value in _MINUS_ONE.items() if values.get(name) == -1}
    return Sampling(**{**values, **meant})
