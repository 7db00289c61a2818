"""A prompt's experts in RAM: the busy ones pass through a ring in VRAM, the rest run on the CPU."""

import dataclasses
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from localmla.engine.decoder import Decoder
from localmla.engine.experts.balance import Balance, cpu_work
from localmla.engine.experts.bus import Bus
from localmla.engine.experts.pool import ExpertPool
from localmla.engine.experts.ring import Ring
from localmla.engine.experts.spill import HostSpill
from localmla.engine.kernels.gpu import grouped_moe, rowwise
from localmla.engine.kernels.gpu.card import Card
from localmla.engine.plan import Plan
from localmla.engine.weights import Routing

# From so many tokens for the average expert, all are streamed. Not waiting for the router keeps the
# bus busy through attention, which gains more than the CPU's help would.
_TOKENS_TO_STREAM_ALL = 32


class Streamer:
    def __init__(
        self, decoder: Decoder, host: HostSpill, pool: ExpertPool, card: Card, bus: Bus, plan: Plan
    ) -> None:
        self._layers, self._host, self._pool = decoder.layers, host, pool
        self._card, self._bus = card, bus
        self._homes = {n: layer.spilled for n, layer in enumerate(self._layers) if layer.spilled}
        self._turns = {layer: turn for turn, layer in enumerate(self._homes)}
        self._pinned = dict(zip(self._homes, pool.addresses[:, -1] != 0, strict=True))
        like, mixture = next(iter(self._homes.values())), decoder.architecture.mixture
        assert mixture
        stager = None if all(self._pinned.values()) else host.kernels
        self._ring = Ring(plan.ring_slots, like, bus, stager)
        self._most_shared = _TOKENS_TO_STREAM_ALL * mixture.experts // mixture.top_k
        self._rows = bus.pinned(
            2, self._most_shared, decoder.architecture.hidden, dtype=torch.float32
        )
        shape = self._most_shared, mixture.top_k
        self._picks = Routing(*(bus.pinned(*shape, dtype=t) for t in (torch.int32, torch.float32)))
        self._worker = ThreadPoolExecutor(1)
        self._on_cpu: Future[Tensor] | None = None
        self.balance = Balance(like.memory.shape[1])
        self.cpu_s = self.pcie_s = 0.0
        self.streamed = 0
        self.rehearsing = False  # launch a wave's kernels, on no expert

    def start(self, layer: int, x: Tensor, routing: Routing) -> Routing:
        self._ring.drop_waves()
        if self._on_cpu:  # also left by an interrupted step
            self._on_cpu.exception()
            self._on_cpu = None
        missing, size = ~self._pool.in_vram[self._turns[layer]], self._ring.wave_size
        if self.rehearsing:
            waves = [np.zeros(0, int)]
        else:
            shares = len(x) <= self._most_shared and missing.any()
            streamed = (
                self._share_out(layer, x, routing, missing) if shares else np.flatnonzero(missing)
            )
            waves = [streamed[first : first + size] for first in range(0, len(streamed), size)]
            self.streamed += len(streamed)
        self._routing, self._wave_count, self._unsent = routing, len(waves), deque(waves)
        for _ in range(2):
            self._send_next(layer)
        self._x = rowwise.to_bfloat16(self._card, x, self._layers[layer].feed_forward.norm)
        return routing

    def finish(self, layer: int, residual: Tensor) -> None:
        block = self._layers[layer].feed_forward
        for _ in range(self._wave_count):
            mlps = dataclasses.replace(self._homes[layer], addresses=self._ring.take())
            grouped_moe.add_experts(self._card, residual, self._x, block, mlps, self._routing)
            self._ring.release()
            self._send_next(layer)
        seconds, experts = self._ring.arrivals()
        self.balance.saw_pcie(seconds, experts)
        self.pcie_s += seconds
        if self._on_cpu:
            residual += self._on_cpu.result().to(residual.device, non_blocking=True)

    def close(self) -> None:
        self._worker.shutdown()

    def _send_next(self, layer: int) -> None:
        if self._unsent:
            self._ring.send(self._homes[layer], self._unsent.popleft(), self._pinned[layer])

    def _share_out(
        self, layer: int, x: Tensor, routing: Routing, missing: np.ndarray
    ) -> np.ndarray:
        """Sets the CPU to work on the experts with the fewest tokens, and returns the others."""
        inputs, out = self._rows[0, : len(x)], self._rows[1, : len(x)]
        own = Routing(self._picks.experts[: len(x)], self._picks.weights[: len(x)])
        inputs.copy_(x, non_blocking=True)
        own.weights.copy_(routing.weights, non_blocking=True)
        picks = own.experts.copy_(routing.experts).numpy()  # the one wait of a layer
        tokens = np.bincount(picks.ravel(), minlength=len(missing)) * missing
        on_cpu, streamed = self.balance.divide(tokens)
        kept = np.full(len(missing), -1, np.int32)
        kept[on_cpu] = on_cpu
        picks[:] = kept[picks]

        def compute() -> Tensor:
            start_s = time.perf_counter()
            out.numpy().fill(0)  # torch would wake threads of its own
            self._host.kernels.add_feed_forward_of(out, inputs, self._host.blocks[layer], own)
            elapsed_s = time.perf_counter() - start_s
            self.balance.saw_cpu(elapsed_s, float(cpu_work(tokens[on_cpu]).sum()))
            self.cpu_s += elapsed_s
            return out

        if len(on_cpu):
            self._on_cpu = self._worker.submit(compute)
        return streamed
