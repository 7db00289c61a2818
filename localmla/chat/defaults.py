"""How a checkpoint wants to be sampled, and where its replies end."""

from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from localmla.chat.encoder import Encoder
from localmla.checkpoint.config import read_config
from localmla.checkpoint.settings import Settings
from localmla.engine.request import Sampling
from localmla.errors import InputError, ModelError

_CUTS = ("top_k", "top_p", "min_p")
# What -1 means to llama.cpp and vLLM, whose users write it out of habit.
_MINUS_ONE = {"seed": None, "top_k": 0}
# Ends of a turn that some checkpoints' configs leave out.
_TURN_ENDS = ("<|im_end|>", "<|user|>", "<|observation|>")


def read_generation_config(folder: Path) -> Settings:
    return Settings.read(folder / "generation_config.json", optional=True)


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


def read_end_tokens(folder: Path, encoder: Encoder) -> frozenset[int]:
    """Checkpoints disagree with themselves, so every file's ids count."""
    added, eos = encoder.tokenizer.added, encoder.names.get("eos_token")
    named = {added[text] for text in (eos, *_TURN_ENDS) if text in added}
    configs = read_config(folder), read_generation_config(folder)
    listed = (token for config in configs for token in config.items("eos_token_id"))
    return frozenset(named.union(token for token in listed if type(token) is int))
