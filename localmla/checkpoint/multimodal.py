"""Finds the text model inside a multimodal checkpoint. The other towers are never read."""

from collections.abc import Mapping
from typing import TypeVar

from localmla.checkpoint.families import FAMILIES
from localmla.checkpoint.settings import Settings

T = TypeVar("T")

# By the outer config's `model_type`: the modules that text does not need.
TOWERS = {
    "gemma4": ("vision_tower.", "embed_vision.", "audio_tower.", "embed_audio."),
    "glm5_next": ("visual.",),
    "inkling2_loop": ("visual.", "vision_tower.", "mtp."),  # its drafter is of another kind
    "kimi_k25": ("vision_tower.", "mm_projector."),
    "qwen3_5": ("visual.",),
    "qwen3_5_moe": ("visual.",),
    "qwen4_exp": ("visual.",),
    "qwen4_moe": ("visual.",),
}
_V4_MTP = "mtp.0."  # DeepSeek-V4's MTP layer. Some checkpoints repeat both tables in it
# By family: the `model_type` of a text model whose family is named after the whole.
TEXT_TYPES = {name: f"{name}_text" for name in TOWERS if name in FAMILIES}
_TEXT_PREFIXES = {
    "language_model.model.blocks.": "model.layers.",  # as transformers 5.27 saves Kimi K2.5
    "language_model.": "",  # as published
    "model.language_model.": "model.",  # as transformers has them in memory
    "model.mtp.": "mtp.",
    "model.llm.embed.": "model.embed_tokens.",  # these three are Inkling's
    "model.llm.unembed.": "lm_head.",
    "model.llm.": "model.",
    "embed.": "model.embed_tokens.",  # the rest are DeepSeek-V4's
    "head.": "lm_head.",
    "model.hc_head.hc_": "model.hc_head_",
    **{start: f"model.{start}" for start in ("layers.", "norm.", "hc_head_")},
}
# These describe the whole checkpoint, so the outer config's value wins.
_OUTER_KEYS = ("quantization_config", "tie_word_embeddings")


def text_config(config: Settings) -> Settings:
    """The text model's config, as if it stood alone. A text model's is returned as it is."""
    if not _towers(config) or ("text_config" not in config and _whole_type(config) in FAMILIES):
        return config
    if "text_config" not in config:
        config.refuse("text_config", "the text model's settings")
    text = config.section("text_config")
    values = {**text.values, **{key: config.values[key] for key in _OUTER_KEYS if key in config}}
    if ends := [*text.items("eos_token_id"), *config.items("eos_token_id")]:
        values["eos_token_id"] = ends
    return Settings(values, text.origin)


def text_tensors(config: Settings, tensors: Mapping[str, T]) -> dict[str, T]:
    """The text model's tensors, under the names that they would have if it stood alone."""
    if not _unread(config):
        return dict(tensors)
    named = {unprefixed(name): t for name, t in tensors.items() if not in_a_tower(config, name)}
    return _with_mtp_as_a_layer(config, named) if _whole_type(config) == "deepseek_v4" else named


def _with_mtp_as_a_layer(config: Settings, tensors: dict[str, T]) -> dict[str, T]:
    """DeepSeek-V4's becomes the layer after the last, as in DeepSeek-V3. Another drafter goes."""
    found = {name: tensor for name, tensor in tensors.items() if not name.startswith("mtp.")}
    if f"{_V4_MTP}enorm.weight" in tensors and f"{_V4_MTP}hnorm.weight" in tensors:
        prefix = f"model.layers.{config.whole('num_hidden_layers')}."
        for name in filter(lambda name: name.startswith(_V4_MTP), tensors):
            part = name.removeprefix(_V4_MTP)
            found[prefix + "shared_head." * (part == "norm.weight") + part] = tensors[name]
    return found


def as_deepseek_v4(name: str) -> str:
    """The name that a tensor is published under, which is the only one that transformers reads."""
    name = name.replace("model.embed_tokens.", "embed.").replace("lm_head.", "head.")
    return name.removeprefix("model.")


def in_a_tower(config: Settings, name: str) -> bool:
    return name.removeprefix("model.").startswith(_unread(config))


def _unread(config: Settings) -> tuple[str, ...]:
    """A drafter of whole blocks (DSpark) is no MTP layer, and is left unread like a tower."""
    if _whole_type(config) != "deepseek_v4":
        return _towers(config)
    return ("mtp.",) if "dspark_block_size" in config else (f"{_V4_MTP}emb.", f"{_V4_MTP}head.")


def _towers(config: Settings) -> tuple[str, ...]:
    return TOWERS.get(_whole_type(config), ())


def _whole_type(config: Settings) -> str:
    """A text model that is saved alone may keep the names that it had beside the towers."""
    return str(config.values.get("model_type")).removesuffix("_text")


def unprefixed(name: str) -> str:
    for prefix, replacement in _TEXT_PREFIXES.items():
        if name.startswith(prefix):
            return replacement + name.removeprefix(prefix)
    return name
