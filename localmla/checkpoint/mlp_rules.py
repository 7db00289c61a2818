"""What single families add to an MoE layer, once the usual keys of its config are read."""

from dataclasses import replace

from localmla.checkpoint.architecture import (
    GATE_CAP,
    PLAIN_LIMIT,
    SWIGLU_ALPHA,
    SWIGLU_LIMIT,
    UP_CAP,
    Activation,
    MlpSpec,
)
from localmla.checkpoint.settings import Settings


def as_parsed(config: Settings, moe: MlpSpec) -> MlpSpec:
    return moe


def with_gated_shared_expert(config: Settings, moe: MlpSpec) -> MlpSpec:
    width = config.whole("shared_expert_intermediate_size")
    return replace(moe, dense_width=width, dense_gate=True)


def clamped_and_affine(config: Settings, moe: MlpSpec) -> MlpSpec:
    _require(config, swiglu_limit=SWIGLU_LIMIT, swiglu_alpha=SWIGLU_ALPHA)
    assert moe.mixture
    return MlpSpec("clamped_swiglu", 0, replace(moe.mixture, affine=True))


def beside_a_dense_mlp(config: Settings, moe: MlpSpec) -> MlpSpec:
    assert moe.mixture
    mixture = replace(moe.mixture, learned_scales=True) if config.flag("enable_moe_block") else None
    return MlpSpec(moe.activation, config.whole("intermediate_size"), mixture)


def softcapped(config: Settings, moe: MlpSpec) -> MlpSpec:
    _require(config, mlp_gate_softcap=GATE_CAP, mlp_up_softcap=UP_CAP)
    if moe.dense_width:
        config.refuse("n_shared_experts", "0 in this family")
    if not config.flag("use_gate_bias", True):
        config.refuse("use_gate_bias", "true")
    return replace(moe, activation="softcapped_swiglu")


def perhaps_latent(config: Settings, moe: MlpSpec) -> MlpSpec:
    assert moe.mixture
    latent = config.whole("moe_latent_size") if "moe_latent_size" in config else None
    shared = config.whole("moe_shared_expert_intermediate_size")
    return MlpSpec(moe.activation, shared, replace(moe.mixture, latent=latent))


def limited(config: Settings) -> Activation:
    config.choice("hidden_act", ("silu", "swish"), "silu")
    _require(config, swiglu_limit=PLAIN_LIMIT)
    return "limited_swiglu"


def ungrouped(config: Settings, moe: MlpSpec) -> MlpSpec:
    """DeepSeek-V4's, whose code reads none of these keys."""
    assert moe.mixture
    config.choice("topk_method", ("noaux_tc",))
    config.whole("n_shared_experts", most=1)
    if not moe.mixture.normalize:
        config.refuse("norm_topk_prob", "true in this family")
    return replace(moe, mixture=replace(moe.mixture, groups=1, kept_groups=1))


def hashed_first(config: Settings, layers: int) -> list[str]:
    if "mlp_layer_types" in config:
        kinds = config.choices("mlp_layer_types", ("hash_moe", "moe"), layers)
        return ["sparse" if kind == "moe" else "hashed" for kind in kinds]
    hashed = config.whole("num_hash_layers", 3, least=0)
    return ["hashed" if layer < hashed else "sparse" for layer in range(layers)]


def three_dense(config: Settings, layers: int) -> list[str]:
    if "mlp_layer_types" in config:
        return config.choices("mlp_layer_types", ("dense", "sparse"), layers)
    return ["dense" if layer < 3 else "sparse" for layer in range(layers)]


def _require(config: Settings, **constants: float) -> None:
    """The kernels have these built in."""
    for key, value in constants.items():
        if config.number(key, value) != value:
            config.refuse(key, str(value))
