"""`config.json` to `Architecture`. Whatever localmla cannot run is refused here, by name."""

import math
from pathlib import Path

from localmla.checkpoint.architecture import (
    Activation,
    Architecture,
    GroupedAttention,
    LatentAttention,
    LongRope,
    Mixture,
    Rope,
    Yarn,
)
from localmla.checkpoint.families import FAMILIES, Family
from localmla.checkpoint.quantization import parse_quantization
from localmla.checkpoint.settings import Settings

MAX_LAYERS = 256
MAX_EXPERTS = 1024
MAX_HEAD_WIDTH = 1024
MAX_VOCABULARY = 2**20

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}


def read_architecture(folder: Path) -> Architecture:
    return parse_architecture(Settings.read(folder / "config.json"))


def prediction_layers(config: Settings) -> int:
    """How many MTP layers it claims. Weights that were saved again have often lost them."""
    return config.whole("num_nextn_predict_layers", 0, least=0, most=16)


def parse_architecture(config: Settings) -> Architecture:
    name = _family_name(config)
    family = FAMILIES[name]
    config = config.over(family.defaults)
    _refuse_extras(config)
    hidden = config.whole("hidden_size")
    layers = config.whole("num_hidden_layers", most=MAX_LAYERS)
    mixture = _mixture(config, family)
    residual_scale = config.number("residual_multiplier", 1.0)
    if "scale_depth" in config:
        residual_scale = config.number("scale_depth") / math.sqrt(layers)
    width_ratio = hidden / config.whole("dim_model_base", hidden)
    return Architecture(
        family=name,
        vocabulary=config.whole("vocab_size", most=MAX_VOCABULARY),
        hidden=hidden,
        sparse=_sparse_layers(config, layers) if mixture else (False,) * layers,
        max_context=config.whole("max_position_embeddings"),
        attention=(_latent_attention if family.latent else _grouped_attention)(config, family),
        mixture=mixture,
        dense_width=config.whole("intermediate_size"),
        activation=_ACTIVATIONS[config.choice("hidden_act", tuple(_ACTIVATIONS), "silu")],
        norm_eps=_norm_eps(config),
        tied_head=config.flag("tie_word_embeddings"),
        names=family.names,
        embedding_scale=config.number("embedding_multiplier", config.number("scale_emb", 1.0)),
        residual_scale=residual_scale,
        logit_scale=1 / config.number("logits_scaling", width_ratio),
    )


def _family_name(config: Settings) -> str:
    classes = config.items("architectures")
    by_class = next((name for name, f in FAMILIES.items() if f.model_class in classes), None)
    if "model_type" in config or not classes or by_class:
        name = config.choice("model_type", tuple(FAMILIES), by_class)
        # Some unrelated models borrow a known model_type.
        if not classes or FAMILIES[name].model_class in classes:
            return name
    known = sorted({family.model_class for family in FAMILIES.values()})
    return config.refuse("architectures", f"the one that fits model_type, of {', '.join(known)}")


def _refuse_extras(config: Settings) -> None:
    for key in ("attention_bias", "mlp_bias"):
        if config.flag(key):
            config.refuse(key, "a model without biases")
    if "quantization_config" in config:
        parse_quantization(config.section("quantization_config"))


def _norm_eps(config: Settings) -> float:
    return config.number("rms_norm_eps", 1e-6)


def _latent_attention(config: Settings, family: Family) -> LatentAttention:
    heads = config.whole("num_attention_heads", most=MAX_HEAD_WIDTH)
    nope_width = config.whole("qk_nope_head_dim", most=MAX_HEAD_WIDTH)
    rope, softmax_gain = _rope(config, "qk_rope_head_dim", config.flag("rope_interleave", True))
    return LatentAttention(
        heads=heads,
        query_rank=config.whole("q_lora_rank") if "q_lora_rank" in config else None,
        rank=config.whole("kv_lora_rank", most=MAX_HEAD_WIDTH),
        nope_width=nope_width,
        value_width=config.whole(
            "v_head_dim", config.whole("hidden_size") // heads, most=MAX_HEAD_WIDTH
        ),
        rope=rope,
        scale=softmax_gain / math.sqrt(nope_width + rope.width),
        latent_eps=family.latent_eps or _norm_eps(config),
    )


