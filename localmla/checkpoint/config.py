"""`config.json` to `Architecture`. Whatever localmla cannot run is refused here, by name."""

import dataclasses
import math

from localmla.checkpoint.architecture import (
    UNGATED,
    Activation,
    Architecture,
    LayerSpec,
    Mixture,
    MlpSpec,
)
from localmla.checkpoint.families import FAMILIES, Family
from localmla.checkpoint.multimodal import TEXT_TYPES, TOWERS, in_a_tower, text_config
from localmla.checkpoint.quantization import parse_quantization
from localmla.checkpoint.settings import Settings

MAX_EXPERTS = 1024
MAX_VOCABULARY = 2**20
MTP_KEYS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_layers")

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}
# Keys with which a relative of a supported family asks for maths that localmla does not have.
_UNSUPPORTED = {
    "attention_chunk_size": "attention that is not chunked",
    "attn_logit_softcapping": "attention scores with no cap",
    "clip_qkv": "queries, keys and values that are not clipped",
    "final_logit_softcapping": "logits with no cap",
    "hidden_size_per_layer_input": "a model with no embedding for each layer",
    "index_topk": "attention with no indexer",
    "mlp_bias": "MLPs without biases",
    "no_rope_layers": "rope in every layer",
    "num_kv_shared_layers": "layers that each have their own keys and values",
    "per_layer_config": "the same settings for every layer",
    "shared_expert_intermediate_size": "shared experts with no gate",
    "shared_intermediate_size": "shared experts with no gate",
    "swiglu_limit": "MLPs that are not clamped",
}


def claimed_mtp_layers(config: Settings) -> int:
    """Only a claim: weights that were saved again have often lost their MTP layers."""
    if in_a_tower(config, "mtp."):
        return 0
    return max(text_config(config).whole(key, 0, least=0, most=16) for key in MTP_KEYS)


def parse_architecture(config: Settings) -> Architecture:
    config = text_config(config)
    name = _family_name(config)
    family = FAMILIES[name]
    config = as_family_reads(config, family)
    _refuse_unsupported(config, family)
    hidden = config.whole("hidden_size")
    count = family.count(config)
    norm_eps = config.number(family.key(config, "rms_norm_eps"), 1e-6)
    residual_scale = config.number("residual_multiplier", 1.0)
    if "scale_depth" in config:
        residual_scale = config.number("scale_depth") / math.sqrt(count)
    sums = family.summing(config, count) if family.summing else [None] * count
    parts = zip(family.mixers(config, count), _mlps(config, family, count), sums, strict=True)
    streams = family.streams(config) if family.streams else None
    ngrams = family.ngrams(config, count) if family.ngrams else {}
    alike = norm_eps, residual_scale, family.post_norms
    layers = tuple(
        LayerSpec(mixer, mlp, *alike, summing, streams, ngrams.get(number))
        for number, (mixer, mlp, summing) in enumerate(parts)
    )
    stretched = (rope.stretched_context for layer in layers for rope in layer.mixer.ropes)
    width_ratio = hidden / config.whole("dim_model_base", hidden)
    padded = config.whole("vocab_size", most=MAX_VOCABULARY)
    vocabulary = config.whole("unpadded_vocab_size", padded, most=padded)
    return Architecture(
        family=name,
        vocabulary=vocabulary,
        hidden=hidden,
        layers=layers,
        visits=tuple(family.visits(config, count)),
        max_context=max([config.whole(family.key(config, "max_position_embeddings")), *stretched]),
        norm_eps=norm_eps,
        tied_head=config.flag("tie_word_embeddings"),
        names=family.names,
        embedding_scale=_embedding_scale(config, family),
        logit_scale=1 / config.number("logits_scaling", width_ratio),
        logit_cap=config.number("final_logit_softcapping", 0, zero=True) or None,
        centred_norms=family.centred_norms,
        mtp_apart=family.mtp_apart,
        mtp_mixer=family.mtp_mixer(config) if family.mtp_mixer else None,
        padded_vocabulary=padded if padded > vocabulary else None,
    )


def as_family_reads(config: Settings, family: Family) -> Settings:
    """With the family's defaults, and without the keys that only other families read."""
    special = {key for other in FAMILIES.values() for key in other.special_keys}
    return config.without(special - set(family.special_keys)).over(family.defaults)


def _family_name(config: Settings) -> str:
    """The model's class outranks `model_type`, which some checkpoints borrow from a relative."""
    classes = config.items("architectures")
    by_class = next((name for name, f in FAMILIES.items() if f.model_class in classes), None)
    if "model_type" in config or not classes or by_class:
        types = dict.fromkeys((*FAMILIES, *TOWERS, *TEXT_TYPES.values()))
        name = config.choice("model_type", tuple(types), by_class).removesuffix("_text")
        if name in FAMILIES and (not classes or FAMILIES[name].model_class in classes):
            return name
    known = sorted({family.model_class for family in FAMILIES.values()})
    return by_class or config.refuse("architectures", f"one of {', '.join(known)}")


