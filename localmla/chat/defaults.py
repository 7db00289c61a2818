"""How a checkpoint wants to be sampled, and where its replies end."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from localmla.checkpoint.settings import Settings
from localmla.engine.request import Sampling
from localmla.errors import InputError, ModelError

_CUTS = ("top_k", "top_p", "min_p")


def choose_sampling(generation: Settings, chosen: Mapping[str, Any]) -> Sampling:
    """The caller's choices, where None is no choice, over those of `generation_config.json`."""
    known = [field.name for field in fields(Sampling)]
    if unknown := chosen.keys() - known:
        raise InputError(f"{min(unknown)} is no sampling setting. They are {', '.join(known)}.")
    chosen = {name: value for name, value in chosen.items() if value is not None}
    own = {name: generation.values[name] for name in known if name in generation}
    if own.get("top_k") == -1:  # vLLM's way to switch it off
        own["top_k"] = 0
    samples = generation.flag("do_sample", "temperature" in own)
    if samples or chosen.keys() & _CUTS:
        own.setdefault("temperature", 1.0)
    else:
        own["temperature"] = 0.0
    try:
        Sampling(**own)
    except InputError as error:
        raise ModelError(f"{generation.origin}: {error}") from None
    return Sampling(**{**own, **chosen})


def end_tokens(*configs: Settings) -> set[int]:
    """Checkpoints disagree with themselves, so every file's ids count."""
    return {n for config in configs for n in config.items("eos_token_id") if type(n) is int}