def _grouped_attention(config: Settings, family: Family) -> GroupedAttention:
    heads = config.whole("num_attention_heads", most=MAX_HEAD_WIDTH)
    cache_heads = config.whole("num_key_value_heads", heads)
    if heads % cache_heads:
        config.refuse("num_key_value_heads", f"a divisor of the {heads} heads")
    rope, _ = _rope(config, "head_dim", False, config.whole("hidden_size") // heads)
    windowed = "sliding_window" in config and config.flag("use_sliding_window", True)
    return GroupedAttention(
        heads=heads,
        cache_heads=cache_heads,
        rope=rope,
        scale=config.number("attention_multiplier", rope.width**-0.5),
        head_norms=family.head_norms,
        window=config.whole("sliding_window") if windowed else None,
    )


def _rope(
    config: Settings, width_key: str, interleaved: bool, default_width: int | None = None
) -> tuple[Rope, float]:
    """The rotary embedding, and the factor that it puts on MLA's softmax scale."""
    width = config.whole(width_key, default_width, most=MAX_HEAD_WIDTH)
    if width % 2:
        config.refuse(width_key, "an even number")
    rope = config.section("rope_scaling" if "rope_scaling" in config else "rope_parameters")
    for settings in (config, rope):
        if settings.number("partial_rotary_factor", 1.0) != 1:
            settings.refuse("partial_rotary_factor", "1")
    theta = rope.number("rope_theta", config.number("rope_theta", 1e4))
    if theta <= 1:
        (rope if "rope_theta" in rope else config).refuse("rope_theta", "a number above 1")
    kind_key = "rope_type" if "rope_type" in rope else "type"
    kind = rope.choice(
        kind_key, ("default", "yarn", "longrope"), None if "factor" in rope else "default"
    )
    if kind == "default":
        return Rope(width, theta, interleaved), 1.0

    longest = config.whole("max_position_embeddings")
    key = "original_max_position_embeddings"
    original = rope.whole(key, config.whole(key, longest), least=2)
    factor = rope.number("factor", longest / original)
    log_factor = math.log(max(factor, 1))
    scaling: Yarn | LongRope
    if kind == "yarn":
        betas = rope.number("beta_fast", 32), rope.number("beta_slow", 1)
        scaling = Yarn(factor, original, *betas, rope.flag("truncate", True))
        all_dims = 1 + 0.1 * rope.number("mscale_all_dim", 0, zero=True) * log_factor
        gain = (1 + 0.1 * rope.number("mscale", 1, zero=True) * log_factor) / all_dims
        softmax_gain = all_dims**2
    else:
        lists = rope.numbers("short_factor", width // 2), rope.numbers("long_factor", width // 2)
        scaling = LongRope(*lists, original)
        gain, softmax_gain = math.sqrt(1 + log_factor / math.log(original)), 1.0
    gain = rope.number("attention_factor", gain)
    return Rope(width, theta, interleaved, scaling, gain), softmax_gain


def _mixture(config: Settings, family: Family) -> Mixture | None:
    keys = ("n_routed_experts", "num_experts", "num_local_experts")
    count_key = next((key for key in keys if key in config), None)
    if count_key is None:
        return None
    experts = config.whole(count_key, most=MAX_EXPERTS)
    width = config.whole("moe_intermediate_size", config.whole("intermediate_size"))
    method = config.choice("topk_method", ("greedy", "group_limited_greedy", "noaux_tc"), "greedy")
    groups = 1 if method == "greedy" else config.whole("n_group", 1, most=experts)
    if experts % groups or (method == "noaux_tc" and groups == experts > 1):
        config.refuse("n_group", f"a number that splits {experts} experts into equal groups")
    kept_groups = config.whole("topk_group", most=groups) if groups > 1 else 1
    top_k = config.whole("num_experts_per_tok", most=experts // groups * kept_groups)
    normalize = config.flag("norm_topk_prob")
    scaled = family.scales_normalized_weights
    if not scaled:  # DeepSeek-V2 normalises or scales, never both
        normalize = normalize and top_k > 1
        scaled = not normalize
    return Mixture(
        experts=experts,
        top_k=top_k,
        width=width,
        shared_width=config.whole("n_shared_experts", 0, least=0, most=MAX_EXPERTS) * width,
        sigmoid=config.choice("scoring_func", ("softmax", "sigmoid"), "softmax") == "sigmoid",
        biased=method == "noaux_tc",
        groups=groups,
        kept_groups=kept_groups,
        normalize=normalize,
        scale=config.number("routed_scaling_factor", 1.0) if scaled else 1.0,
    )


def _sparse_layers(config: Settings, layers: int) -> tuple[bool, ...]:
    if "mlp_layer_types" in config:
        kinds = config.items("mlp_layer_types")
        if len(kinds) != layers or any(kind not in ("dense", "sparse") for kind in kinds):
            config.refuse("mlp_layer_types", f'"dense" or "sparse" for each of {layers} layers')
        return tuple(kind == "sparse" for kind in kinds)
    first = config.whole("first_k_dense_replace", 0, least=0)
    frequency = config.whole("moe_layer_freq", 1)
    step = config.whole("decoder_sparse_step", 1)
    dense = config.items("mlp_only_layers")
    return tuple(
        i >= first and i % frequency == 0 and (i + 1) % step == 0 and i not in dense
        for i in range(layers)
    )
