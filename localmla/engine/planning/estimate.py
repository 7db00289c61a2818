"""The speed of decode that a plan should reach, from the rates of a machine's memories."""

from dataclasses import dataclass

from localmla.checkpoint.cache_specs import PAGE_TOKENS
from localmla.engine.cache.layout import bytes_per_token
from localmla.engine.planning.footprint import Footprint
from localmla.engine.planning.plan import Plan

# These were fitted to `benchmarks.placements` on an H100.
_LAYER_S = 20e-6  # what a GPU takes for a layer besides reading its weights
_EXPERT_HAND_OFF_S, _MATRIX_HAND_OFFS_S = 20e-6, 80e-6  # between the GPU and the CPU, in a layer
_DISK_LATENCY_S = 300e-6  # what a layer that reads the disk waits for it, beyond the bytes
_RAM_YIELD = 0.85  # of a probe's rate: short products leave threads idle at their ends
_TORCH_TRAFFIC = 10  # plain torch widens each matrix to float32 before it multiplies


@dataclass(frozen=True)
class Rates:
    """In bytes per second. The defaults are a typical desktop's."""

    vram: float = 300e9
    cpu: float = 40e9  # at which its threads multiply a token by weights in RAM
    # The same, and copies from RAM to the GPU, while both run:
    cpu_beside_pcie: float = 30e9
    pcie: float = 15e9
    disk: float = 1.5e9

    @property
    def pcie_share(self) -> float:
        """Of weights in RAM, the share for the GPU, so that it ends with the CPU."""
        return self.pcie / (self.pcie + self.cpu_beside_pcie)


def decode_tps(plan: Plan, footprint: Footprint, rates: Rates) -> float:
    """Of one sequence in a short context, with even routing."""
    architecture, routed = footprint.architecture, footprint.routed_bytes(1)
    in_vram = min(1.0, plan.experts_in_vram(footprint) + _lent_share(plan, footprint))
    on_disk = max(0.0, plan.experts_on_disk(footprint) - _lent_share(plan, footprint))
    disk_s = routed * on_disk / rates.disk
    if on_disk and (mixture := architecture.mixture):
        reading_layers = len(architecture.moe_visits) * (1 - (1 - on_disk) ** mixture.top_k)
        disk_s += reading_layers * _DISK_LATENCY_S
    if not plan.uses_gpu:
        return 1 / (footprint.step_bytes(1) / (_RAM_YIELD * rates.cpu) + disk_s)

    first_in_ram = len(footprint.movable) - plan.ram_layers
    moved = [footprint.movable[n].nbytes for n in architecture.visits if n >= first_in_ram]
    from_ram = routed * (1 - in_vram) + sum(moved) + footprint.movable_head_bytes * plan.head_in_ram
    from_vram, ram_rate = footprint.step_bytes(1) - from_ram, rates.cpu_beside_pcie + rates.pcie
    if plan.mode == "torch":
        from_vram, ram_rate = from_vram * _TORCH_TRAFFIC, rates.cpu
    fixed_s = len(architecture.visits) * _LAYER_S + len(moved) * _MATRIX_HAND_OFFS_S
    fixed_s += len(architecture.moe_visits) * _EXPERT_HAND_OFF_S * (in_vram < 1)
    return 1 / (fixed_s + from_vram / rates.vram + from_ram / (_RAM_YIELD * ram_rate) + disk_s)


def _lent_share(plan: Plan, footprint: Footprint) -> float:
    """Of the experts, in KV pages that a short context does not use."""
    if not plan.lends_pages:
        return 0.0
    layout = plan.cache_layout(footprint.architecture)
    nbytes = layout.full_pages * PAGE_TOKENS * bytes_per_token(layout.specs, plan.cache_type)
    return nbytes / footprint.expert_bytes(footprint.experts)
