"""Inkling's attention: no rope, but a learned bias for each distance, and short convolutions."""

from dataclasses import dataclass
from typing import ClassVar

from localmla.checkpoint.cache_specs import PagedSpec, StateSpec
from localmla.checkpoint.mixers.spec import MAX_HEADS, MAX_TAPS, MixerSpec, Shape
from localmla.checkpoint.settings import Settings
from localmla.sizes import round_up

MAX_RELATIVE_HEAD_WIDTH = 256
MAX_RELATIVE_WIDTH = 64
MAX_EXTENT = 4096


@dataclass(frozen=True)
class RelativeAttention(MixerSpec):
    """A query is projected to `[queries | gates | relatives | sinks]`, each head after head.

    A head's relative vector, times a table's row for the distance to a key, adds to their score.
    """

    module: ClassVar[str] = "attn"
    output: ClassVar[str] = "wo_ud"

    hidden: int
    heads: int
    kv_heads: int
    head_width: int
    relative_width: int
    extent: int  # distances from this on have no bias
    window: int | None
    taps: int
    longest_key: float  # a query or key that is longer is shortened to this
    longest_relative: float
    # Queries and relative vectors are multiplied by 1 + log_gain * ln((position + 1) / log_floor),
    # where that is above 1.
    log_gain: float
    log_floor: int

    @property
    def scale(self) -> float:
        return float(self.head_width**-0.5)

    @property
    def parts(self) -> tuple[int, int, int, int]:
        """The widths of the queries, gates, relative vectors and sinks."""
        queries = self.heads * self.head_width
        return queries, queries, self.heads * self.relative_width, self.heads

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.head_width

    def tensors(self, hidden: int) -> dict[str, Shape]:
        shapes: dict[str, Shape] = {
            **{name: (rows, hidden) for name, rows in zip(self.inputs, self.parts, strict=True)},
            **dict.fromkeys(("wk_dv", "wv_dv"), (self.kv_width, hidden)),
            "q_l2_clip.scale": (self.heads, self.head_width),
            "rel_l2_clip.scale": (self.heads, self.relative_width),
            "rel_logits_proj.proj": (self.relative_width, self.extent),
            "wo_ud": (hidden, self.parts[0]),
        }
        for name in ("k_sconv", "v_sconv"):
            if self.window:
                shapes[f"{name}.weight"] = (self.kv_width, 1, self.taps)
            else:  # its taps follow the token, and are in the order of their lag
                shapes[f"{name}.static_w"] = (self.taps, self.kv_width)
                shapes[f"{name}.weight_proj"] = (self.kv_heads * self.taps, hidden)
        return shapes

    @property
    def inputs(self) -> tuple[str, ...]:
        """Those that read the query's input. Keys and values may each have another."""
        return "wq_du", "gate_attn", "wr_du", "attn_sink_proj"

    @property
    def input_norms(self) -> tuple[str, ...]:
        return ("attn_norm",) if self.window else ("q_input_norm", "k_input_norm", "v_input_norm")

    @property
    def caches(self) -> tuple[PagedSpec, StateSpec]:
        """The state is what four convolutions last read: keys, values, and the layer's outputs."""
        widths = self.kv_width, self.kv_width, self.hidden, self.hidden
        histories = StateSpec(tuple((self.taps - 1, width) for width in widths))
        return PagedSpec(self.kv_heads, (self.head_width, self.head_width), self.window), histories

    @property
    def workspace_bytes_per_token(self) -> int:
        biases = 2 * self.heads * round_up(self.extent, 128)  # a GPU's, for each distance
        planes = 24  # the block sums of two passes, their mixes, and what gates make of those
        return (
            6 * sum(self.parts)
            + 8 * self.parts[0]
            + 24 * self.kv_width
            + 4 * planes * self.hidden
            + biases
        )


def parse_relative(config: Settings, layers: int) -> list[RelativeAttention]:
    for key in ("q_bias", "o_bias"):
        if config.flag(key):
            config.refuse(key, "false")
    if not config.flag("use_value_norm_no_gamma", True):
        config.refuse("use_value_norm_no_gamma", "true")
    windowed, full = _attention(config, "swa_"), _attention(config, "")
    if "layer_types" in config:
        kinds = config.choices("layer_types", ("hybrid", "hybrid_sliding"), layers)
        return [full if kind == "hybrid" else windowed for kind in kinds]
    local = [layer for layer in range(layers) if (layer + 1) % 6]
    if "local_layer_ids" in config:
        local = config.items("local_layer_ids")
    return [windowed if layer in local else full for layer in range(layers)]


def taps_of(config: Settings) -> int:
    key = "sconv_kernel_size" if "sconv_kernel_size" in config else "conv_kernel_size"
    return config.whole(key, 4, least=2, most=MAX_TAPS)


def _attention(config: Settings, prefix: str) -> RelativeAttention:
    """The keys of layers with a window have a prefix."""
    heads = config.whole(f"{prefix}num_attention_heads", 24, most=MAX_HEADS)
    kv_heads = config.whole(f"{prefix}num_key_value_heads", 8)
    if heads % kv_heads:
        config.refuse(f"{prefix}num_key_value_heads", f"a divisor of the {heads} heads")
    extent = config.whole("sliding_window_size" if prefix else "rel_extent", 1024, most=MAX_EXTENT)
    return RelativeAttention(
        hidden=config.whole("hidden_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_width=config.whole(f"{prefix}head_dim", 128, most=MAX_RELATIVE_HEAD_WIDTH),
        relative_width=config.whole("d_rel", 16, most=MAX_RELATIVE_WIDTH),
        extent=extent,
        window=extent if prefix else None,
        taps=taps_of(config),
        longest_key=config.number("qk_l2_clip_threshold", 512**0.5),
        longest_relative=config.number("rel_l2_clip_threshold", 8.0),
        log_gain=0.0 if prefix else config.number("log_scaling_alpha", 0.1, zero=True),
        log_floor=config.whole("log_scaling_n_floor", 8192),
    )
