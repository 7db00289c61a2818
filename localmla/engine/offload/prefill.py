"""Serves prefill's misses: busy experts pass through a ring in VRAM; the CPU runs the others."""

import contextlib
import dataclasses
from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from localmla.checkpoint.architecture import Mixture
from localmla.engine.kernels.gpu import grouped_moe, rowwise
from localmla.engine.kernels.gpu.backend import MOST_FOR_GEMV
from localmla.engine.kernels.gpu.device import Device
from localmla.engine.kernels.weights import Routing
from localmla.engine.model.decoder import Decoder
from localmla.engine.offload.balance import Balance, cpu_work
from localmla.engine.offload.host import HostExperts
from localmla.engine.offload.mailbox import Mailbox
from localmla.engine.offload.pool import ExpertPool
from localmla.engine.offload.ring import Ring, Wave
from localmla.platform.cuda import Cuda

# A chunk is long from so many tokens for the average expert. All its experts are then streamed with
# no wait for the router, unless a layer's uploads take long enough for the CPU's help to repay it.
_TOKENS_OF_A_LONG_CHUNK, _SLOW_UPLOADS_S = 32, 10e-3
_TOKENS_TO_STREAM_ALL = 128  # with more, even the quietest experts are too much for the CPU
# The likeliest experts are sent ahead of the router, if most experts will be picked and a layer's
# uploads take longer than its launches.
_TOKENS_TO_SEND_AHEAD, _LAUNCHES_S = 2, 3e-3
# From disk, so many waves are read beside the two in the ring. More would evict more.
_WAVES_READ_AHEAD = 1
_NO_EXPERTS = np.zeros(0, int)


def longest_shared_chunk(mixture: Mixture) -> int:
    """In tokens. The CPU takes no part in a longer one."""
    return _TOKENS_TO_STREAM_ALL * mixture.experts // mixture.top_k


