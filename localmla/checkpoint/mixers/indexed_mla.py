"""DeepSeek's sparse attention (DSA): MLA over the tokens that an indexer chooses."""

import dataclasses
from dataclasses import dataclass

from localmla.checkpoint.cache_specs import PagedSpec
from localmla.checkpoint.mixers.indexer import Compression, Indexer, parse_indexer
from localmla.checkpoint.mixers.mla import LatentAttention, LatentParser
from localmla.checkpoint.mixers.spec import MixerSpec, Shape
from localmla.checkpoint.rope import Rope
from localmla.checkpoint.settings import Settings

INDEX_NORM_EPS = 1e-6  # of the LayerNorm of the indexer's key, whatever the config says
INDEXED_TYPES = "indexed_attention", "deepseek_sparse_attention", "full_attention"


@dataclass(frozen=True, kw_only=True)
class IndexedLatentAttention(LatentAttention):
    """The indexer's queries come from MLA's normed query of low rank."""

    indexer: Indexer
    chooses: bool = True  # otherwise it has no indexer, and takes the last choice before it

    def tensors(self, hidden: int) -> dict[str, Shape]:
        if not self.chooses:
            return super().tensors(hidden)
        assert self.query_rank
        keys = self.indexer.keys
        width, gates = keys.width, {}
        if keys.gated:
            gates["indexer.wgate"] = width, hidden
            gates["indexer.index_kpool_compress_ape"] = keys.pool, width
        return super().tensors(hidden) | {
            "indexer.wq_b": (self.indexer.query_width, self.query_rank),
            "indexer.wk": (width, hidden),
            "indexer.k_norm.weight": (width,),
            "indexer.k_norm.bias": (width,),
            "indexer.weights_proj": (self.indexer.heads, hidden),
            **gates,
        }

    @property
    def index_inputs(self) -> tuple[str, ...]:
        """These give a token's key, any gates for it, and then each head's weight."""
        return "indexer.wk", *["indexer.wgate"] * self.indexer.keys.gated, "indexer.weights_proj"

    @property
    def nested_matrices(self) -> tuple[str, ...]:
        return "indexer.wq_b", *self.index_inputs

    @property
    def caches(self) -> tuple[PagedSpec, ...]:
        rows = dataclasses.replace(super().caches[0], most_read=self.indexer.most_tokens)
        return (rows, *self.indexer.keys.caches()) if self.chooses else (rows,)

    @property
    def ropes(self) -> tuple[Rope, ...]:
        return self.rope, self.indexer.keys.rope

    @property
    def workspace_bytes_per_token(self) -> int:
        return super().workspace_bytes_per_token + self.indexer.workspace_bytes_per_token

    @property
    def standalone(self) -> MixerSpec:
        return dataclasses.replace(self, chooses=True)


@dataclass(frozen=True)
class IndexedLatentParser:
    latent: LatentParser
    interleaved: bool  # the indexer's rope
    shares: bool = False  # whether the config may let layers share a choice

    def __call__(self, config: Settings, layers: int) -> list[IndexedLatentAttention]:
        if "layer_types" in config:
            config.choices("layer_types", INDEXED_TYPES, layers)
        if config.flag("indexer_rope_interleave", self.interleaved) != self.interleaved:
            config.refuse("indexer_rope_interleave", f"{self.interleaved} in this family".lower())
        config.whole("q_lora_rank")
        [mla] = self.latent(config.without({"layer_types"}), 1)
        rope = dataclasses.replace(mla.rope, interleaved=self.interleaved)
        indexer = parse_indexer(config, Compression(0, 1, rope))
        flags = _choosing_layers(config, layers) if self.shares else [True] * layers
        return [IndexedLatentAttention(**vars(mla), indexer=indexer, chooses=f) for f in flags]


def _choosing_layers(config: Settings, layers: int) -> list[bool]:
    """From a list, or a pattern such as FSSF, or a period."""
    key = "indexer_types" if "indexer_types" in config else "index_topk_pattern"
    if key not in config:
        key, period = "index_skip_topk_offset", max(1, config.whole("index_topk_freq", 1, least=0))
        offset = config.whole(key, 2, least=0)
        flags = [max(layer + 1 - offset, 0) % period == 0 for layer in range(layers)]
    elif isinstance(pattern := config.values[key], str):
        if len(pattern) != layers or set(pattern) - set("FS"):
            config.refuse(key, f"F or S for each of {layers} layers")
        flags = [letter == "F" for letter in pattern]
    else:
        flags = [kind == "full" for kind in config.choices(key, ("full", "shared"), layers)]
    if not flags[0]:
        config.refuse(key, "an indexer in the first layer")
    return flags
