"""Everything that serves a GPU with experts from RAM, joined up."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import torch

from localmla.engine.cache.pages import PagedCache
from localmla.engine.kernels.gpu.common import power_of_two
from localmla.engine.kernels.gpu.device import Device
from localmla.engine.kernels.gpu.mailbox import TIMEOUT_S
from localmla.engine.model.decoder import Decoder
from localmla.engine.offload import history
from localmla.engine.offload.balance import Balance
from localmla.engine.offload.decode import DecodeOffloader
from localmla.engine.offload.errors import StepLostError
from localmla.engine.offload.host import HostExperts
from localmla.engine.offload.mailbox import Mailbox
from localmla.engine.offload.pinning import STEP_BUFFER_BYTES, keeping_headroom, pin_experts
from localmla.engine.offload.policy import STEPS_PER_REVIEW, count_picks
from localmla.engine.offload.pool import ExpertPool, ExpertSlot, slot_bytes, slots_in
from localmla.engine.offload.prefill import PrefillOffloader, longest_shared_chunk
from localmla.engine.offload.report import ExpertReport
from localmla.engine.options import Options
from localmla.engine.planning.plan import Plan
from localmla.platform.cuda import Cuda
from localmla.platform.memory import pin_limit
from localmla.reporting import Reporter
from localmla.sizes import ceil_div


class OffloadManager:
    """Run its `decoder`, which finds experts through the pool's table, and not the one it got."""

    def __init__(
        self,
        decoder: Decoder,
        caches: Sequence[PagedCache],
        device: Device,
        cuda: Cuda,
        host: HostExperts,
        plan: Plan,
        options: Options,
        reporter: Reporter,
    ) -> None:
        """If the plan says so, the `caches` lend their unused pages to experts."""
        self.host, self._cuda, self._adapts = host, cuda, options.placement == "adaptive"
        architecture = decoder.architecture
        assert architecture.mixture
        # The mailboxes must be pinned, so they come before the experts, which can do without.
        sizes = power_of_two(plan.sampled_rows), longest_shared_chunk(architecture.mixture)
        self._mailboxes = [Mailbox(architecture, host, device, cuda, size) for size in sizes]
        decoder, self.pool = _pool_for(decoder, caches, cuda, plan, reporter)
        self.decoder = decoder = _with_tables(decoder, self.pool)
        balance = Balance(self.pool.slot_bytes, options.pcie_share)
        self.decode = DecodeOffloader(decoder, host, self._mailboxes[0], device, cuda, balance)
        self.prefill = PrefillOffloader(
            decoder, host, self._mailboxes[1], device, cuda, self.pool, plan.ring_slots
        )
        self._uses, self._hits, self._steps = np.zeros(self.pool.in_vram.shape, np.int64), 0, 0
        self._history = history.history_file(decoder) if options.keeps_history else None
        if self._history:
            history.load_counts(self._history, self.pool.policy.counts)
        self.pool.review()
        self.pool.settle()
        self.in_vram = self.pool.in_vram  # `[MoE layers, experts]`, as the latest step finds them

    @property
    def has_misses(self) -> bool:
        """While unused pages are lent, every expert may be in VRAM."""
        return not self.in_vram.all()

    def before_step(self, page_extent: int) -> None:
        self.pool.yield_pages(page_extent)
        self._steps += 1
        if self._steps % STEPS_PER_REVIEW == 0:
            self.pool.review(self._adapts)
            self.decode.rebalance()
        self.in_vram = self.pool.in_vram

    def after_step(self, picks: np.ndarray, in_vram: np.ndarray) -> None:
        """`in_vram` is as that step found it. Raises `StepLostError` if the CPU did not answer."""
        self._check_answers()
        counts = count_picks(picks, in_vram.shape, self.host.moe_indices)
        self._uses += counts
        self._hits += int(counts[in_vram].sum())
        self.pool.policy.observe(counts, len(picks))

    def report(self) -> ExpertReport:
        decode = self.decode.totals()
        return ExpertReport(
            uses=self._uses.copy(),
            in_vram=self.pool.in_vram,
            hits=self._hits,
            uploads=self.pool.uploads,
            decoded_on_cpu=decode.cpu_picks,
            gpu_s=decode.gpu_s,
            cpu_s=decode.cpu_s + self.prefill.mailbox.served()[0],
            pcie_s=decode.pcie_s + self.prefill.pcie_s,
        )

    def close(self) -> None:
        self.prefill.close()
        self._cuda.close()
        for mailbox in self._mailboxes:
            mailbox.close()
        if self._history and self._uses.any():
            history.save_counts(self._history, self.pool.policy.counts)

    def _check_answers(self) -> None:
        if any(mailbox.timed_out for mailbox in self._mailboxes):
            self._cuda.synchronize()
            for mailbox in self._mailboxes:
                mailbox.timed_out.zero_()
            raise StepLostError(
                f"The CPU gave the GPU no answer for {TIMEOUT_S} seconds, twice. The computer may "
                "be swapping: close other programs, and start again."
            )


def _pool_for(
    decoder: Decoder, caches: Sequence[PagedCache], cuda: Cuda, plan: Plan, reporter: Reporter
) -> tuple[Decoder, ExpertPool]:
    """The decoder changes if its embedding was to stay in RAM and cannot be pinned."""
    layers = [layer for layer in decoder.layers if layer.offloaded]
    in_ram = [layer.offloaded for layer in layers if layer.offloaded]
    expert_bytes, slot_count, budget = slot_bytes(in_ram), plan.expert_slots, pin_limit()
    staging_bytes = plan.ring_slots * expert_bytes  # through which unpinned experts pass
    with keeping_headroom(cuda, STEP_BUFFER_BYTES + staging_bytes):
        if plan.embedding_in_ram:
            table = decoder.embedding
            budget -= (nbytes := table.layout.nbytes)
            if cuda.pin(table.codes.view(torch.uint8).as_strided((nbytes,), (1,))) is None:
                decoder = dataclasses.replace(decoder, embedding=table.to(cuda.device))
                slot_count = max(0, slot_count - ceil_div(nbytes, expert_bytes))
        if budget < sum(experts.memory.numel() for experts in in_ram):
            budget -= staging_bytes
        pinned = pin_experts(in_ram, cuda, budget, reporter)
    resident = np.zeros_like(pinned)
    for index, layer in enumerate(layers):
        if experts := layer.feed_forward.experts:
            resident[index] = experts.addresses.tolist()
    memory = torch.empty(slot_count, expert_bytes, dtype=torch.uint8, device=cuda.device)
    slots = [ExpertSlot(row) for row in memory]
    if plan.lends_pages:
        slots += [slot for cache in caches for slot in slots_in(cache, expert_bytes)]
    return decoder, ExpertPool(in_ram, np.concatenate([resident, pinned], 1), slots, cuda)


def _with_tables(decoder: Decoder, pool: ExpertPool) -> Decoder:
    rows, layers = iter(pool.table), []
    for layer in decoder.layers:
        if layer.offloaded:
            experts = layer.feed_forward.experts or layer.offloaded
            experts = dataclasses.replace(experts, addresses=next(rows))
            block = dataclasses.replace(layer.feed_forward, experts=experts)
            layer = dataclasses.replace(layer, feed_forward=block)
        layers.append(layer)
    return dataclasses.replace(decoder, layers=tuple(layers))
