"""Multi-head latent attention (MLA)."""

import math
from dataclasses import dataclass

from localmla.checkpoint.cache_specs import PagedSpec
from localmla.checkpoint.mixers.spec import MAX_HEAD_WIDTH, MAX_HEADS, MixerSpec, Shape
from localmla.checkpoint.rope import Rope, parse_rope, refuse_partial_rope
from localmla.checkpoint.settings import Settings


@dataclass(frozen=True)
class LatentAttention(MixerSpec):
    """A cached row is `[latent | rotated key]`, shared by all heads."""

    heads: int
    query_rank: int | None
    rank: int
    nope_width: int  # the channels of a query or key that are not rotated
    value_width: int
    rope: Rope
    scale: float
    latent_eps: float
    # GGUF files hold `kv_b_proj` as two matrices, of which the keys' is transposed in each head.
    split_kv_up: bool = False

    @property
    def query_width(self) -> int:
        return self.nope_width + self.rope.width

    @property
    def row_width(self) -> int:
        return self.rank + self.rope.width

    def tensors(self, hidden: int) -> dict[str, Shape]:
        queries = self.heads * self.query_width
        shapes: dict[str, Shape] = {"q_proj": (queries, hidden)}
        if self.query_rank:
            shapes = {
                "q_a_proj": (self.query_rank, hidden),
                "q_a_layernorm.weight": (self.query_rank,),
                "q_b_proj": (queries, self.query_rank),
            }
        kv_up = {"kv_b_proj": (self.heads * (self.nope_width + self.value_width), self.rank)}
        if self.split_kv_up:
            kv_up = {
                "k_b_proj": (self.heads * self.rank, self.nope_width),
                "v_b_proj": (self.heads * self.value_width, self.rank),
            }
        return shapes | {
            "kv_a_proj_with_mqa": (self.row_width, hidden),
            "kv_a_layernorm.weight": (self.rank,),
            **kv_up,
            "o_proj": (hidden, self.heads * self.value_width),
        }

    @property
    def inputs(self) -> tuple[str, ...]:
        return "q_a_proj" if self.query_rank else "q_proj", "kv_a_proj_with_mqa"

    @property
    def caches(self) -> tuple[PagedSpec, ...]:
        return (PagedSpec(1, (self.rank, self.rope.width)),)

    @property
    def kernel_matrices(self) -> tuple[str, ...]:
        return ("k_b_proj", "v_b_proj") if self.split_kv_up else ("kv_b_proj",)

    @property
    def key_bytes(self) -> int:
        return 2 * (self.row_width + self.heads * (self.nope_width + self.value_width))

    @property
    def ropes(self) -> tuple[Rope, ...]:
        return (self.rope,)

    @property
    def workspace_bytes_per_token(self) -> int:
        return 6 * self.heads * (self.query_width + self.value_width) + 4 * self.row_width


@dataclass(frozen=True)
class LatentParser:
    """Reads each layer's MLA from a config."""

    latent_eps: float | None = 1e-6  # of the norms inside; None follows `rms_norm_eps`
    rotates: bool = True

    def __call__(self, config: Settings, layers: int) -> list[LatentAttention]:
        if config.flag("attention_bias"):
            config.refuse("attention_bias", "false in this family")
        if "layer_types" in config:
            config.choices("layer_types", ("full_attention",), layers)
        refuse_partial_rope(config)
        heads = config.whole("num_attention_heads", most=MAX_HEADS)
        nope_width = config.whole("qk_nope_head_dim", most=MAX_HEAD_WIDTH)
        rope, softmax_gain = self._rope(config)
        usual_value_width = config.whole("hidden_size") // heads
        attention = LatentAttention(
            heads=heads,
            query_rank=config.whole("q_lora_rank") if "q_lora_rank" in config else None,
            rank=config.whole("kv_lora_rank", most=MAX_HEAD_WIDTH),
            nope_width=nope_width,
            value_width=config.whole("v_head_dim", usual_value_width, most=MAX_HEAD_WIDTH),
            rope=rope,
            scale=softmax_gain / math.sqrt(nope_width + rope.width),
            latent_eps=self.latent_eps or config.number("rms_norm_eps", 1e-6),
        )
        return [attention] * layers

    def _rope(self, config: Settings) -> tuple[Rope, float]:
        if not self.rotates:
            return Rope(config.whole("qk_rope_head_dim", 0, least=0, most=0), 1e4, True), 1.0
        if (width := config.whole("qk_rope_head_dim", most=MAX_HEAD_WIDTH)) % 2:
            config.refuse("qk_rope_head_dim", "an even number")
        return parse_rope(config, width, config.flag("rope_interleave", True))
