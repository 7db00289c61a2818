"""Qwen's sparse attention: GQA over the blocks of tokens that an indexer chooses."""

import dataclasses
from dataclasses import dataclass

from localmla.checkpoint.cache_specs import PagedSpec
from localmla.checkpoint.mixers.gqa import FULL, GroupedAttention
from localmla.checkpoint.mixers.indexer import (
    MAX_BUDGET,
    MAX_INDEX_HEADS,
    MAX_INDEX_WIDTH,
    POOLS,
    Compression,
    Indexer,
)
from localmla.checkpoint.mixers.layer_types import HybridParser
from localmla.checkpoint.mixers.spec import MixerSpec, Shape
from localmla.checkpoint.settings import Settings


@dataclass(frozen=True, kw_only=True)
class IndexedGroupedAttention(GroupedAttention):
    """All heads see the same blocks, and the block that is not yet complete."""

    indexer: Indexer
    split_index: bool = False  # GGUF files hold the indexer's queries and key as two matrices

    @property
    def index_heights(self) -> dict[str, int]:
        """Of the matrices that give the indexer's `[queries | key]`."""
        queries, key = self.indexer.query_width, self.indexer.keys.width
        if self.split_index:
            return {"indexer.q_proj": queries, "indexer.k_proj": key}
        return {"indexer.index_qk_proj": queries + key}

    def tensors(self, hidden: int) -> dict[str, Shape]:
        return {
            **super().tensors(hidden),
            **{name: (rows, hidden) for name, rows in self.index_heights.items()},
            **{f"indexer.{part}_layernorm.weight": (self.indexer.keys.width,) for part in "qk"},
        }

    @property
    def nested_matrices(self) -> tuple[str, ...]:
        return tuple(self.index_heights)

    @property
    def caches(self) -> tuple[PagedSpec, ...]:
        rows = dataclasses.replace(super().caches[0], most_read=self.indexer.most_tokens)
        return rows, *self.indexer.keys.caches()

    @property
    def workspace_bytes_per_token(self) -> int:
        return super().workspace_bytes_per_token + self.indexer.workspace_bytes_per_token


def indexed_hybrid(config: Settings, layers: int) -> list[MixerSpec]:
    """Qwen3.5's layers, with an indexer in each that attends. Configs have two names for those."""
    if "layer_types" in config:
        kinds = config.choices(
            "layer_types", (FULL, "indexed_attention", "linear_attention"), layers
        )
        kinds = [FULL if kind == "indexed_attention" else kind for kind in kinds]
        config = Settings({**config.values, "layer_types": kinds}, config.origin)
    return [
        IndexedGroupedAttention(**vars(mixer), indexer=_indexer(config, mixer))
        if isinstance(mixer, GroupedAttention)
        else mixer
        for mixer in HybridParser(gates=("silu", "swish", "sigmoid"))(config, layers)
    ]


def _indexer(config: Settings, attention: GroupedAttention) -> Indexer:
    config.whole("indexer_kv_heads", most=1)
    if (pool := config.whole("indexer_compress_ratio")) not in POOLS[:-1]:
        config.refuse("indexer_compress_ratio", f"a power of two up to {POOLS[-2]}")
    if (tokens := config.whole("indexer_budget", most=MAX_BUDGET * pool)) % pool:
        config.refuse("indexer_budget", f"whole blocks of {pool} tokens")
    width = config.whole("indexer_head_dim", least=attention.rope.width, most=MAX_INDEX_WIDTH)
    if 2 * width % pool:  # so that each token has whole bytes of its block's key, on disk
        config.refuse("indexer_head_dim", f"a multiple of {pool // 2}")
    heads = config.whole("indexer_n_heads", most=MAX_INDEX_HEADS)
    return Indexer(heads, Compression(width, pool, attention.rope), tokens // pool)
