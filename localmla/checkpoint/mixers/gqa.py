"""Grouped-query attention (GQA), over the whole context or a window."""

import dataclasses
from dataclasses import dataclass
from typing import Literal

from localmla.checkpoint.cache_specs import PagedSpec
from localmla.checkpoint.mixers.spec import MAX_HEAD_WIDTH, MAX_HEADS, MixerSpec, Shape
from localmla.checkpoint.rope import (
    NO_ROPE,
    Rope,
    parse_proportional_rope,
    parse_rope,
    refuse_partial_rope,
    rope_settings,
)
from localmla.checkpoint.settings import Settings

QkNorm = Literal["each head", "all heads"]  # what one RMS norm of queries or keys spans
FULL, WINDOW = "full_attention", "sliding_attention"  # as in a config's `layer_types`


@dataclass(frozen=True)
class GroupedAttention(MixerSpec):
    """A cached row is `[key | value]`, shared by a group of heads."""

    heads: int
    kv_heads: int
    head_width: int
    rope: Rope  # rotates the first channels of a head
    scale: float
    qk_norm: QkNorm | None = None
    window: int | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    output_gate: bool = False  # each head of `q_proj` is `[query | gate]`
    sinks: bool = False  # each head has one more logit in its softmax, which has no value
    value_norm: bool = False  # each head's value passes an RMS norm with no weight
    keys_as_values: bool = False  # no `v_proj`: a value starts as its key, before norm and rope

    @property
    def heights(self) -> dict[str, int]:
        """Of the matrices that read the layer's input."""
        queries, keys = self.heads * self.head_width, self.kv_heads * self.head_width
        heights = {"q_proj": queries * (1 + self.output_gate), "k_proj": keys}
        return heights if self.keys_as_values else heights | {"v_proj": keys}

    @property
    def qkv_width(self) -> int:
        return sum(self.heights.values())

    def tensors(self, hidden: int) -> dict[str, Shape]:
        queries, keys = self.heads * self.head_width, self.kv_heads * self.head_width
        heights = self.heights
        shapes: dict[str, Shape] = {name: (rows, hidden) for name, rows in heights.items()}
        if self.qkv_bias:
            shapes |= {f"{name}.bias": (rows,) for name, rows in heights.items()}
        if self.qk_norm == "each head":
            shapes["q_norm.weight"] = shapes["k_norm.weight"] = (self.head_width,)
        elif self.qk_norm == "all heads":
            shapes |= {"q_norm.weight": (queries,), "k_norm.weight": (keys,)}
        if self.sinks:
            shapes["sinks"] = (self.heads,)
        shapes["o_proj"] = (hidden, queries)
        if self.output_bias:
            shapes["o_proj.bias"] = (hidden,)
        return shapes

    @property
    def inputs(self) -> tuple[str, ...]:
        return tuple(self.heights)

    @property
    def caches(self) -> tuple[PagedSpec, ...]:
        return (PagedSpec(self.kv_heads, (self.head_width, self.head_width), self.window),)

    @property
    def ropes(self) -> tuple[Rope]:
        return (self.rope,)

    @property
    def workspace_bytes_per_token(self) -> int:
        return ((12 + 4 * self.output_gate) * self.heads + 8 * self.kv_heads) * self.head_width


@dataclass(frozen=True)
class GroupedParser:
    """Reads each layer's GQA from a config. Its fields say what a family's own code supports."""

    qk_norm: QkNorm | None = None  # unless the config's `use_qk_norm` is false
    biased: Literal["qkv", "qkv and output"] | None = None  # what `attention_bias` means
    has_rope: bool = True
    partial_rope: bool = False
    proportional_rope: bool = False
    multi_axis_rope: bool = False  # positions for images, whose axes all agree in text
    sinks: bool = False
    full_period: int | None = None  # without `layer_types`, all but each so manyth have a window

    def __call__(self, config: Settings, layers: int) -> list[GroupedAttention]:
        full, windows = self.full(config), _windows(config, layers, self.full_period)
        return [dataclasses.replace(full, window=window) for window in windows]

    def full(self, config: Settings) -> GroupedAttention:
        """A layer with no window."""
        heads = config.whole("num_attention_heads", most=MAX_HEADS)
        kv_heads = config.whole("num_key_value_heads", heads)
        if heads % kv_heads:
            config.refuse("num_key_value_heads", f"a divisor of the {heads} heads")
        width = config.whole("head_dim", config.whole("hidden_size") // heads, most=MAX_HEAD_WIDTH)
        if width % 2:
            config.refuse("head_dim", "an even number")
        has_bias = config.flag("attention_bias")
        if has_bias and not self.biased:
            config.refuse("attention_bias", "false in this family")
        return GroupedAttention(
            heads=heads,
            kv_heads=kv_heads,
            head_width=width,
            rope=self._rope(config, width),
            scale=config.number("attention_multiplier", width**-0.5),
            qk_norm=self.qk_norm if config.flag("use_qk_norm", True) else None,
            qkv_bias=has_bias,
            output_bias=has_bias and self.biased == "qkv and output",
            sinks=self.sinks,
        )

    def _rope(self, config: Settings, head_width: int) -> Rope:
        if not self.has_rope:
            return NO_ROPE
        if self.proportional_rope and (rope := parse_proportional_rope(config, head_width)):
            return rope
        ignored = ("mrope_section", "mrope_interleaved") if self.multi_axis_rope else ()
        return parse_rope(config, self._rope_width(config, head_width), False, ignored)[0]

    def _rope_width(self, config: Settings, head_width: int) -> int:
        if not self.partial_rope:
            refuse_partial_rope(config)
            return head_width
        place, key = rope_settings(config), "partial_rotary_factor"
        if key in place:
            width = int(head_width * place.number(key))
        else:
            place, key = config, "rotary_dim"
            width = config.whole(key, head_width)
        if width % 2 or not 0 < width <= head_width:
            place.refuse(key, f"an even number of a head's {head_width} channels to be rotated")
        return width


def layer_types(config: Settings, layers: int, other: str, period: int) -> list[str]:
    """`FULL` or `other` for each layer. If the config has no list, each period ends in `FULL`."""
    if "layer_types" in config:
        return config.choices("layer_types", (FULL, other), layers)
    return [other if (layer + 1) % period else FULL for layer in range(layers)]


def _windows(config: Settings, layers: int, period: int | None) -> list[int | None]:
    in_use = "sliding_window" in config and config.flag("use_sliding_window", True)
    window = config.whole("sliding_window") if in_use else None
    if period:
        kinds = layer_types(config, layers, WINDOW, period)
    elif "layer_types" in config:
        kinds = config.choices("layer_types", (FULL, WINDOW) if window else (FULL,), layers)
    else:
        first = config.whole("max_window_layers", 0, least=0)
        kinds = [WINDOW if layer >= first else FULL for layer in range(layers)]
    return [window if kind == WINDOW else None for kind in kinds]
