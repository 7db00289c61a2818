"""The config of an export, and where each of its tensors comes from."""

import math
from typing import Any, NamedTuple, cast

from localmla.checkpoint.architecture import Architecture
from localmla.checkpoint.config import MTP_KEYS, as_family_reads, parse_architecture
from localmla.checkpoint.families import FAMILIES
from localmla.checkpoint.inventory import Entry, Inventory
from localmla.checkpoint.mixers.gqa import GroupedAttention
from localmla.checkpoint.multimodal import TEXT_TYPES
from localmla.checkpoint.rope import rope_settings
from localmla.checkpoint.settings import Settings

# What localmla takes for keys that a DeepSeek-like config omits. SGLang stops without some.
_LATENT_MIXTURE = {
    "first_k_dense_replace": 0,
    "moe_layer_freq": 1,
    "n_group": 1,
    "norm_topk_prob": False,
    "routed_scaling_factor": 1.0,
    "scoring_func": "softmax",
    "topk_group": 1,
    "topk_method": "greedy",
}


class Origin(NamedTuple):
    entry: Entry
    gain: float = 1.0


def export_config(config: Settings) -> dict[str, Any]:
    """Spells out the family's defaults, on which the engines disagree."""
    architecture = parse_architecture(config)
    name = architecture.family.replace("kimi_k2", "deepseek_v3")
    values = dict(as_family_reads(config, FAMILIES[name]).values)
    if "kv_lora_rank" in values and architecture.mixture:
        values = _LATENT_MIXTURE | values
    if "rope_scaling" in config and "rope_parameters" in config:
        # transformers would read only the first block, and lose the theta of the second.
        values["rope_scaling"] = dict(rope_settings(Settings(values, config.origin)).values)
        del values["rope_parameters"]
    if name == "granitemoe":
        name, values = "mixtral", _granite_as_mixtral(values, architecture)
    if architecture.padded_vocabulary:
        values["vocab_size"] = architecture.vocabulary
    values |= {key: 0 for key in MTP_KEYS if key in values}
    return {
        **values,
        "architectures": [FAMILIES[name].model_class],
        "model_type": TEXT_TYPES.get(name, name),
        "tie_word_embeddings": False,  # most of the engines' MoE classes know no tied head
        "dtype": "bfloat16",
        "torch_dtype": "bfloat16",
    }


def _granite_as_mixtral(values: dict[str, Any], granite: Architecture) -> dict[str, Any]:
    """transformers takes Granite's experts only as stacks of floats, and Mixtral's packed.

    The two differ by four multipliers. The residual stream is divided by the one on its branches,
    which a norm hides if its epsilon grows alike. `origins` folds the others into weights.
    """
    multipliers, attention = FAMILIES["granitemoe"].special_keys, _attention_of(granite)
    return {
        **{key: value for key, value in values.items() if key not in multipliers},
        "rms_norm_eps": granite.norm_eps / granite.layers[0].residual_scale ** 2,
        "rope_theta": attention.rope.theta,
        "head_dim": attention.head_width,
        "sliding_window": None,
    }


def origins(source: Inventory, export: Inventory) -> dict[Entry, Origin]:
    old, new = source.architecture, export.architecture
    stream_gain = new.layers[0].residual_scale / old.layers[0].residual_scale
    embedding_gain = stream_gain * old.embedding_scale / new.embedding_scale
    found = {
        export.embedding: Origin(source.embedding, embedding_gain),
        export.final_norm: Origin(source.final_norm),
        export.head: Origin(source.head, old.logit_scale / new.logit_scale),
    }
    found |= {entry: Origin(entry) for entry in export.outer_summing}
    query_gain = 1.0
    if old.family == "granitemoe":
        query_gain = _attention_of(old).scale / _attention_of(new).scale
    for layer in range(len(old.layers)):
        found.update(zip(export.layer(layer), map(Origin, source.layer(layer)), strict=True))
        if not math.isclose(query_gain, 1):
            queries = source.mixer(layer)["q_proj"]
            found[queries] = Origin(queries, query_gain)
    return found


def _attention_of(granite_or_mixtral: Architecture) -> GroupedAttention:
    return cast(GroupedAttention, granite_or_mixtral.layers[0].mixer)
