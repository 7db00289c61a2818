"""Where a model would run, from its size alone. `localmla plan` is exact."""

from localmla.engine.planning.budget import Budget
from localmla.sizes import GIB

IN_VRAM, FROM_DISK = "in VRAM", "from disk, slowly"
_OVERHEAD_BYTES = 2 * GIB  # the runtime, working space and a short context


def where_it_runs(weight_bytes: int, budget: Budget) -> str:
    vram_room = max(0, (budget.vram_bytes or 0) - _OVERHEAD_BYTES)
    if weight_bytes <= vram_room:
        return IN_VRAM
    if weight_bytes <= vram_room + budget.ram_bytes - _OVERHEAD_BYTES:
        return "in VRAM and RAM" if vram_room else "in RAM"
    return FROM_DISK
