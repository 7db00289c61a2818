"""DeepSeek-V4's attention: to a window of tokens, and to entries that each stand for a group."""

import dataclasses
from dataclasses import dataclass
from typing import ClassVar

from localmla.checkpoint.cache_specs import PagedSpec
from localmla.checkpoint.mixers.indexer import POOLS, Compression, Indexer, parse_indexer
from localmla.checkpoint.mixers.spec import MAX_HEADS, MixerSpec, Shape
from localmla.checkpoint.rope import Rope, parse_rope, rope_settings
from localmla.checkpoint.settings import Settings

MAX_WIDTH = 512  # of a head: a GPU keeps the sums of 32 heads in registers
WINDOW, SPARSE, HEAVY = (
    "sliding_attention",
    "compressed_sparse_attention",
    "heavily_compressed_attention",
)
PUBLISHED_RATIOS = {0: WINDOW, 4: SPARSE, 128: HEAVY}


@dataclass(frozen=True)
class CompressedAttention(MixerSpec):
    """One cached vector is both key and value, for all heads. So results are rotated back.

    One softmax spans the window, a sink, and the complete entries, or those that an indexer
    chooses. Each group of heads then has its own rows of `wo_a`.
    """

    module: ClassVar[str] = "attn"
    output: ClassVar[str] = "wo_b"

    heads: int
    query_rank: int
    keys: Compression  # of single tokens. Queries are rotated as these are
    window: int
    groups: int
    group_rank: int
    entries: Compression | None = None
    indexer: Indexer | None = None

    @property
    def scale(self) -> float:
        return float(self.keys.width**-0.5)

    @property
    def compressors(self) -> dict[str, Compression]:
        """By module."""
        both = {
            "compressor": self.entries,
            "indexer.compressor": self.indexer and self.indexer.keys,
        }
        return {module: spec for module, spec in both.items() if spec}

    @property
    def heights(self) -> dict[str, int]:
        """Of the matrices that read the layer's input."""
        heights = {"wq_a": self.query_rank, "wkv": self.keys.width}
        for module, spec in self.compressors.items():
            heights |= dict.fromkeys((f"{module}.wkv", f"{module}.wgate"), spec.input_width // 2)
        return heights | ({"indexer.weights_proj": self.indexer.heads} if self.indexer else {})

    def tensors(self, hidden: int) -> dict[str, Shape]:
        width, low = self.heads * self.keys.width, self.groups * self.group_rank
        shapes: dict[str, Shape] = {
            **{name: (rows, hidden) for name, rows in self.heights.items()},
            "q_norm.weight": (self.query_rank,),
            "kv_norm.weight": (self.keys.width,),
            "wq_b": (width, self.query_rank),
            "attn_sink": (self.heads,),
            "wo_a": (low, width // self.groups),
            "wo_b": (hidden, low),
        }
        for module, spec in self.compressors.items():
            shapes[f"{module}.ape"] = spec.pool, spec.input_width // 2
            shapes[f"{module}.norm.weight"] = (spec.width,)
        if self.indexer:
            shapes["indexer.wq_b"] = self.indexer.query_width, self.query_rank
        return shapes

    @property
    def inputs(self) -> tuple[str, ...]:
        return tuple(self.heights)

    @property
    def nested_matrices(self) -> tuple[str, ...]:
        return *self.inputs, "indexer.wq_b"

    @property
    def kernel_matrices(self) -> tuple[str, ...]:
        return ("wo_a",)

    @property
    def caches(self) -> tuple[PagedSpec, ...]:
        """The window's, and then the two of each compressor."""
        caches = [dataclasses.replace(self.keys.caches()[0], window=self.window)]
        if self.entries:
            caches += self.entries.caches(self.indexer.most_tokens if self.indexer else None)
        return *caches, *(self.indexer.keys.caches() if self.indexer else ())

    @property
    def ropes(self) -> tuple[Rope, ...]:
        return (self.keys.rope,)

    @property
    def workspace_bytes_per_token(self) -> int:
        of_indexer = self.indexer.workspace_bytes_per_token if self.indexer else 0
        narrow = sum(self.heights.values()) + self.groups * self.group_rank
        return 9 * self.heads * self.keys.width + 6 * narrow + of_indexer


def parse_compressed(config: Settings, layers: int) -> list[CompressedAttention]:
    config.whole("num_key_value_heads", 1, most=1)
    if config.flag("attention_bias"):
        config.refuse("attention_bias", "false in this family")
    heads, window = (
        config.whole("num_attention_heads", most=MAX_HEADS),
        config.whole("sliding_window"),
    )
    if (width := config.whole("head_dim", most=MAX_WIDTH)) % 32:
        config.refuse("head_dim", "a multiple of 32")
    if heads % (groups := config.whole("o_groups")):
        config.refuse("o_groups", f"a number that splits the {heads} heads evenly")
    near, far = (Compression(width, 1, rope, rope_last=True) for rope in _ropes(config, width))
    sizes = window, groups, config.whole("o_lora_rank")
    plain = CompressedAttention(heads, config.whole("q_lora_rank"), near, *sizes)

    def compressed(kind: str) -> CompressedAttention:
        entries = dataclasses.replace(
            far, pool=_ratio(config, kind), gated=True, overlaps=kind == SPARSE, window=window
        )
        indexer = parse_indexer(config, entries) if kind == SPARSE else None
        return dataclasses.replace(plain, keys=far, entries=entries, indexer=indexer)

    kinds = _layer_types(config, layers)
    specs = {kind: plain if kind == WINDOW else compressed(kind) for kind in set(kinds)}
    return [specs[kind] for kind in kinds]


def parse_windowed(config: Settings) -> CompressedAttention:
    """Of a layer with no entries."""
    [mixer] = parse_compressed(
        Settings({**config.values, "layer_types": [WINDOW]}, config.origin), 1
    )
    return mixer


def _layer_types(config: Settings, layers: int) -> list[str]:
    """A published list of ratios goes on with those of the drafter's layers."""
    if "layer_types" in config:
        return config.choices("layer_types", (WINDOW, SPARSE, HEAVY), layers)
    if "compress_ratios" not in config:
        return [SPARSE if layer > 2 and layer % 2 else HEAVY for layer in range(layers)]
    ratios = config.items("compress_ratios")[:layers]
    if len(ratios) < layers or not all(type(r) is int and r in PUBLISHED_RATIOS for r in ratios):
        config.refuse("compress_ratios", f"0, 4 or 128 for each of {layers} layers")
    return [PUBLISHED_RATIOS[ratio] for ratio in ratios]


def _ratio(config: Settings, kind: str) -> int:
    rates, usual = config.section("compress_rates"), 4 if kind == SPARSE else 128
    key = "compress_rate_csa" if kind == SPARSE else "compress_rate_hca"
    place, key = (config, key) if key in config else (rates, kind)
    if (ratio := place.whole(key, usual)) not in POOLS[1:]:
        place.refuse(key, f"a power of two from 2 to {POOLS[-1]}")
    return ratio


def _ropes(config: Settings, head_width: int) -> tuple[Rope, Rope]:
    """Of the layers with no entries, and of the others. Only theirs is stretched, with no gain."""
    usual = config.whole("qk_rope_head_dim", head_width // 8) / head_width
    width = int(head_width * config.number("partial_rotary_factor", usual))
    if width % 2 or not 0 < width <= head_width:
        config.refuse("qk_rope_head_dim", f"an even number up to {head_width}")
    nested = config.section("rope_parameters")
    if "main" in nested:
        both = [nested.section(name).values for name in ("main", "compress")]
    else:
        far = {**rope_settings(config).values, "rope_theta": config.number("compress_rope_theta")}
        gain = (
            {"attention_factor": 1.0} if "yarn" in (far.get("type"), far.get("rope_type")) else {}
        )
        both = [{"rope_theta": config.number("rope_theta", 1e4)}, gain | far]
    alone = config.without({"rope_parameters"}).values
    ropes = (
        parse_rope(Settings({**alone, "rope_scaling": v}, config.origin), width, True) for v in both
    )
    (near_rope, _), (far_rope, _) = ropes
    return near_rope, far_rope
