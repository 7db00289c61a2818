"""A placement: how much of a model goes where. `planner.py` makes one."""

import dataclasses
from dataclasses import dataclass

from localmla.checkpoint.architecture import Architecture
from localmla.checkpoint.cache_specs import CacheType, PagedSpec
from localmla.engine.cache.layout import CacheLayout
from localmla.engine.planning.footprint import Footprint

MAX_VERIFIED_TOKENS = 8  # in a step with draft tokens, those and the sampled ones together
_LEAN_DRAFTS = 3
_SPARE_SNAPSHOTS = 4  # for system prompts, long texts and the start of a turn
DISK_SLOTS = 8  # experts that are read from disk at a time
# A desktop's rates in practice, in bytes per second. They serve only to estimate a speed.
_VRAM_RATE, _RAM_RATE, _DISK_RATE = 250e9, 35e9, 1.5e9


@dataclass(frozen=True)
class Plan:
    """In each MoE layer the resident experts come first, then those in RAM, then those on disk."""

    context: int
    max_sequences: int  # that can run at once
    chunk: int  # tokens in a step
    cache_type: CacheType
    resident_experts: int  # always on the main device, with no other copy
    ram_experts: int = 0
    gpu_layers: int = 0  # the first ones
    expert_slots: int = 0  # in VRAM, for copies of the most used experts in RAM
    ring_slots: int = 0  # in VRAM, through which prefill streams the other experts
    lends_pages: bool = False  # whether unused KV pages serve as more expert slots
    embedding_in_ram: bool = False  # pinned, since a token reads only one row of it
    vram_bytes: int = 0
    ram_bytes: int = 0
    shares_context: bool = False  # whether all sequences together hold one context
    is_lean: bool = False  # whether it holds no spare snapshots, and few states for drafts
    speculate: str = "off"
    uses_mtp: bool = False  # whether the MTP layer is loaded, on the device of the head
    offloads_mtp: bool = False  # whether that is a GPU, and the layer's experts are in RAM

    @property
    def caches_experts(self) -> bool:
        """Whether experts move between RAM and VRAM. Otherwise each stays where it was loaded."""
        return self.ring_slots > 0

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

    def experts_in_vram(self, footprint: Footprint) -> float:
        """The share of the experts that VRAM holds when the context is full."""
        if not self.gpu_layers or not footprint.experts:
            return float(bool(self.gpu_layers))
        cached = self.expert_slots / footprint.moe_layers
        return (self.resident_experts + cached) / footprint.experts

    def experts_on_disk(self, footprint: Footprint) -> float:
        absent = footprint.experts - self.resident_experts - self.ram_experts
        return absent / (footprint.experts or 1)

    def estimated_tps(self, footprint: Footprint) -> float:
        """Decode on a typical desktop, with even routing."""
        routed, on_gpu = footprint.routed_bytes(1), footprint.visited_bytes(self.gpu_layers)
        if self.gpu_layers == len(footprint.layer_bytes):
            on_gpu += footprint.outer_bytes - footprint.lookup_bytes
        vram = on_gpu + routed * self.experts_in_vram(footprint)
        disk = routed * self.experts_on_disk(footprint)
        ram = footprint.step_bytes(1) - vram
        return 1 / (vram / _VRAM_RATE + ram / _RAM_RATE + disk / _DISK_RATE)
