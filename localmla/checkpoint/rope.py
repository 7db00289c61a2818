"""Rotary position embeddings (rope), and the ways that configs stretch them."""

import math
from dataclasses import dataclass

from localmla.checkpoint.settings import MAX_SIZE, Settings


@dataclass(frozen=True)
class Linear:
    factor: float


@dataclass(frozen=True)
class Llama3:
    factor: float
    original_context: int
    # A pair that turns fewer times in the original context is stretched; more often, it is kept.
    low_turns: float
    high_turns: float


@dataclass(frozen=True)
class Yarn:
    factor: float
    original_context: int
    beta_fast: float
    beta_slow: float
    truncate: bool


@dataclass(frozen=True)
class LongRope:
    short_factors: tuple[float, ...]
    long_factors: tuple[float, ...]
    original_context: int

    def is_long(self, context: int) -> bool:
        """Goes by the whole context: a switch in mid-sequence would leave stale cached keys."""
        return context > self.original_context


@dataclass(frozen=True)
class Proportional:
    """All channels form pairs, but only the first pairs turn."""

    pairs: int


@dataclass(frozen=True)
class Rope:
    width: int  # how many of a head's channels are rotated
    theta: float
    interleaved: bool  # pairs are (2i, 2i + 1) rather than (i, i + width / 2)
    scaling: Linear | Llama3 | Yarn | LongRope | Proportional | None = None
    gain: float = 1.0  # multiplies cos and sin

    @property
    def stretched_context(self) -> int:
        """The context that YaRN reaches, else 0. Adding YaRN to a config changes no other key."""
        if not isinstance(self.scaling, Yarn):
            return 0
        return min(int(self.scaling.factor * self.scaling.original_context), MAX_SIZE)

    def table_bytes(self, context: int) -> int:
        return 4 * self.width * context


NO_ROPE = Rope(2, 1e4, False, Proportional(0))  # so that kernels need no case for it

_ORIGINAL = "original_max_position_embeddings"
_UNSCALED_KEYS = ("rope_theta", "partial_rotary_factor")
# A key that is not listed for its type is refused, since it may change the angles.
_KEYS_BY_TYPE = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "longrope": ("factor", "attention_factor", "short_factor", "long_factor"),
    "yarn": (
        *("factor", "attention_factor", "attn_factor", "mscale", "mscale_all_dim"),
        *("beta_fast", "beta_slow", "truncate", "finetuned"),
    ),
}


def rope_settings(config: Settings) -> Settings:
    """`rope_scaling` or `rope_parameters`, with the theta and share that the config has elsewhere.

    A config has both when someone adds a model card's YaRN block to one that transformers 5 saved.
    """
    scaling, parameters = config.section("rope_scaling"), config.section("rope_parameters")
    chosen = scaling if scaling.values else parameters
    unscaled = {
        key: place.values[key]
        for place in (config, parameters, scaling)
        for key in _UNSCALED_KEYS
        if key in place
    }
    return Settings({**chosen.values, **unscaled}, (chosen if chosen.values else config).origin)


def parse_rope(
    config: Settings, width: int, interleaved: bool, ignored: tuple[str, ...] = ()
) -> tuple[Rope, float]:
    """Returns the rope, and the factor that its scaling puts on MLA's softmax scale."""
    rope = rope_settings(config).without(ignored)
    theta, kind = _theta(rope), _scaling_type(rope)
    if kind == "default":
        return Rope(width, theta, interleaved), 1.0
    if kind == "linear":
        return Rope(width, theta, interleaved, Linear(rope.number("factor"))), 1.0

    longest = config.whole("max_position_embeddings")
    original = (config if _ORIGINAL in config else rope).whole(_ORIGINAL, longest, least=2)
    if kind == "llama3":
        return Rope(width, theta, interleaved, _llama3(rope, original)), 1.0

    factor = rope.number("factor", longest / original)
    log_factor = math.log(max(factor, 1))
    scaling: Yarn | LongRope
    if kind == "yarn":
        betas = rope.number("beta_fast", 32), rope.number("beta_slow", 1)
        scaling = Yarn(factor, original, *betas, rope.flag("truncate", True))
        all_dims = 1 + 0.1 * rope.number("mscale_all_dim", 0, zero=True) * log_factor
        gain = (1 + 0.1 * rope.number("mscale", 1, zero=True) * log_factor) / all_dims
        gain, softmax_gain = gain * rope.number("attn_factor", 1.0), all_dims**2
    else:
        lists = rope.numbers("short_factor", width // 2), rope.numbers("long_factor", width // 2)
        scaling = LongRope(*lists, original)
        gain, softmax_gain = math.sqrt(1 + log_factor / math.log(original)), 1.0
    gain = rope.number("attention_factor", gain)
    return Rope(width, theta, interleaved, scaling, gain), softmax_gain


def parse_proportional_rope(config: Settings, head_width: int) -> Rope | None:
    """None if the config's rope is of another type."""
    rope = rope_settings(config)
    if rope.values.get("rope_type") != "proportional":
        return None
    _refuse_other_keys(rope, "proportional", ())
    if (share := rope.number("partial_rotary_factor", 1.0)) > 1:
        rope.refuse("partial_rotary_factor", "at most 1")
    return Rope(head_width, _theta(rope), False, Proportional(int(share * head_width // 2)))


def refuse_partial_rope(config: Settings) -> None:
    if (rope := rope_settings(config)).number("partial_rotary_factor", 1.0) != 1:
        rope.refuse("partial_rotary_factor", "1 in this family")


def _theta(rope: Settings) -> float:
    if (theta := rope.number("rope_theta", 1e4)) <= 1:
        rope.refuse("rope_theta", "a number above 1")
    return theta


def _scaling_type(rope: Settings) -> str:
    key = "rope_type" if "rope_type" in rope else "type"
    kind = rope.choice(key, tuple(_KEYS_BY_TYPE), None if "factor" in rope else "default")
    if rope.choice("type", tuple(_KEYS_BY_TYPE), kind) != kind:
        rope.refuse("type", f'the same as rope_type, which is "{kind}"')
    _refuse_other_keys(rope, kind, _KEYS_BY_TYPE[kind])
    return kind


def _refuse_other_keys(rope: Settings, kind: str, own: tuple[str, ...]) -> None:
    known = {"type", "rope_type", _ORIGINAL, *_UNSCALED_KEYS, *own}
    for other in rope.values:
        if other in rope and other not in known:
            rope.refuse(other, f'no such key in a rope of the type "{kind}"')


def _llama3(rope: Settings, original_context: int) -> Llama3:
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if high <= low:
        rope.refuse("high_freq_factor", "a number above low_freq_factor")
    return Llama3(rope.number("factor"), original_context, low, high)
