"""A placement: how much of a model goes where. `planner.py` makes one."""

import dataclasses
from dataclasses import dataclass
from typing import Literal

from localmla.checkpoint.architecture import Architecture
from localmla.checkpoint.cache_specs import CacheType, PagedSpec
from localmla.engine.cache.layout import CacheLayout
from localmla.engine.planning.footprint import Footprint

MAX_VERIFIED_TOKENS = 8  # in a step with draft tokens, those and the sampled ones together
GRAPH_TOKENS = (16, 32, 64, 128, 256, 512)  # the sizes of the graphs for short prompts
_LEAN_DRAFTS = 3
_SPARE_SNAPSHOTS = 4  # for system prompts, long texts and the start of a turn
SPARE_SLOTS = 16  # in RAM, through which experts from disk pass when all others are in use

Mode = Literal[
    "cpu",  # no GPU is used
    "resident",  # on the Triton kernels, with every expert in VRAM
    "cached",  # on the Triton kernels, with VRAM as a cache of the experts
    "torch",  # on a GPU with plain torch, for weights that the Triton kernels do not take
]


@dataclass(frozen=True)
class Plan:
    """In each MoE layer the resident experts come first, and then those in RAM.

    If the two leave any out, experts are read from disk, and `ram_experts` counts slots.
    """

    context: int
    max_sequences: int  # that can run at once
    chunk: int  # tokens in a step
    cache_type: CacheType
    resident_experts: int  # always on the main device, with no other copy
    ram_experts: int = 0
    mode: Mode = "cpu"
    ram_layers: int = 0  # the last ones, which run on the GPU with their movable matrices in RAM
    head_in_ram: bool = False
    staging_bytes: int = 0  # in VRAM, through which those matrices pass
    expert_slots: int = 0  # in VRAM, for copies of the most used experts in RAM
    ring_slots: int = 0  # in VRAM, through which prefill streams the other experts
    lends_pages: bool = False  # whether unused KV pages serve as more expert slots
    embedding_in_ram: bool = False  # pinned, since a token reads only one row of it
    graph_tokens: int = 0  # the most tokens of a prompt for which a graph has its memory
    vram_bytes: int = 0
    ram_bytes: int = 0
    shares_context: bool = False  # whether all sequences together hold one context
    is_lean: bool = False  # whether it holds no spare snapshots, and few states for drafts
    speculate: str = "off"
    uses_mtp: bool = False  # whether the MTP layer is loaded, on the device of the head
    offloads_mtp: bool = False  # whether that is a GPU, and the layer's experts are in RAM

    @property
    def uses_gpu(self) -> bool:
        return self.mode != "cpu"

    @property
    def caches_experts(self) -> bool:
        """Whether experts move between RAM and VRAM."""
        return self.mode == "cached"

    @property
    def has_ram_matrices(self) -> bool:
        return self.ram_layers > 0 or self.head_in_ram

    @property
    def padding_slot(self) -> int:
        """The sequence slot that a batch's rows of padding use, after the real ones."""
        return self.max_sequences

    @property
    def max_drafts(self) -> int:
        """The most draft tokens in a step."""
        return 0 if self.speculate == "off" else MAX_VERIFIED_TOKENS - 1

    @property
    def used_drafts(self) -> int:
        """The most that a step is given: each needs a state of its own."""
        return min(self.max_drafts, _LEAN_DRAFTS) if self.is_lean else self.max_drafts

    @property
    def sampled_rows(self) -> int:
        """The most tokens that one step samples."""
        return max(self.max_sequences, 1 + self.max_drafts)

    def cache_layout(self, architecture: Architecture) -> CacheLayout:
        """The MTP layer's caches come last. It runs a token behind, so it gets no window."""
        specs = architecture.cache_specs
        if self.uses_mtp:
            specs += tuple(
                dataclasses.replace(spec, window=None) if isinstance(spec, PagedSpec) else spec
                for spec in architecture.mtp_layer.mixer.caches
            )
        sizes = self.context, self.max_sequences, self.chunk
        spare = 0 if self.is_lean else _SPARE_SNAPSHOTS
        return CacheLayout(specs, *sizes, self.shares_context, self.used_drafts, spare)

    def gpu_layers(self, footprint: Footprint) -> int:
        """How many have all their weights besides the experts in VRAM."""
        return len(footprint.layer_bytes) - self.ram_layers if self.uses_gpu else 0

    def ram_matrix_bytes(self, footprint: Footprint) -> int:
        moved = footprint.movable[len(footprint.movable) - self.ram_layers :]
        head_bytes = footprint.movable_head_bytes * self.head_in_ram
        return head_bytes + sum(layer.nbytes for layer in moved)

    def experts_in_vram(self, footprint: Footprint) -> float:
        """The share of the experts that VRAM holds when the context is full."""
        if not self.uses_gpu or not footprint.experts:
            return float(self.uses_gpu)
        cached = self.expert_slots / footprint.moe_layers
        return (self.resident_experts + cached) / footprint.experts

    def reads_disk(self, footprint: Footprint) -> bool:
        return self.resident_experts + self.ram_experts < footprint.experts

    def experts_on_disk(self, footprint: Footprint) -> float:
        """The share that is neither in VRAM nor in RAM. No expert is then in both."""
        if not self.reads_disk(footprint):
            return 0.0
        held = self.resident_experts + self.ram_experts + self.expert_slots / footprint.moe_layers
        return max(0.0, 1 - held / footprint.experts)


def most_rows(layout: CacheLayout) -> int:
    """Of any batch, with the padding that graphs and the warm-up add."""
    rows = max(layout.chunk, layout.max_sequences * MAX_VERIFIED_TOKENS, GRAPH_TOKENS[-1])
    return 1 << (rows - 1).bit_length()
