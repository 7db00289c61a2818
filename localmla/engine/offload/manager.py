"""Everything that serves a GPU with experts from RAM and disk, joined up."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from localmla.engine.cache.pages import PagedCache
from localmla.engine.kernels.gpu.common import power_of_two
from localmla.engine.kernels.gpu.device import Device
from localmla.engine.model.decoder import Decoder
from localmla.engine.offload.balance import Balance
from localmla.engine.offload.decode import DecodeOffloader
from localmla.engine.offload.errors import StepLostError
from localmla.engine.offload.host import HostExperts
from localmla.engine.offload.mailbox import Mailbox
from localmla.engine.offload.matrices import pin_embedding
from localmla.engine.offload.patience import Patience
from localmla.engine.offload.pinning import (
    STEP_BUFFER_BYTES,
    keeping_headroom,
    pin_regions,
    pinned_addresses,
)
from localmla.engine.offload.policy import STEPS_PER_REVIEW
from localmla.engine.offload.pool import ExpertPool, ExpertSlot, slot_bytes, slots_in
from localmla.engine.offload.prefill import PrefillOffloader, longest_shared_chunk
from localmla.engine.offload.ram_cache import RamCache
from localmla.engine.offload.report import ExpertReport
from localmla.engine.offload.usage import Usage
from localmla.engine.options import Options
from localmla.engine.planning.plan import Plan
from localmla.errors import ModelError
from localmla.platform.cuda import Cuda
from localmla.platform.memory import pin_limit
from localmla.reporting import Reporter
from localmla.sizes import ceil_div


class OffloadManager:
    """An `Offload`. Run its `decoder`, which finds experts through the pool's table."""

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
        longest = min(plan.chunk, longest_shared_chunk(architecture.mixture))
        sizes = power_of_two(plan.sampled_rows), longest
        self._mailboxes = [Mailbox(architecture, host, device, cuda, size) for size in sizes]
        pinned = _pin(decoder, host.cache, cuda, plan, reporter)
        self.pool = _pool_for(pinned, caches, host.cache, cuda, plan)
        self.decoder = decoder = _with_tables(pinned.decoder, self.pool)
        balance = Balance(self.pool.slot_bytes, options.pcie_share)
        self.decode = DecodeOffloader(
            decoder, host, self._mailboxes[0], device, cuda, balance, pinned.ram_table
        )
        self.prefill = PrefillOffloader(
            decoder,
            host,
            self._mailboxes[1],
            device,
            cuda,
            self.pool,
            plan.ring_slots,
            pinned.layers,
        )
        self._usage = Usage(decoder, self.pool.policy, options.keeps_history)
        self.patience, self._steps = Patience(), 0
        if host.cache:
            self._fill_from_disk(host.cache, reporter)
        self.pool.review()
        self.pool.settle()
        self.in_vram = self.pool.in_vram  # `[MoE layers, experts]`, as the latest step finds them

    @property
    def has_misses(self) -> bool:
        """While unused pages are lent, every expert may be in VRAM."""
        return not self.in_vram.all()

    @property
    def is_patient(self) -> bool:
        """Whether this step must go through `prefill`, and no kernel may wait for the CPU."""
        return self.prefill.is_patient

    def before_step(self, page_extent: int) -> None:
        self.pool.yield_pages(page_extent)
        self.prefill.is_patient = self.patience.next_step()
        self._steps += 1
        if self._steps % STEPS_PER_REVIEW == 0:
            self.pool.review(self._adapts)
            self.decode.rebalance()
        self.in_vram = self.pool.in_vram

    def after_step(self, picks: np.ndarray, in_vram: np.ndarray) -> None:
        self._check_answers()
        self._usage.note_step(picks, in_vram)
        if cache := self.host.cache:
            cache.rank(self.pool.policy.merits(), self.pool.in_vram)

    def yield_pages(self, extent: int) -> None:
        self.pool.yield_pages(extent)

    def report(self) -> ExpertReport:
        decode = self.decode.totals()
        return ExpertReport(
            uses=self._usage.uses.copy(),
            in_vram=self.pool.in_vram,
            hits=self._usage.hits,
            uploads=self.pool.uploads,
            decoded_on_cpu=decode.cpu_picks,
            gpu_s=decode.gpu_s,
            cpu_s=decode.cpu_s + self.prefill.mailbox.served()[0],
            pcie_s=decode.pcie_s + self.prefill.pcie_s,
            disk_bytes=self.host.cache.bytes_read if self.host.cache else 0,
        )

    def recover(self) -> None:
        self.prefill.reset()
        self._quiesce()
        self._take_failure()  # of a step that nobody will receive
        self.pool.recover()
        if self.host.cache:
            self.host.cache.forget_loans()

    def close(self) -> None:
        self._cuda.synchronize()
        if self.host.cache:  # first, since the others may be waiting for the disk
            self.host.cache.close()
        self.prefill.close()
        self._cuda.close()
        for mailbox in self._mailboxes:
            mailbox.close()
        self._usage.save()

    def _fill_from_disk(self, cache: RamCache, reporter: Reporter) -> None:
        """The best experts pass through RAM into VRAM, and the next best stay."""
        pool, uploads = self.pool, -1
        with reporter.task("Loading experts", cache.slot_count + pool.slot_count) as advance:
            while pool.uploads > uploads:
                uploads = pool.uploads
                cache.rank(pool.policy.merits(), pool.in_vram)
                cache.fill(advance)
                pool.review(adapts=False)
                pool.settle()
                cache.take_back_uploaded(waits=True)

    def _check_answers(self) -> None:
        """Raises `StepLostError` if the CPU did not answer in time."""
        if is_lost := any(mailbox.timed_out for mailbox in self._mailboxes):
            self._quiesce()
        if failure := self._take_failure():
            raise ModelError(failure)
        if is_lost:
            self.patience.note_time_out()
            raise StepLostError(
                "The CPU gave the GPU no answer in time, twice. The computer may be swapping: "
                "close other programs, and start again."
            )

    def _quiesce(self) -> None:
        """Waits until neither the GPU nor the CPU works on a step."""
        self._cuda.synchronize()
        for mailbox in self._mailboxes:
            mailbox.abandon()
        for mailbox in self._mailboxes:
            mailbox.await_idle()

    def _take_failure(self) -> str:
        return max(mailbox.take_failure() for mailbox in self._mailboxes)


