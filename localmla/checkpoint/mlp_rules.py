"""What single families add to an MoE layer, once the usual keys of its config are read."""

from dataclasses import replace

from localmla.checkpoint.architecture import GATE_CAP, SWIGLU_ALPHA, SWIGLU_LIMIT, UP_CAP, MlpSpec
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


def _require(config: Settings, **constants: float) -> None:
    """The kernels have these built in."""
    for key, value in constants.items():
        if config.number(key, value) != value:
            config.refuse(key, str(value))
