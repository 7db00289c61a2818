"""Ollama's own files, with their keys and tensors named as llama.cpp's converter names them."""

import re

from localmla.checkpoint.gguf.header import Header
from localmla.checkpoint.gguf.metadata import Metadata

OTHER_SPELLINGS = {"gptoss": "gpt-oss"}  # of architectures

_ARCHITECTURE = "general.architecture"
# By architecture: the ends of tensors' names, and what they stand for.
_DELTA = {".ssm_dt": ".ssm_dt.bias"}
_ENDINGS = {
    "gemma4": {".ffn_gate_inp.per_expert_scale": ".ffn_down_exps.scale"},
    "gptoss": {
        ".attn_out.weight": ".attn_output.weight",
        ".attn_out.bias": ".attn_output.bias",
        ".attn_sinks": ".attn_sinks.weight",
        ".ffn_norm.weight": ".post_attention_norm.weight",
    },
    "nemotron_h_moe": {
        ".ffn_latent_in.weight": ".ffn_latent_down.weight",
        ".ffn_latent_out.weight": ".ffn_latent_up.weight",
    },
    **dict.fromkeys(("qwen35", "qwen35moe", "qwen3next"), _DELTA),
}
# Towers for images and sound, and an MTP layer that was copied in with no conversion.
_LEFT_OUT = ("v.", "a.", "mm.", "model.vision_tower.", "mtp.")
_IN_LAYER = re.compile(r"(blk\.\d+)(\..*)")


def standardized(header: Header) -> Header:
    architecture = str(header.metadata.values.get(_ARCHITECTURE))
    if not (endings := _ENDINGS.get(architecture)):
        return header
    tensors = {
        _IN_LAYER.sub(lambda match: match[1] + endings.get(match[2], match[2]), name): tensor
        for name, tensor in header.tensors.items()
        if not name.startswith(_LEFT_OUT)
    }
    return Header(_metadata(header.metadata, architecture), tensors)


def _metadata(metadata: Metadata, architecture: str) -> Metadata:
    values = dict(metadata.values)
    if architecture == "gptoss":
        values = {re.sub(r"^gptoss\.", "gpt-oss.", key): value for key, value in values.items()}
        values |= {_ARCHITECTURE: OTHER_SPELLINGS[architecture], "tokenizer.ggml.pre": "gpt-4o"}
        values.setdefault("gpt-oss.rope.scaling.type", "yarn")
    if architecture == "gemma4" and values.get("tokenizer.ggml.model") == "llama":
        values["tokenizer.ggml.model"] = "gemma4"
    return Metadata(values, metadata.lists, metadata.origin)