class _Pinned(NamedTuple):
    """What the GPU can read of the RAM."""

    decoder: Decoder  # another one, if its embedding was to stay in RAM and could not be pinned
    expert_slots: int  # fewer in that case
    layers: list[bool]  # for each MoE layer, whether all its experts in RAM are pinned
    addresses: np.ndarray  # [MoE layers, experts], or 0
    ram_table: Tensor | None = None  # takes the place of those, if RAM is a cache


def _pin(
    decoder: Decoder, cache: RamCache | None, cuda: Cuda, plan: Plan, reporter: Reporter
) -> _Pinned:
    in_ram = [layer.offloaded for layer in decoder.layers if layer.offloaded]
    regions = cache.regions if cache else [experts.memory for experts in in_ram]
    expert_bytes, slot_count = slot_bytes(in_ram), plan.expert_slots
    staging_bytes = plan.ring_slots * expert_bytes  # through which unpinned experts pass
    ram_table = cuda.pinned_zeros(*cache.shape, dtype=torch.int64) if cache else None
    budget = pin_limit() - cuda.pinned_bytes
    with keeping_headroom(cuda, STEP_BUFFER_BYTES + staging_bytes):
        if plan.embedding_in_ram:
            budget -= (nbytes := decoder.embedding.layout.nbytes)
            if (pinned := pin_embedding(decoder, cuda)) is not decoder:
                decoder, slot_count = pinned, max(0, slot_count - ceil_div(nbytes, expert_bytes))
        if budget < sum(region.numel() for region in regions):
            budget -= staging_bytes
        starts = pin_regions(regions, cuda, budget, reporter)
    if cache and ram_table is not None:
        cache.list_for_device(ram_table, starts)
        layers = [all(starts)] * len(in_ram)  # an expert may be in any layer's region
        return _Pinned(decoder, slot_count, layers, np.zeros(cache.shape, np.int64), ram_table)
    addresses = np.stack(list(map(pinned_addresses, in_ram, starts)))
    return _Pinned(decoder, slot_count, list(map(bool, starts)), addresses)


def _pool_for(
    pinned: _Pinned, caches: Sequence[PagedCache], cache: RamCache | None, cuda: Cuda, plan: Plan
) -> ExpertPool:
    layers = [layer for layer in pinned.decoder.layers if layer.offloaded]
    in_ram = [layer.offloaded for layer in layers if layer.offloaded]
    resident = np.zeros_like(pinned.addresses)
    for index, layer in enumerate(layers):
        if experts := layer.feed_forward.experts:
            resident[index] = experts.addresses.tolist()
    expert_bytes = slot_bytes(in_ram)
    memory = torch.empty(pinned.expert_slots, expert_bytes, dtype=torch.uint8, device=cuda.device)
    slots = [ExpertSlot(row) for row in memory]
    if plan.lends_pages:
        slots += [slot for paged in caches for slot in slots_in(paged, expert_bytes)]
    return ExpertPool(in_ram, np.concatenate([resident, pinned.addresses], 1), slots, cuda, cache)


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
