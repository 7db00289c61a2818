"""`--base`: another model's config in place of a GGUF file's metadata."""

import math
from pathlib import Path

from localmla.checkpoint.config import parse_architecture
from localmla.checkpoint.gguf.config import facts_of, family_of
from localmla.checkpoint.gguf.facts import Facts
from localmla.checkpoint.gguf.families import GgufFamily
from localmla.checkpoint.gguf.header import Header
from localmla.checkpoint.mixers.gqa import GroupedAttention
from localmla.checkpoint.mixers.mla import LatentAttention
from localmla.checkpoint.multimodal import text_config
from localmla.checkpoint.rope import NO_ROPE
from localmla.checkpoint.settings import Settings
from localmla.errors import ModelError


def base_config(base: Path, header: Header) -> Settings:
    family, facts = family_of(header), facts_of(header)
    config = text_config(Settings.read(base / "config.json")).without({"quantization_config"})
    if "output.weight" in header.tensors:  # a fine-tune may have trained a head of its own
        config = Settings({**config.values, "tie_word_embeddings": False}, config.origin)
    if problem := _difference(config, family, facts):
        raise ModelError(
            f"In {header.metadata.origin}, {problem}. Name the model that it was made from with "
            "--base, or leave that out."
        )
    return config


def _difference(config: Settings, family: GgufFamily, facts: Facts) -> str | None:
    """Compares the facts that the tensors' shapes would not give away."""
    architecture = parse_architecture(config)
    if architecture.family not in family.families:
        return f"the family is {' or '.join(family.families)}, not {architecture.family}"
    expected: dict[str, float] = {}
    for mixer in (layer.mixer for layer in architecture.layers):  # the last that attends counts
        if isinstance(mixer, GroupedAttention | LatentAttention):
            expected = {"attention.head_count": mixer.heads}
            expected |= {} if mixer.rope == NO_ROPE else {"rope.freq_base": mixer.rope.theta}
    if architecture.mixture:
        expected["expert_used_count"] = architecture.mixture.top_k
    for key, value in expected.items():
        if not math.isclose(found := facts.number(key, value, zero=True), value, rel_tol=1e-6):
            return f"{key} is {found:g}, where the config has {value:g}"
    return None
