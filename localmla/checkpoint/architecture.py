"""A model's shape and maths as data. Layers read these fields and never a family's name."""

from dataclasses import dataclass
from typing import Literal

from localmla.checkpoint.cache_specs import CacheSpec, PagedSpec

Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]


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
        """By the whole context: switching in mid-sequence would leave stale keys in the cache."""
        return context > self.original_context


@dataclass(frozen=True)
class Rope:
    width: int
    theta: float
    interleaved: bool  # pairs are (2i, 2i + 1) rather than (i, i + width / 2)
    scaling: Yarn | LongRope | None = None
    gain: float = 1.0  # multiplies cos and sin


@dataclass(frozen=True)
class LatentAttention:
    """MLA. A cached row is `[latent | rotated key]`, shared by all heads."""

    heads: int
    query_rank: int | None
    rank: int
    nope_width: int
    value_width: int
    rope: Rope
    scale: float
    latent_eps: float

    @property
    def query_width(self) -> int:
        return self.nope_width + self.rope.width

    @property
    def cache_heads(self) -> int:
        return 1

    @property
    def cache_parts(self) -> tuple[int, int]:
        return self.rank, self.rope.width

    @property
    def cache(self) -> PagedSpec:
        return PagedSpec(self.cache_heads, self.cache_parts)


@dataclass(frozen=True)
class GroupedAttention:
    """GQA. A cached row is `[key | value]`, shared by a group of heads."""

    heads: int
    cache_heads: int
    rope: Rope
    scale: float
    head_norms: bool
    window: int | None

    @property
    def query_width(self) -> int:
        return self.rope.width

    @property
    def value_width(self) -> int:
        return self.rope.width

    @property
    def cache_parts(self) -> tuple[int, int]:
        return self.rope.width, self.rope.width

    @property
    def cache(self) -> PagedSpec:
        return PagedSpec(self.cache_heads, self.cache_parts, self.window)


@dataclass(frozen=True)
class Mixture:
    """The experts of a sparse layer, and the rule that picks among them."""

    experts: int
    top_k: int
    width: int
    shared_width: int = 0
    sigmoid: bool = False  # otherwise softmax
    biased: bool = False  # choose on score + bias, and rank a group by its best two
    groups: int = 1
    kept_groups: int = 1
    normalize: bool = False
    scale: float = 1.0


@dataclass(frozen=True)
class MlpNames:
    """How a family spells its feed-forward tensors on disk."""

    block: str = "mlp"
    router: str = "gate"
    gate_up_down: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True)
class Architecture:
    family: str
    vocabulary: int
    hidden: int
    sparse: tuple[bool, ...]  # for each layer, whether it has experts
    max_context: int
    attention: LatentAttention | GroupedAttention
    mixture: Mixture | None
    dense_width: int
    activation: Activation
    norm_eps: float
    tied_head: bool
    names: MlpNames
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0

    @property
    def layers(self) -> int:
        return len(self.sparse)

    @property
    def cache_specs(self) -> tuple[CacheSpec, ...]:
        """Of every cache that a forward pass uses, in order."""
        return (self.attention.cache,) * self.layers
