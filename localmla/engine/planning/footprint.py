"""How many bytes a model's weights, cache and working space take."""

from dataclasses import dataclass
from typing import NamedTuple

from localmla.checkpoint.architecture import Architecture
from localmla.checkpoint.cache_specs import CacheType
from localmla.checkpoint.inventory import Entry, Inventory, MlpEntries
from localmla.checkpoint.layouts import FormatOf, joined, mlp_layouts
from localmla.sizes import MIB

KEY_BLOCK_BYTES = 96 * MIB  # of expanded keys and values, which a prompt attends to at a time
LOGIT_ROWS = 64  # the most that are computed at a time


class PredictorBytes(NamedTuple):
    """Of the layer for multi-token prediction (MTP)."""

    dense: int = 0
    experts: int = 0


@dataclass(frozen=True)
class Footprint:
    architecture: Architecture
    outer_bytes: int  # the embedding, the last norm and the head
    layer_bytes: tuple[int, ...]  # without routed experts
    expert_sizes: tuple[int, ...]  # the bytes of one, in each sparse layer
    lookup_bytes: int  # of the outer bytes, an embedding of which a token reads one row
    exact: bool  # whether the weights are finer than bf16
    suits_triton: bool
    predictor: PredictorBytes | None = None  # no other figure here counts it

    @classmethod
    def of(
        cls, architecture: Architecture, format_of: FormatOf, predicts: bool = False
    ) -> "Footprint":
        inventory, widths = Inventory(architecture), set()

        def size(*entries: Entry) -> int:
            if entries[0].role == "vector":
                return 4 * entries[0].shape[0]
            widths.add(entries[0].shape[1])
            return joined(entries, format_of).nbytes

        def mlp_size(entries: MlpEntries | None) -> int:
            layouts = mlp_layouts(entries, format_of) if entries else ()
            widths.update(layout.columns for layout in layouts)
            return sum(layout.nbytes for layout in layouts)

        def layer_size(layer: int) -> int:
            inputs = inventory.attention_inputs(layer)
            others = [entry for entry in inventory.attention(layer).values() if entry not in inputs]
            others += [*inventory.norms(layer), *inventory.router(layer)]
            return size(*inputs) + sum(map(size, others)) + mlp_size(inventory.dense_mlp(layer))

        def predictor_size(layer: int) -> PredictorBytes:
            dense = layer_size(layer) + sum(map(size, inventory.prediction_parts(layer).values()))
            experts = inventory.experts(layer)
            return PredictorBytes(dense, sum(map(mlp_size, experts[:1])) * len(experts))

        layers = range(architecture.layers)
        exact = format_of(inventory.attention(0)["o_proj"]).element in ("float16", "float32")
        return cls(
            architecture,
            outer_bytes=sum(map(size, inventory.outer())),
            layer_bytes=tuple(map(layer_size, layers)),
            expert_sizes=tuple(
                mlp_size(inventory.expert(layer, 0))
                for layer in layers
                if architecture.sparse[layer]
            ),
            lookup_bytes=0 if architecture.tied_head else size(inventory.embedding),
            predictor=predictor_size(len(layers)) if predicts else None,
            exact=exact,
            suits_triton=not exact and all(width % 32 == 0 for width in widths),
        )

    @property
    def one_expert_bytes(self) -> int:
        """Of a slot that can hold any."""
        return max(self.expert_sizes, default=0)

    @property
    def moe_layers(self) -> int:
        return sum(self.architecture.sparse)

    @property
    def experts(self) -> int:
        """In each sparse layer."""
        mixture = self.architecture.mixture
        return mixture.experts if mixture and self.moe_layers else 0

    @property
    def dense_bytes(self) -> int:
        return self.outer_bytes + sum(self.layer_bytes)

    @property
    def weight_bytes(self) -> int:
        return self.dense_bytes + self.expert_bytes(self.experts)

    def cache_type(self, kv_cache: str = "auto") -> CacheType:
        if kv_cache == "fp8":
            return "fp8"
        return "float32" if self.exact else "bfloat16"

    def expert_bytes(self, in_each_layer: int) -> int:
        return in_each_layer * sum(self.expert_sizes)

    def routed_bytes(self, tokens: int) -> float:
        """The experts that a step of so many tokens must read, if they are routed evenly."""
        mixture = self.architecture.mixture
        touched = 1 - (1 - mixture.top_k / mixture.experts) ** tokens if mixture else 0
        return touched * self.expert_bytes(self.experts)

    def step_bytes(self, tokens: int) -> float:
        return self.dense_bytes - self.lookup_bytes + self.routed_bytes(tokens)


def workspace_bytes(architecture: Architecture, chunk: int, sampled_rows: int) -> int:
    """An upper bound on a step's temporary tensors."""
    spec, mixture, hidden = architecture.attention, architecture.mixture, architecture.hidden
    attention = 6 * spec.heads * (spec.query_width + spec.value_width)
    attention += 4 * spec.cache_heads * sum(spec.cache_parts)
    mlp = 2 * architecture.dense_width
    if mixture:
        mlp = max(mlp, 2 * mixture.top_k * (mixture.width + hidden) + 2 * mixture.shared_width)
    logits = (48 * sampled_rows + 12 * LOGIT_ROWS) * architecture.vocabulary
    # Freed blocks of one half of a layer do not always fit the tensors of the other.
    return chunk * (attention + mlp + 20 * hidden) + 2 * KEY_BLOCK_BYTES + logits + 64 * MIB
