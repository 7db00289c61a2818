"""A prompt's experts in RAM: the busy ones pass through a ring in VRAM, the rest run on the CPU."""

import dataclasses
from collections import deque

import numpy as np
from torch import Tensor

from localmla.engine.kernels.gpu import grouped_moe, rowwise
from localmla.engine.kernels.gpu.backend import MOST_FOR_GEMV
from localmla.engine.kernels.gpu.device import Device
from localmla.engine.kernels.weights import Routing
from localmla.engine.model.decoder import Decoder
from localmla.engine.offload.balance import Balance, cpu_work
from localmla.engine.offload.bus import Bus
from localmla.engine.offload.mailbox import Mailbox
from localmla.engine.offload.pool import ExpertPool
from localmla.engine.offload.ring import Ring, Wave
from localmla.engine.offload.spill import HostSpill
from localmla.engine.planning.plan import Plan

# From so many tokens for the average expert, all are streamed. Not waiting for the router keeps the
# bus busy through attention, which gains more than the CPU's help would.
_TOKENS_TO_STREAM_ALL = 32
# With fewer, the likeliest experts are sent ahead of the router, if most will be picked and the bus
# takes longer for a layer than its launches do.
_TOKENS_TO_SEND_AHEAD, _LAUNCHES_S = 2, 3e-3


_NONE = np.zeros(0, int)


class Streamer:
    """The GPU waits for the CPU's share, so the host launches the next layer meanwhile."""

    def __init__(
        self,
        decoder: Decoder,
        host: HostSpill,
        pool: ExpertPool,
        card: Device,
        bus: Bus,
        plan: Plan,
    ) -> None:
        self._layers, self._turns, self._pool, self._card = decoder.layers, host.turns, pool, card
        self._bus, self._ahead = bus, _NONE
        self._pinned = pool.addresses[:, -1] != 0
        mixture = decoder.architecture.mixture
        assert mixture
        stager = None if self._pinned.all() else host.kernels
        self._ring = Ring(plan.ring_slots, pool.slot_bytes, mixture.experts, bus, stager)
        self._most_shared = _TOKENS_TO_STREAM_ALL * mixture.experts // mixture.top_k
        self.mailbox = Mailbox(decoder.architecture, host, card, bus, self._most_shared)
        self._unsent: deque[Wave] = deque()
        self._wave_counts = [0] * len(self._turns)
        self._cpu_s = self._cpu_work = 0.0  # before the last layer that had some; of that layer
        self.balance = Balance(pool.slot_bytes)
        self.pcie_s = 0.0
        self.streamed = 0
        self.rehearsing = False  # launch a wave's kernels, on no expert

    def start(self, layer: int, x: Tensor, routing: Routing) -> Routing | None:
        turn, missing = self._turns[layer], ~self._pool.in_vram
        self._routing = routing
        # Whether the experts in VRAM run with the first wave, which saves launches.
        self._joins = len(x) > MOST_FOR_GEMV
        self._ticket: int | None = None
        if turn == 0:  # a step may have been interrupted
            self._ring.drop_waves()
            self._unsent.clear()
            self._ahead = _NONE
            self._wave_counts = [0] * len(self._turns)
        if self.rehearsing:
            self._unsent.append(Wave(self._pool.homes[turn], _NONE, True))
            self._wave_counts[turn] = 1
            self._ticket = self.mailbox.answered if len(x) <= self._most_shared else None
        elif len(x) <= self._most_shared and missing[turn].any():
            streamed = self._share_out(turn, x, routing, missing[turn])
            self._queue(turn, streamed)
            self._ahead = self._likeliest(turn + 1, missing, len(self._ahead) + len(streamed))
            self._queue(turn + 1, self._ahead)
        elif len(x) > self._most_shared and turn == 0:
            for later, absent in enumerate(missing):
                self._queue(later, np.flatnonzero(absent))
        self._fill_ring()
        if self._wave_counts[turn]:
            norm, gates = self._layers[layer].feed_forward.norm, self._pool.homes[turn].gate_up
            self._x = rowwise.to_operand(self._card, x, norm, gates.format)
        return None if self._wave_counts[turn] and self._joins and not self.rehearsing else routing

    def finish(self, layer: int, residual: Tensor) -> None:
        turn, block = self._turns[layer], self._layers[layer].feed_forward
        for _ in range(self._wave_counts[turn]):
            mlps = dataclasses.replace(self._pool.homes[turn], addresses=self._ring.take())
            grouped_moe.add_experts(self._card, residual, self._x, block, mlps, self._routing)
            self._ring.release()
            self._fill_ring()
        if self._ticket is not None:
            self.mailbox.collect(residual, self._ticket)
        seconds, experts = self._ring.arrivals()
        self.balance.saw_pcie(seconds, experts)
        self.pcie_s += seconds

    def close(self) -> None:
        self._ring.close()

    def _queue(self, turn: int, experts: np.ndarray) -> None:
        firsts = range(0, len(experts), self._ring.wave_size)
        for first in firsts:
            own = experts[first : first + firsts.step]
            joined = self._joins and not self._wave_counts[turn]
            held = np.hsplit(self._pool.addresses[turn], 2)[0] if joined else None
            self._unsent.append(Wave(self._pool.homes[turn], own, self._pinned[turn], held))
            self._wave_counts[turn] += 1
        self.streamed += len(experts)

    def _likeliest(self, turn: int, missing: np.ndarray, streamed_before: int) -> np.ndarray:
        """Those that keep the bus busy until this layer's router has chosen."""
        if (
            turn == len(missing)
            or not self._pinned[turn]
            or self._routing.experts.numel() < _TOKENS_TO_SEND_AHEAD * missing.shape[1]
            or streamed_before * self.balance.pcie_s < _LAUNCHES_S
        ):
            return _NONE
        absent = np.flatnonzero(missing[turn])
        ranks = np.argsort(-self._pool.policy.counts[turn, absent], kind="stable")
        return np.sort(absent[ranks[: min(self._ring.wave_size, streamed_before // 2)]])

    def _fill_ring(self) -> None:
        while self._unsent and self._ring.has_room:
            self._ring.send(self._unsent.popleft())

    def _share_out(self, turn: int, x: Tensor, routing: Routing, missing: np.ndarray) -> np.ndarray:
        """Sets the CPU to work on the experts with the fewest tokens, and returns the others."""
        box, count = self.mailbox, len(x)
        box.inputs[:count].copy_(x, non_blocking=True)
        box.routing.weights[:count].copy_(routing.weights, non_blocking=True)
        routed = self._bus.mark()
        picks = box.routing.experts[:count].copy_(routing.experts).numpy()  # a layer's one wait
        before_s, self._cpu_s = self._cpu_s, box.served()[0]
        self.balance.saw_cpu(self._cpu_s - before_s, self._cpu_work)
        tokens = np.bincount(picks.ravel(), minlength=len(missing)) * missing
        tokens[self._ahead], backlog_s = 0, len(self._ahead) * self.balance.pcie_s
        if backlog_s:
            backlog_s = max(0, backlog_s - self._ring.oldest.lead_s(routed))
        on_cpu, streamed = self.balance.divide(tokens, backlog_s)
        self._cpu_work = float(cpu_work(tokens[on_cpu]).sum())
        if len(on_cpu):
            kept = np.full(len(missing), -1, np.int32)
            kept[on_cpu] = on_cpu
            picks[:] = kept[picks]
            self._ticket = box.expect(count, range(turn, turn + 1))
            box.posted.numpy()[:] = self._ticket
        return streamed
