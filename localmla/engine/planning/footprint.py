"""How many bytes a model's weights, cache and working space take."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from localmla.checkpoint.architecture import Architecture, MlpSpec
from localmla.checkpoint.cache_specs import CacheType
from localmla.checkpoint.inventory import Entry, Inventory, MlpEntries
from localmla.checkpoint.layouts import FormatOf, joined, mlp_layouts
from localmla.formats.format import Format, Layout
from localmla.sizes import MIB

KEY_BLOCK_BYTES = 96 * MIB  # of expanded keys and values, which a prompt attends to at a time
SCORE_BYTES = 32 * MIB  # of an indexer's scores at a time. It gathers no block of keys
LOGIT_ROWS = 64  # the most rows of logits that are computed at a time


class MtpBytes(NamedTuple):
    """The size of the layer for multi-token prediction (MTP)."""

    dense: int = 0
    experts: int = 0


class Movable(NamedTuple):
    """The matrices of a layer that may lie in RAM while the layer runs on a GPU."""

    nbytes: int
    largest_bytes: int  # of one projection, or of the dense MLP


@dataclass(frozen=True)
class Footprint:
    architecture: Architecture
    outer_bytes: int  # the embedding, the last norm and the head
    layer_bytes: tuple[int, ...]  # without routed experts
    expert_sizes: tuple[int, ...]  # the bytes of one expert, for each MoE layer
    lookup_bytes: int  # of the outer bytes, an embedding of which a token reads one row
    exact: bool  # whether the model asks for more precision than bf16
    suits_triton: bool
    elements: frozenset[str]  # of its matrices
    bulk_format: Format  # that of most weights, as a rule
    movable: tuple[Movable, ...]  # for each layer
    movable_head_bytes: int  # 0 if the head cannot lie in RAM
    widest: int  # the most rows or columns of any matrix
    mtp: MtpBytes | None = None  # the other figures here leave the MTP layer out

    @classmethod
    def of(
        cls, architecture: Architecture, format_of: FormatOf, with_mtp: bool = False
    ) -> "Footprint":
        inventory, layouts = Inventory(architecture), set[Layout]()

        def size(*entries: Entry) -> int:
            if entries[0].role == "vector":
                return 4 * math.prod(entries[0].shape)
            layouts.update(parts := joined(entries, format_of))
            return sum(part.nbytes for part in parts)

        def mlp_size(every: list[MlpEntries]) -> int:
            """The bytes of a slot that holds any one of them."""
            mlps = mlp_layouts(every, format_of)
            layouts.update(part for mlp in mlps.distinct for part in (*mlp.gate_up, mlp.down))
            return mlps.slot_bytes if every else 0

        def layer_size(layer: int) -> int:
            products = sum(size(*entries) for entries in inventory.mixer_products(layer))
            others = [entry for entry in inventory.mixer(layer).values() if entry.role == "vector"]
            others += inventory.small_tensors(layer)
            dense = inventory.dense_mlp(layer)
            return products + sum(map(size, others)) + mlp_size([dense] if dense else [])

        def movable(layer: int) -> Movable:
            mixer, dense = inventory.mixer(layer), inventory.dense_mlp(layer)
            fixed = [mixer[name] for name in architecture.layer(layer).mixer.kernel_matrices]
            sizes = [
                size(*each) for each in inventory.mixer_products(layer) if each[0] not in fixed
            ]
            sizes.append(mlp_size([dense] if dense else []))
            return Movable(sum(sizes), max(sizes))

        def mtp_size(layer: int) -> MtpBytes:
            dense = layer_size(layer) + sum(map(size, inventory.mtp_parts(layer).values()))
            experts = inventory.experts(layer)
            return MtpBytes(dense, mlp_size(experts) * len(experts))

        layers = range(len(architecture.layers))
        exact = _is_exact(inventory, format_of)
        # The GPU takes a head in RAM some rows at a time, so no rows may share their scales.
        head_moves = not architecture.tied_head and format_of(inventory.head).band == 1
        return cls(
            architecture,
            outer_bytes=sum(map(size, inventory.outer())),
            layer_bytes=tuple(map(layer_size, layers)),
            expert_sizes=tuple(
                mlp_size(inventory.experts(layer)) for layer in architecture.moe_layers
            ),
            lookup_bytes=0 if architecture.tied_head else size(inventory.embedding),
            mtp=mtp_size(len(layers)) if with_mtp else None,
            exact=exact,
            suits_triton=not exact and all(layout.columns % 32 == 0 for layout in layouts),
            elements=frozenset(layout.format.element for layout in layouts),
            bulk_format=format_of(_bulk_entry(inventory)),
            movable=tuple(map(movable, layers)),
            movable_head_bytes=size(inventory.head) if head_moves else 0,
            widest=max(max(layout.rows, layout.columns) for layout in layouts),
        )

    @property
    def one_expert_bytes(self) -> int:
        """The size of a slot that can hold any expert."""
        return max(self.expert_sizes, default=0)

    @property
    def moe_layers(self) -> int:
        return len(self.architecture.moe_layers)

    @property
    def experts(self) -> int:
        """The number of experts in each MoE layer."""
        mixture = self.architecture.mixture
        return mixture.experts if mixture else 0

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
        sizes = dict(zip(self.architecture.moe_layers, self.expert_sizes, strict=True))
        return touched * self.experts * sum(sizes[n] for n in self.architecture.moe_visits)

    def step_bytes(self, tokens: int) -> float:
        """A looped model reads a layer once for each visit."""
        layers = sum(self.layer_bytes[n] for n in self.architecture.visits)
        return self.outer_bytes - self.lookup_bytes + layers + self.routed_bytes(tokens)


def _bulk_entry(inventory: Inventory) -> Entry:
    architecture = inventory.architecture
    if architecture.moe_layers:
        return inventory.experts(architecture.moe_layers[-1])[0].gate_up[0]
    if dense := inventory.dense_mlp(0):
        return dense.gate_up[0]
    return inventory.mixer_inputs(0)[0]


def _is_exact(inventory: Inventory, format_of: FormatOf) -> bool:
    """Whether the whole model is in fp32 or in fp16.

    A GGUF file's norms are fp32 whatever its matrices are. Its F16 is a compact type like the
    others, and in a mixed file often that of a few matrices only.
    """
    output = inventory.mixer(0)[inventory.architecture.layers[0].mixer.output]
    element, of_norms = (format_of(entry).element for entry in (output, inventory.final_norm))
    return element == "float32" or element == of_norms == "float16"


def rope_bytes(architecture: Architecture, context: int) -> int:
    return sum(rope.table_bytes(context) for rope in architecture.ropes)


def workspace_bytes(architecture: Architecture, chunk: int, sampled_rows: int, context: int) -> int:
    """An upper bound on a step's temporary tensors."""
    logits = (48 * sampled_rows + 12 * LOGIT_ROWS) * architecture.vocabulary
    key_bytes = max(layer.mixer.key_bytes for layer in architecture.layers)
    keys = min(KEY_BLOCK_BYTES, context * key_bytes)
    return chunk * _workspace_per_token(architecture) + 2 * keys + logits + 64 * MIB


