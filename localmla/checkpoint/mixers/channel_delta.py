"""Kimi's delta attention (KDA), and GLM's hybrid of it and MLA with no rope."""

from dataclasses import dataclass
from typing import ClassVar

from localmla.checkpoint.mixers.delta import GatedDelta
from localmla.checkpoint.mixers.indexed_mla import INDEXED_TYPES, IndexedLatentAttention
from localmla.checkpoint.mixers.indexer import POOLS, Compression, parse_indexer
from localmla.checkpoint.mixers.mla import LatentParser
from localmla.checkpoint.mixers.spec import MAX_HEADS, MAX_STATE_WIDTH, MAX_TAPS, MixerSpec, Shape
from localmla.checkpoint.rope import NO_ROPE
from localmla.checkpoint.settings import Settings

LOWEST_FLOOR = -8.0  # a GPU undoes the decay of eight tokens, which must stay within float32
LINEAR = "linear_attention"


@dataclass(frozen=True, kw_only=True)
class ChannelDelta(GatedDelta):
    """The delta rule, with a decay for each channel of a key: `exp(floor * sigmoid(...))`.

    A token is projected to `[q | k | v | b]` and two vectors of low rank. From those, two more
    matrices give each channel's `a` and `z`.
    """

    module: ClassVar[str] = "self_attn"
    output: ClassVar[str] = "o_proj"

    floor: float

    @property
    def parts(self) -> tuple[int, int, int, int, int, int]:
        keys, _, values, _, heads, _ = super().parts
        return keys, keys, values, 0, heads, 0

    def tensors(self, hidden: int) -> dict[str, Shape]:
        width = self.parts[0]
        return {
            **{name: (rows, hidden) for name, rows in self._heights.items()},
            **{f"{part}_conv1d.weight": (width, 1, self.taps) for part in "qkv"},
            **{f"{gate}_b_proj": (width, self.key_width) for gate in "fg"},
            "A_log": (self.value_heads,),
            "dt_bias": (width,),
            "o_norm.weight": (self.value_width,),
            "o_proj": (hidden, width),
        }

    @property
    def workspace_bytes_per_token(self) -> int:
        """With both gates, and a GPU's queries and keys as they have decayed."""
        return super().workspace_bytes_per_token + 14 * self.parts[0] + 16 * self.key_width

    @property
    def _heights(self) -> dict[str, int]:
        low = {"b_proj": self.value_heads, "f_a_proj": self.key_width, "g_a_proj": self.key_width}
        return {f"{part}_proj": self.parts[0] for part in "qkv"} | low


def pooled_hybrid(config: Settings, layers: int) -> list[MixerSpec]:
    attends = [layer % 4 == 3 for layer in range(layers)]
    if "layer_types" in config:
        kinds = config.choices("layer_types", (LINEAR, *INDEXED_TYPES), layers)
        attends = [kind != LINEAR for kind in kinds]
    linear, attention = _channel_delta(config), _pooled_latent(config, layers)
    return [attention if flag else linear for flag in attends]


def _channel_delta(config: Settings) -> ChannelDelta:
    block = config.section("linear_attn_config")

    def place(inner: str, outer: str) -> tuple[Settings, str]:
        return (block, inner) if inner in block else (config, outer)

    def size(inner: str, outer: str, usual: int, least: int, most: int) -> int:
        settings, key = place(inner, outer)
        return settings.whole(key, usual, least=least, most=most)

    if not block.flag("safe_gate", True):
        block.refuse("safe_gate", "a decay with a lower bound")
    settings, key = place("gate_lower_bound", "linear_lower_bound")
    floor = settings.values[key] if key in settings else -5.0
    if type(floor) not in (int, float) or not LOWEST_FLOOR <= floor < 0:
        settings.refuse(key, f"a number below 0, down to {LOWEST_FLOOR:g}")
    heads = size("num_heads", "linear_num_heads", 64, 1, MAX_HEADS)
    width = size("head_dim", "linear_head_dim", 128, 1, MAX_STATE_WIDTH)
    taps = size("short_conv_kernel_size", "linear_conv_kernel_dim", 4, 2, MAX_TAPS)
    return ChannelDelta(heads, heads, width, width, taps, sigmoid_gate=True, floor=float(floor))


def _pooled_latent(config: Settings, layers: int) -> IndexedLatentAttention:
    for key in ("index_kpool_always_select_tail", "index_kpool_compress", "mhc", "mla_use_nope"):
        if not config.flag(key, True):
            config.refuse(key, "true in this family")
    if "indexer_types" in config:
        config.choices("indexer_types", ("full",), layers)
    elif "index_topk_pattern" in config:
        config.refuse("index_topk_pattern", "an indexer in each layer that attends")
    else:
        config.whole("index_topk_freq", 1, least=0, most=1)
    if (pool := config.whole("index_kpool")) not in POOLS[1:]:
        config.refuse("index_kpool", f"a power of two from 2 to {POOLS[-1]}")
    config.whole("q_lora_rank")
    [mla] = LatentParser(latent_eps=None, rotates=False)(config.without({"layer_types"}), 1)
    keys = Compression(0, pool, NO_ROPE, gated=True, norms_inputs=True)
    return IndexedLatentAttention(**vars(mla), indexer=parse_indexer(config, keys, pool))
