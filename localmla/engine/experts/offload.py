"""Everything that serves a GPU with experts from RAM, joined up."""

import dataclasses
from dataclasses import dataclass

import numpy as np
import torch

from localmla.engine.cache import Cache
from localmla.engine.decoder import Decoder
from localmla.engine.experts import history
from localmla.engine.experts.balance import Balance
from localmla.engine.experts.bus import Bus
from localmla.engine.experts.handoff import HandOff
from localmla.engine.experts.policy import STEPS_PER_REVIEW, count_picks
from localmla.engine.experts.pool import ExpertPool, Slot, slots_in
from localmla.engine.experts.spill import HostSpill
from localmla.engine.experts.streaming import Streamer
from localmla.engine.host import pin_budget
from localmla.engine.kernels.gpu.backend import GpuKernels
from localmla.engine.kernels.gpu.common import power_of_two
from localmla.engine.options import Options
from localmla.engine.plan import Plan
from localmla.engine.weights import Mlps
from localmla.reporting import Reporter
from localmla.sizes import show_memory


@dataclass(frozen=True)
class ExpertReport:
    """Since the model was loaded. Times are those of layers with experts, and overlap."""

    uses: np.ndarray  # [sparse layers, experts]
    in_vram: np.ndarray  # the same shape, now
    hits: int
    uploads: int
    decoded_on_cpu: int  # picks
    gpu_s: float
    cpu_s: float
    pcie_s: float

    @property
    def hit_rate(self) -> float:
        return self.hits / max(1, int(self.uses.sum()))


class Offload:
    def __init__(
        self,
        decoder: Decoder,
        caches: list[Cache],
        gpu: GpuKernels,
        host: HostSpill,
        plan: Plan,
        options: Options,
        reporter: Reporter,
    ) -> None:
        self.bus, self.cpu = Bus(gpu.device), host.kernels
        self._adapts = options.placement == "adaptive"
        homes = [layer.spilled for layer in decoder.layers if layer.spilled]
        expert_bytes, experts = homes[0].memory.shape[1], len(homes[0].slots)
        memory = torch.empty(plan.slots, expert_bytes, dtype=torch.uint8, device=gpu.device)
        slots = [Slot(row) for row in memory]
        if plan.lends_cache:
            slots += [slot for cache in caches for slot in slots_in(cache, expert_bytes)]
        budget = pin_budget()
        if budget < sum(home.memory.numel() for home in homes):
            budget -= plan.ring_slots * expert_bytes  # for the buffer that the others pass through
        resident = [
            layer.feed_forward.experts.addresses.tolist()
            if layer.feed_forward.experts
            else [0] * experts
            for layer in decoder.layers
            if layer.spilled
        ]
        addresses = np.concatenate([resident, _pin(homes, self.bus, budget, reporter)], 1)
        self.pool = ExpertPool(homes, addresses, slots, self.bus)
        self.decoder = _with_tables(decoder, self.pool)
        self.streamer = Streamer(self.decoder, host, self.pool, gpu.card, self.bus, plan)
        balance = Balance(expert_bytes, options.pcie_share)
        self.hand_off = HandOff(
            self.decoder, host, gpu, self.bus, balance, power_of_two(plan.lanes)
        )
        self._uses, self._hits, self._steps = np.zeros((len(homes), experts), np.int64), 0, 0
        self._history = history.history_file(decoder) if options.keeps_history else None
        if self._history:
            history.load_counts(self._history, self.pool.policy.counts)
        self.pool.review()
        self.pool.settle()

    def before_step(self, pages: int) -> np.ndarray:
        """Returns which experts the step will find in VRAM."""
        self.pool.yield_pages(pages)
        self._steps += 1
        if self._steps % STEPS_PER_REVIEW == 0:
            self.pool.review(self._adapts)
            self.hand_off.rebalance()
        return self.pool.in_vram

    def after_step(self, routed: np.ndarray, in_vram: np.ndarray) -> None:
        picks = count_picks(routed, in_vram.shape[1])
        self._uses += picks
        self._hits += int(picks[in_vram].sum())
        self.pool.policy.observe(picks, len(routed))

    def report(self) -> ExpertReport:
        seen = self.hand_off.totals()
        return ExpertReport(
            uses=self._uses.copy(),
            in_vram=self.pool.in_vram,
            hits=self._hits,
            uploads=self.pool.uploads,
            decoded_on_cpu=seen.cpu_picks,
            gpu_s=seen.gpu_s,
            cpu_s=seen.cpu_s + self.streamer.cpu_s,
            pcie_s=seen.pcie_s + self.streamer.pcie_s,
        )

    def close(self) -> None:
        self.streamer.close()
        self.bus.close()
        self.hand_off.close()
        if self._history and self._uses.any():
            history.save_counts(self._history, self.pool.policy.counts)


def _pin(homes: list[Mlps], bus: Bus, budget: float, reporter: Reporter) -> np.ndarray:
    """Each expert's address for a kernel, or 0. Layers are pinned whole, while that works."""
    addresses = np.zeros((len(homes), len(homes[0].slots)), np.int64)
    for number, home in enumerate(homes):
        budget -= home.memory.numel()
        if budget < 0:
            break
        if (start := bus.pin(home.memory.flatten())) is None:
            reporter.notice(
                f"The system refused to pin more than {show_memory(number * home.memory.numel())} "
                "of RAM. The model runs, but reads long prompts more slowly."
            )
            break
        own = home.addresses.numpy()
        addresses[number] = np.where(own == 0, 0, own - home.memory.data_ptr() + start)
    return addresses


def _with_tables(decoder: Decoder, pool: ExpertPool) -> Decoder:
    rows, layers = iter(pool.table), []
    for layer in decoder.layers:
        if layer.spilled:
            own = layer.feed_forward.experts or layer.spilled
            experts = dataclasses.replace(own, addresses=next(rows))
            block = dataclasses.replace(layer.feed_forward, experts=experts)
            layer = dataclasses.replace(layer, feed_forward=block)
        layers.append(layer)
    return dataclasses.replace(decoder, layers=tuple(layers))
