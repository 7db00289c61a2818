"""Everything that serves a GPU with experts from RAM, joined up."""

import dataclasses

import numpy as np
import torch

from localmla.engine.cache.pages import PagedCache
from localmla.engine.kernels.gpu.backend import GpuKernels
from localmla.engine.kernels.gpu.common import power_of_two
from localmla.engine.kernels.gpu.mailbox import PATIENCE_S
from localmla.engine.kernels.weights import Mlps
from localmla.engine.model.decoder import Decoder
from localmla.engine.offload import history
from localmla.engine.offload.balance import Balance
from localmla.engine.offload.bus import Bus
from localmla.engine.offload.handoff import HandOff
from localmla.engine.offload.policy import STEPS_PER_REVIEW, count_picks
from localmla.engine.offload.pool import ExpertPool, Slot, slot_bytes, slots_in
from localmla.engine.offload.report import ExpertReport
from localmla.engine.offload.spill import HostSpill
from localmla.engine.offload.streaming import Streamer
from localmla.engine.options import Options
from localmla.engine.planning.plan import Plan
from localmla.engine.runner.runner import StepLostError
from localmla.platform.memory import pin_limit
from localmla.reporting import Reporter
from localmla.sizes import ceil_div, show_memory


class Offload:
    def __init__(
        self,
        decoder: Decoder,
        caches: list[PagedCache],
        gpu: GpuKernels,
        host: HostSpill,
        plan: Plan,
        options: Options,
        reporter: Reporter,
    ) -> None:
        self.bus, self.cpu = Bus(gpu.torch_device), host.kernels
        self._adapts = options.placement == "adaptive"
        homes = [layer.spilled for layer in decoder.layers if layer.spilled]
        expert_bytes, experts = slot_bytes(homes), len(homes[0].slots)
        count, budget, table = plan.expert_slots, pin_limit(), decoder.embedding
        if plan.embedding_in_ram:
            budget -= (nbytes := table.layout.nbytes)
            if self.bus.pin(table.codes.view(torch.uint8).as_strided((nbytes,), (1,))) is None:
                decoder = dataclasses.replace(decoder, embedding=table.to(gpu.torch_device))
                count = max(0, count - ceil_div(nbytes, expert_bytes))
        memory = torch.empty(count, expert_bytes, dtype=torch.uint8, device=gpu.torch_device)
        slots = [Slot(row) for row in memory]
        if plan.lends_cache:
            slots += [slot for cache in caches for slot in slots_in(cache, expert_bytes)]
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
        self.streamer = Streamer(self.decoder, host, self.pool, gpu.device, self.bus, plan)
        balance = Balance(expert_bytes, options.pcie_share)
        self.hand_off = HandOff(
            self.decoder, host, gpu, self.bus, balance, power_of_two(plan.sampled_rows)
        )
        self._mailboxes = self.hand_off.mailbox, self.streamer.mailbox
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

    def check_answers(self) -> None:
        """Of the steps that have run."""
        if any(mailbox.gave_up for mailbox in self._mailboxes):
            self.bus.drain()
            for mailbox in self._mailboxes:
                mailbox.gave_up.zero_()
            raise StepLostError(
                f"The CPU gave the GPU no answer for {PATIENCE_S} seconds, twice. The computer may "
                "be swapping: close other programs, and start again."
            )

    def report(self) -> ExpertReport:
        seen = self.hand_off.totals()
        return ExpertReport(
            uses=self._uses.copy(),
            in_vram=self.pool.in_vram,
            hits=self._hits,
            uploads=self.pool.uploads,
            decoded_on_cpu=seen.cpu_picks,
            gpu_s=seen.gpu_s,
            cpu_s=seen.cpu_s + self.streamer.mailbox.served()[0],
            pcie_s=seen.pcie_s + self.streamer.pcie_s,
        )

    def close(self) -> None:
        self.streamer.close()
        self.bus.close()
        for mailbox in self._mailboxes:
            mailbox.close()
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
            pinned = sum(earlier.memory.numel() for earlier in homes[:number])
            reporter.notice(
                f"The system refused to pin more than {show_memory(pinned)} of RAM. "
                "The model runs, but reads long prompts more slowly."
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
