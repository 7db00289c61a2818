"""How many bytes a model's weights, cache and working space take."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

from localmla.checkpoint.architecture import Architecture
from localmla.checkpoint.formats import Format, Layout
from localmla.checkpoint.inventory import Entry, Inventory
from localmla.sizes import MIB

CacheType = Literal["float32", "bfloat16", "fp8"]

KEY_BLOCK_BYTES = 96 * MIB  # of expanded keys and values, which a prompt attends to at a time
LOGIT_ROWS = 64  # the most that are computed at a time


@dataclass(frozen=True)
class Footprint:
    architecture: Architecture
    outer_bytes: int  # the embedding, the last norm and the head
    layer_bytes: tuple[int, ...]  # without routed experts
    one_expert_bytes: int
    lookup_bytes: int  # of the outer bytes, an embedding of which a token reads one row
    suits_triton: bool

    @classmethod
    def of(cls, architecture: Architecture, format_of: Callable[[Entry], Format]) -> "Footprint":
        def size(entries: Iterable[Entry]) -> int:
            return sum(
                4 * e.shape[0]
                if e.role == "vector"
                else Layout(e.shape[0], e.shape[1], format_of(e)).nbytes
                for e in entries
            )

        inventory = Inventory(architecture)
        layers = [
            [entry for entry in inventory.layer(layer) if entry.role != "expert"]
            for layer in range(architecture.layers)
        ]
        sparse = [layer for layer, has_experts in enumerate(architecture.sparse) if has_experts]
        expert = list(inventory.experts(sparse[0])[0]) if sparse else []
        entries = [*inventory.outer(), *expert, *(entry for layer in layers for entry in layer)]
        return cls(
            architecture,
            outer_bytes=size(inventory.outer()),
            layer_bytes=tuple(map(size, layers)),
            one_expert_bytes=size(expert),
            lookup_bytes=0 if architecture.tied_head else size([inventory.embedding]),
            suits_triton=all(
                format_of(e).element in ("int4", "int8", "bfloat16") and e.shape[1] % 32 == 0
                for e in entries
                if e.role not in ("vector", "router")
            ),
        )

    @property
    def sparse_layers(self) -> int:
        return sum(self.architecture.sparse)

    @property
    def experts(self) -> int:
        """In each sparse layer."""
        mixture = self.architecture.mixture
        return mixture.experts if mixture and self.sparse_layers else 0

    @property
    def dense_bytes(self) -> int:
        return self.outer_bytes + sum(self.layer_bytes)

    @property
    def weight_bytes(self) -> int:
        return self.dense_bytes + self.expert_bytes(self.experts)

    def expert_bytes(self, in_each_layer: int) -> int:
        return in_each_layer * self.sparse_layers * self.one_expert_bytes

    def routed_bytes(self, tokens: int) -> float:
        """The experts that a step of so many tokens must read, if they are routed evenly."""
        mixture = self.architecture.mixture
        touched = 1 - (1 - mixture.top_k / mixture.experts) ** tokens if mixture else 0
        return touched * self.expert_bytes(self.experts)

    def step_bytes(self, tokens: int) -> float:
        return self.dense_bytes - self.lookup_bytes + self.routed_bytes(tokens)


def cache_bytes_per_token(architecture: Architecture, cache_type: CacheType) -> int:
    spec = architecture.attention
    width = sum(spec.cache_parts)
    row_bytes = {"float32": 4 * width, "bfloat16": 2 * width, "fp8": width + 8}[cache_type]
    return architecture.layers * spec.cache_heads * row_bytes


def workspace_bytes(architecture: Architecture, chunk: int, lanes: int) -> int:
    """An upper bound on a step's temporary tensors."""
    spec, mixture, hidden = architecture.attention, architecture.mixture, architecture.hidden
    attention = 6 * spec.heads * (spec.query_width + spec.value_width)
    attention += 4 * spec.cache_heads * sum(spec.cache_parts)
    mlp = 2 * architecture.dense_width
    if mixture:
        mlp = max(mlp, 2 * mixture.top_k * (mixture.width + hidden) + 2 * mixture.shared_width)
    logits = (32 * lanes + 8 * LOGIT_ROWS) * architecture.vocabulary
    # Freed blocks of one half of a layer do not always fit the tensors of the other.
    return chunk * (attention + mlp + 20 * hidden) + 2 * KEY_BLOCK_BYTES + logits + 64 * MIB
