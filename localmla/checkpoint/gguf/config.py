"""A GGUF file's metadata as a `config.json`. A file that localmla cannot run is refused here."""

import math
import struct

from localmla.checkpoint.families import FAMILIES
from localmla.checkpoint.gguf.facts import Facts
from localmla.checkpoint.gguf.families import GGUF_FAMILIES, GgufFamily
from localmla.checkpoint.gguf.file import GgufFile
from localmla.checkpoint.gguf.header import Header, TensorInfo
from localmla.checkpoint.gguf.rope import FACTOR_TENSORS, Factors
from localmla.checkpoint.inventory import HASH_TABLE
from localmla.checkpoint.mixers.spec import MAX_HEAD_WIDTH
from localmla.checkpoint.multimodal import TEXT_TYPES
from localmla.checkpoint.settings import Settings
from localmla.checkpoint.shards import OpenFile
from localmla.errors import ModelError

# What else comes in GGUF files, by `general.type`.
_COMPANIONS = {
    "adapter": "a LoRA adapter",
    "imatrix": "an importance matrix (imatrix)",
    "mmproj": "a projector for images or sound (mmproj)",
    "projector": "a projector for images or sound (mmproj)",
}
_DENSE_WIDTH = "feed_forward_length"
_FIRST_NORMS = [f"blk.0.{name}_norm.weight" for name in ("attn", "attn_q_inp", "hc_attn")]
# Keys that ask for maths that localmla does not have, unless they are 0.
_UNSUPPORTED = {
    "attention.clamp_kqv": "queries, keys and values that are not clipped",
    "attention.shared_kv_layers": "layers that each have their own keys and values",
    "attention.temperature_scale": "attention whose temperature does not vary with the position",
    "attn_logit_softcapping": "attention scores with no cap",
    "embedding_length_per_layer_input": "a model with no embedding for each layer",
    "final_logit_softcapping": "logits with no cap",
    "pooling_type": "a model that writes text, not one for embeddings or ranking",
    "prism.hadamard.version": "weights that are not rotated",
    "swiglu_clamp": "MLPs that are not clamped",
    "swiglu_clamp_exp": "MLPs that are not clamped",
}


def family_of(header: Header) -> GgufFamily:
    """Refuses a file that is no model, or has an unknown architecture or type of tensor."""
    metadata, title = header.metadata, header.metadata.origin
    name = metadata.values.get("general.architecture")
    kind = "mmproj" if name == "clip" else metadata.text("general.type", "model")
    if kind in _COMPANIONS:
        raise ModelError(
            f"{title} is {_COMPANIONS[kind]}, not a model. Name the model's own GGUF file."
        )
    if (name := metadata.text("general.architecture")) not in GGUF_FAMILIES:
        raise ModelError(
            f"{title} has the architecture {name!r:.60}, which localmla does not run. It runs "
            f"{', '.join(GGUF_FAMILIES)}."
        )
    for tensor_name, tensor in header.tensors.items():
        if tensor.element is None or (tensor.element == "int32" and HASH_TABLE not in tensor_name):
            raise ModelError(
                f"{title} holds {tensor_name!r:.80} in the type {tensor.type_name}, which localmla "
                "does not support. Use a file of another type, such as Q4_K_M, or upgrade localmla."
            )
    return GGUF_FAMILIES[name]


def facts_of(header: Header) -> Facts:
    """Refuses a file that asks for maths that localmla lacks, or holds only part of a model."""
    prefix = header.metadata.text("general.architecture") + "."
    facts = Facts(header.metadata, prefix, header.tensors)
    for key, wanted in _UNSUPPORTED.items():
        if any(facts.items(key)) and key not in family_of(header).supported_keys:
            facts.refuse(key, wanted)
    if not facts.flag("attention.causal", True):
        facts.refuse("attention.causal", "a model whose tokens see only earlier ones")
    if not all(facts.items("attention.rope_pattern")):
        facts.refuse("attention.rope_pattern", "rope in every layer")
    if "token_embd.weight" not in facts.tensors or facts.tensors.keys().isdisjoint(_FIRST_NORMS):
        raise ModelError(
            f"{facts.origin} is no whole model: it lacks the embedding or the first layer, as a "
            "vocabulary or a file of draft layers does. Name the model's own GGUF file."
        )
    return facts


def read_gguf_config(file: GgufFile) -> Settings:
    tensors = _factor_tensors(file.header)
    return gguf_config(file.header, {name: _floats(file, t) for name, t in tensors.items()})


def gguf_config(header: Header, factors: Factors | None = None) -> Settings:
    """Rope's `factors` lie outside the header. Without them, only the sizes are right."""
    family, facts = family_of(header), facts_of(header)
    if factors is None:
        factors = {name: [1.0] * t.shape[0] for name, t in _factor_tensors(header).items()}
    has_mtp = f"blk.{facts.layers}.nextn.eh_proj.weight" in header.tensors
    # A model in which every layer has experts may give no width for a dense MLP.
    only_experts = "expert_feed_forward_length" in facts and not any(facts.items(_DENSE_WIDTH))
    config = {
        "model_type": family.families[0],
        "vocab_size": header.tensors["token_embd.weight"].shape[0],
        "hidden_size": facts.whole("embedding_length"),
        "intermediate_size": facts.size("expert_" * only_experts + _DENSE_WIDTH),
        "num_hidden_layers": facts.layers,
        **({family.mtp_key: facts.count("nextn_predict_layers")} if has_mtp else {}),
        "num_attention_heads": facts.size("attention.head_count"),
        "max_position_embeddings": facts.whole("context_length"),
        "rms_norm_eps": facts.norm_eps,
        **family.rope(facts, factors),
        "tie_word_embeddings": "output.weight" not in header.tensors,
        **family.config(facts),
    }
    name = str(config["model_type"])
    names = {
        "architectures": [FAMILIES[name].model_class],
        "model_type": TEXT_TYPES.get(name, name),
    }
    return Settings(config | names, facts.origin)


def _factor_tensors(header: Header) -> dict[str, TensorInfo]:
    tensors = {name: header.tensors[name] for name in FACTOR_TENSORS if name in header.tensors}
    for name, tensor in tensors.items():
        if tensor.element != "float32" or math.prod(tensor.shape) != tensor.shape[0]:
            raise ModelError(f"In {header.metadata.origin}, {name} is no row of F32 numbers.")
        if tensor.shape[0] > MAX_HEAD_WIDTH:
            raise ModelError(f"In {header.metadata.origin}, {name} is longer than any head.")
    return tensors


def _floats(file: GgufFile, tensor: TensorInfo) -> tuple[float, ...]:
    octets = bytearray(tensor.span.nbytes)
    OpenFile(file.path.with_name(tensor.span.file)).fill(tensor.span.start, memoryview(octets))
    return struct.unpack(f"<{tensor.shape[0]}f", octets)