class PrefillOffloader:
    """A kernel waits for the CPU's share, so the host can launch the next layer meanwhile.

    If that share may have to wait for the disk, or while it `is_patient`, the host waits instead.
    """

    def __init__(
        self,
        decoder: Decoder,
        host: HostExperts,
        mailbox: Mailbox,
        device: Device,
        cuda: Cuda,
        pool: ExpertPool,
        ring_slots: int,
        is_pinned: Sequence[bool],
    ) -> None:
        """`is_pinned` tells of each MoE layer's experts in RAM."""
        self.mailbox, self.balance = mailbox, Balance(pool.slot_bytes)
        self.pcie_s, self.streamed_experts = 0.0, 0  # so far
        self.is_patient = False
        self._turns, self._pool, self._cache = host.turns, pool, host.cache
        # For each turn: its row in the pool's tables, its MLPs, and whether their RAM is pinned.
        self._indices = host.moe_indices
        self._blocks = [decoder.layers[visit.number].feed_forward for visit in host.visits]
        self._in_ram = [pool.in_ram[index] for index in self._indices]
        self._is_pinned = [is_pinned[index] for index in self._indices]
        self._device, self._cuda = device, cuda
        stager = None if all(is_pinned) else host.kernels
        if host.cache:
            ring_slots = min(ring_slots, 2 * (host.cache.loan_limit // (2 + _WAVES_READ_AHEAD)))
        self._ring = Ring(ring_slots, pool.slot_bytes, pool.experts, cuda, stager, host.cache)
        self._unread: deque[tuple[int, Wave]] = deque()  # each with its MoE layer
        self._unsent: deque[Wave] = deque()
        self._wave_counts = [0] * len(self._turns)  # in this step, for each turn
        self._sent_ahead = _NO_EXPERTS  # of the next turn
        self._cpu_s = self._cpu_work = 0.0  # the server's time before its last task, and that task
        self._is_long = self._is_shared = False  # of this step's chunk
        self._is_warming_up = False

    @contextlib.contextmanager
    def warming_up(self) -> Iterator[None]:
        """Inside, each layer launches every kernel that it can need, on no expert."""
        self._is_warming_up = True
        try:
            yield
        finally:
            self._is_warming_up = False

    def start(self, visit: int, x: Tensor, routing: Routing) -> Routing | None:
        turn, missing = self._turns[visit], ~self._pool.in_vram[self._indices]
        self._routing = routing
        # Whether the experts in VRAM run along with the first wave, which saves launches.
        self._joins_resident = len(x) > MOST_FOR_GEMV
        self._ticket: int | None = None
        self._rows: Tensor | None = None  # those that the CPU gets, unless it gets all
        if turn == 0:
            self._begin_step(routing, missing)
        if self._is_warming_up:
            self._pretend(turn, x)
        elif self._is_shared and missing[turn].any():
            streamed = self._share_with_cpu(turn, x, routing, missing[turn])
            self._queue(turn, streamed)
            self._send_ahead(turn + 1, missing, len(self._sent_ahead) + len(streamed))
        self._fill_ring()
        if not self._wave_counts[turn]:
            return routing
        norm, layouts = self._blocks[turn].norm, self._in_ram[turn].layouts
        self._x = rowwise.to_operands(self._device, x, norm, layouts.input_formats)
        return None if self._joins_resident and not self._is_warming_up else routing

    def finish(self, visit: int, residual: Tensor) -> None:
        turn = self._turns[visit]
        block = self._blocks[turn]
        for _ in range(self._wave_counts[turn]):
            experts = dataclasses.replace(self._in_ram[turn], addresses=self._ring.take())
            grouped_moe.add_experts(self._device, residual, self._x, block, experts, self._routing)
            self._ring.release()
            self._fill_ring()
        if self._ticket is not None:
            if self._cache:  # the CPU may be short of slots
                self._cache.take_back_uploaded(waits=True)
            if self._cache or self.is_patient:
                self.mailbox.await_idle()
            self.mailbox.collect(residual, self._ticket, self._rows)
        seconds, arrived = self._ring.arrivals()
        self.balance.note_pcie(seconds, arrived)
        self.pcie_s += seconds

    def close(self) -> None:
        self._ring.close()

    def reset(self) -> None:
        """At the start of a step, since the one before may have been interrupted."""
        self._ring.drop_waves()
        self._unread.clear()
        self._unsent.clear()
        self._sent_ahead = _NO_EXPERTS
        self._wave_counts = [0] * len(self._turns)

    def _begin_step(self, routing: Routing, missing: np.ndarray) -> None:
        self.reset()
        if self._cache:  # the step before may read any slot
            self._cuda.synchronize()
        if self._is_warming_up:
            return
        self._is_long = routing.experts.numel() > _TOKENS_OF_A_LONG_CHUNK * missing.shape[1]
        self._is_shared = len(routing.experts) <= self.mailbox.max_tokens
        if self._is_long:
            is_slow = missing.sum(1).mean() * self.balance.pcie_s >= _SLOW_UPLOADS_S
            self._is_shared &= bool(is_slow) and all(self._is_pinned) and not self._cache
        if not self._is_shared:
            for turn, absent in enumerate(missing):
                self._queue(turn, np.flatnonzero(absent))
        elif self._is_long:
            self._send_ahead(0, missing, missing[0].sum())
            self._fill_ring()

    def _pretend(self, turn: int, x: Tensor) -> None:
        """A wave with no expert, and an answer that has come, both for all rows and for some."""
        self._unsent.append(Wave(self._in_ram[turn], _NO_EXPERTS, True))
        self._wave_counts[turn] = 1
        if len(x) <= self.mailbox.max_tokens:
            self._ticket = self.mailbox.last_answered
            self._rows = self._post_rows(x, np.arange(len(x))) if len(x) > 1 else None

    def _queue(self, turn: int, experts: np.ndarray) -> None:
        pool, size = self._pool, self._ring.wave_size
        for first in range(0, len(experts), size):
            joins = self._joins_resident and not self._wave_counts[turn]
            resident = pool.addresses[self._indices[turn], : pool.experts] if joins else None
            some = experts[first : first + size]
            wave = Wave(self._in_ram[turn], some, self._is_pinned[turn], resident)
            self._unread.append((self._indices[turn], wave))
            self._wave_counts[turn] += 1
        self.streamed_experts += len(experts)

    def _send_ahead(self, turn: int, missing: np.ndarray, streamed_before: int) -> None:
        """Queues the experts that keep the bus busy until this layer's router has chosen."""
        self._sent_ahead, wave = _NO_EXPERTS, self._ring.wave_size
        if (
            turn == len(missing)
            or self._cache  # the disk is the limit then, and not the bus
            or not self._is_pinned[turn]
            or self._routing.experts.numel() < _TOKENS_TO_SEND_AHEAD * missing.shape[1]
            or streamed_before * self.balance.pcie_s < _LAUNCHES_S
        ):
            return
        absent = np.flatnonzero(missing[turn])
        ranks = np.argsort(-self._pool.policy.counts[self._indices[turn], absent], kind="stable")
        count = 2 * wave if self._is_long else min(wave, streamed_before // 2)
        self._sent_ahead = np.sort(absent[ranks[:count]])
        self._queue(turn, self._sent_ahead)

    def _fill_ring(self) -> None:
        self._read_ahead()
        while self._unsent and self._ring.has_room:
            self._ring.send(self._unsent.popleft())
            self._read_ahead()

    def _read_ahead(self) -> None:
        while self._unread and len(self._unsent) < _WAVES_READ_AHEAD:
            layer, wave = self._unread.popleft()
            loan = self._cache.borrow(layer, wave.experts) if self._cache else None
            self._unsent.append(wave._replace(loan=loan))

    def _share_with_cpu(
        self, turn: int, x: Tensor, routing: Routing, missing: np.ndarray
    ) -> np.ndarray:
        """Sets the CPU to work on the experts with the fewest tokens, and returns the others."""
        box, count = self.mailbox, len(x)
        if not self._is_long:
            box.inputs[:count].copy_(x, non_blocking=True)
        weights = box.routing.weights[:count].copy_(routing.weights, non_blocking=True).numpy()
        routed = self._cuda.record_timed_event()
        picks = box.routing.experts[:count].copy_(routing.experts).numpy()  # waits for the router
        before_s, self._cpu_s = self._cpu_s, box.served()[0]
        self.balance.note_cpu(self._cpu_s - before_s, self._cpu_work)
        tokens = np.bincount(picks.ravel(), minlength=len(missing)) * missing
        tokens[self._sent_ahead], backlog_s = 0, len(self._sent_ahead) * self.balance.pcie_s
        if backlog_s:
            backlog_s = max(0, backlog_s - self._ring.oldest.lead_s(routed))
        on_cpu, streamed = self.balance.divide(tokens, backlog_s)
        self._cpu_work = float(cpu_work(tokens[on_cpu]).sum())
        if len(on_cpu):
            kept = np.full(len(missing), -1, np.int32)
            kept[on_cpu] = on_cpu
            picks[:] = kept[picks]
            if self._is_long:  # few of its rows pick a quiet expert, and each crosses the bus twice
                count = len(rows := np.flatnonzero((picks >= 0).any(1)))
                picks[:count], weights[:count] = picks[rows], weights[rows]
                self._rows = self._post_rows(x, rows)
            self._ticket = box.expect(count, range(turn, turn + 1))
            box.posted.numpy()[:] = self._ticket
        return streamed

    def _post_rows(self, x: Tensor, rows: np.ndarray) -> Tensor:
        """Waits until these rows are in the mailbox. Returns their numbers, on the GPU."""
        numbers = self._cuda.staged(rows, torch.int32).to(x.device, non_blocking=True)
        self.mailbox.inputs[: len(rows)].copy_(x.index_select(0, numbers))
        return numbers