def _embedding_scale(config: Settings, family: Family) -> float:
    if not family.scales_embedding:
        return config.number("embedding_multiplier", config.number("scale_emb", 1.0))
    root = math.sqrt(config.whole("hidden_size"))
    if "bfloat16" not in (config.values.get("dtype"), config.values.get("torch_dtype")):
        return root
    # The makers' code rounds it to the weights' type, and the model was trained so.
    fraction, exponent = math.frexp(root)
    return math.ldexp(round(fraction * 256), exponent - 8)


def _refuse_unsupported(config: Settings, family: Family) -> None:
    for key, wanted in _UNSUPPORTED.items():
        if config.values.get(key) and key not in family.supported_keys:
            config.refuse(key, wanted)
    if not config.flag("is_causal", True):
        config.refuse("is_causal", "a model whose tokens see only earlier ones")
    if any(kind != 1 for kind in config.items("attn_type_list")):
        config.refuse("attn_type_list", "full attention, which is 1, in every layer")
    if "quantization_config" in config:
        parse_quantization(config.section("quantization_config"))


def _mlps(config: Settings, family: Family, layers: int) -> list[MlpSpec]:
    activation, mixture = _activation(config, family), _mixture(config, family)
    if family.mlp_kinds:
        kinds = family.mlp_kinds(config, layers)
    else:
        kinds = _mlp_kinds(config, layers) if mixture else ["dense"] * layers
    specs = {"none": MlpSpec(activation, 0)}
    if "dense" in kinds:
        specs["dense"] = MlpSpec(activation, config.whole("intermediate_size"))
    if {"sparse", "hashed"} & set(kinds):
        if not mixture:
            config.refuse("n_routed_experts", "a number of experts")
        shared = config.whole("n_shared_experts", 0, least=0, most=MAX_EXPERTS)
        specs["sparse"] = family.moe(config, MlpSpec(activation, shared * mixture.width, mixture))
        specs["hashed"] = dataclasses.replace(specs["sparse"], hashed=True)
    return [specs[kind] for kind in kinds]


def _activation(config: Settings, family: Family) -> Activation:
    if family.activation:
        return family.activation(config)
    if not family.gated_mlps:
        config.choice("mlp_hidden_act", ("relu2",), "relu2")
        return UNGATED
    key = family.key(config, "hidden_act")
    return _ACTIVATIONS[config.choice(key, tuple(_ACTIVATIONS), "silu")]


def _mixture(config: Settings, family: Family) -> Mixture | None:
    keys = ("n_routed_experts", "num_experts", "num_local_experts")
    count_key = next((key for key in keys if key in config), None)
    if count_key is None and family.needs_experts:
        config.refuse(family.key(config, "num_local_experts"), "a number of experts")
    if count_key is None or not family.has_experts:
        return None
    experts = config.whole(count_key, most=MAX_EXPERTS)
    width = config.whole(
        "moe_intermediate_size" if "moe_intermediate_size" in config else "intermediate_size"
    )
    method = config.choice("topk_method", ("greedy", "group_limited_greedy", "noaux_tc"), "greedy")
    groups = 1 if method == "greedy" else config.whole("n_group", 1, most=experts)
    if experts % groups or (method == "noaux_tc" and groups == experts > 1):
        config.refuse("n_group", f"a number that splits {experts} experts into equal groups")
    kept_groups = config.whole("topk_group", most=groups) if groups > 1 else 1
    top_k = config.whole(
        family.key(config, "num_experts_per_tok"), most=experts // groups * kept_groups
    )
    normalize = config.flag("norm_topk_prob")
    scaled = family.scales_normalized_weights
    if not scaled:  # DeepSeek-V2 normalises or scales, never both
        normalize = normalize and top_k > 1
        scaled = not normalize
    scoring = config.choice("scoring_func", family.scorings, family.scorings[0])
    return Mixture(
        experts=experts,
        top_k=top_k,
        width=width,
        sigmoid=scoring == "sigmoid",
        root_softplus=scoring == "sqrtsoftplus",
        biased=method == "noaux_tc",
        groups=groups,
        kept_groups=kept_groups,
        normalize=normalize,
        scale=config.number(family.key(config, "routed_scaling_factor"), 1.0) if scaled else 1.0,
    )


def _mlp_kinds(config: Settings, layers: int) -> list[str]:
    if "mlp_layer_types" in config:
        return config.choices("mlp_layer_types", ("dense", "sparse"), layers)
    first = config.whole("first_k_dense_replace", 0, least=0)
    frequency = config.whole("moe_layer_freq", 1)
    step = config.whole("decoder_sparse_step", 1)
    dense = config.items("mlp_only_layers")
    return [
        "dense" if i < first or i % frequency or (i + 1) % step or i in dense else "sparse"
        for i in range(layers)
    ]