def graph_bytes(architecture: Architecture, tokens: int) -> int:
    """The temporary tensors of the graphs for short prompts, which other steps cannot use.

    Their rows attend as in decode, where MLA's absorbed heads are four times as wide.
    """
    return tokens * _workspace_per_token(architecture, mixer_factor=4)


def _workspace_per_token(architecture: Architecture, mixer_factor: int = 1) -> int:
    layers, hidden = architecture.layers, architecture.hidden
    mixer = max(layer.mixer.workspace_bytes_per_token for layer in layers)
    mlp = max(_mlp_workspace_per_token(layer.mlp, hidden) for layer in layers)
    streams = 20 * hidden
    if architecture.streams:  # themselves, their norm, their gates, and a product's operand
        streams += 14 * architecture.residual_width
    if ngrams := architecture.ngrams:  # the rows, and keys that are projected, gated and convolved
        streams += 10 * ngrams.width + 4 * architecture.residual_width
    if blocks := [layer.summing.block for layer in layers if layer.summing]:
        # Two passes' sums, and three planes each of a mixer's input, its messages and their blend.
        streams += 4 * hidden * (2 * max(blocks) + 9)
    # The mixer and the MLP both count: blocks that one frees do not always fit the other's tensors.
    return mixer_factor * mixer + mlp + streams


def _mlp_workspace_per_token(mlp: MlpSpec, hidden: int) -> int:
    routed = mlp.mixture.top_k * (mlp.mixture.width + hidden) if mlp.mixture else 0
    return 2 * (routed + mlp.dense_width)
