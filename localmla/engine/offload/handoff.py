"""Serves decode's misses from inside a graph: by the CPU through a mailbox, or across PCIe."""

import dataclasses
import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from localmla.engine.kernels.gpu import mailbox
from localmla.engine.kernels.gpu.backend import GpuKernels, fuses
from localmla.engine.kernels.gpu.router import route
from localmla.engine.kernels.interface import ROUNDING_GROUP
from localmla.engine.kernels.weights import FeedForward, Routing
from localmla.engine.model.decoder import Decoder
from localmla.engine.offload.balance import Balance
from localmla.engine.offload.bus import Bus
from localmla.engine.offload.mailbox import Mailbox
from localmla.engine.offload.spill import HostSpill


class Totals(NamedTuple):
    cpu_s: float = 0.0
    cpu_picks: float = 0
    foreseen_picks: float = 0  # of the CPU's
    pcie_s: float = 0.0
    pcie_picks: float = 0
    gpu_s: float = 0.0


class HandOff:
    def __init__(
        self,
        decoder: Decoder,
        host: HostSpill,
        gpu: GpuKernels,
        bus: Bus,
        balance: Balance,
        most_tokens: int,
    ) -> None:
        self.balance = balance
        self.mailbox = Mailbox(decoder.architecture, host, gpu.device, bus, most_tokens)
        self._layers, self._turns, self._card, self._bus = (
            decoder.layers,
            host.turns,
            gpu.device,
            bus,
        )
        self._seen_clock = bus.pinned(mailbox.CLOCK_SIZE, dtype=torch.int64)
        self._balanced = Totals()
        self._following = dict(itertools.pairwise(host.turns))
        mixture = decoder.architecture.mixture
        assert mixture
        self._uncounted = torch.zeros(mixture.experts, dtype=torch.int64, device=bus.device)
        self._real_position = torch.zeros(1, dtype=torch.int32, device=bus.device)

    def announce(self, tokens: int) -> None:
        """Before each step: wakes the server, and queues the step's tickets for the GPU."""
        ticket = self.mailbox.expect(tokens, range(len(self._turns)))
        share = round(self.balance.pcie_share * mailbox.WHOLE_SHARE)
        self._bus.write(self.mailbox.orders, [ticket, share])

    def start(self, layer: int, x: Tensor, routing: Routing) -> Routing:
        block, box = self._layers[layer].feed_forward, self.mailbox
        assert block.experts
        own = Routing(torch.empty_like(routing.experts), routing.weights)
        self._card.launch(
            mailbox.post,
            (len(x),),
            x,
            *routing,
            block.experts.addresses,
            own.experts,
            box.inputs,
            *box.routing,
            box.posted,
            box.clock,
            box.orders,
            self._turns[layer],
            HIDDEN=x.shape[1],
            **_sizes(block, routing),
            num_warps=8,
        )
        if len(x) == 1 and layer in self._following:
            self._foretell(self._following[layer], x)
        return own

    def finish(self, layer: int, residual: Tensor) -> None:
        self.mailbox.collect(residual, self._turns[layer])

    def totals(self) -> Totals:
        """The GPU's part is as of the last `rebalance` but one."""
        _, _, gpu_ns, pcie_ns, shares = self._seen_clock.tolist()
        pcie_picks = shares / mailbox.WHOLE_SHARE
        return Totals(*self.mailbox.served(), pcie_ns / 1e9, pcie_picks, gpu_ns / 1e9)

    def rebalance(self) -> None:
        before, self._balanced = self._balanced, (now := self.totals())
        self.balance.saw_cpu(now.cpu_s - before.cpu_s, now.cpu_picks - before.cpu_picks)
        self.balance.saw_pcie(now.pcie_s - before.pcie_s, now.pcie_picks - before.pcie_picks)
        self._seen_clock.copy_(self.mailbox.clock, non_blocking=True)

    def _foretell(self, layer: int, x: Tensor) -> None:
        """The residual changes little in one layer, so the router mostly picks the same now."""
        block, router, box = (
            self._layers[layer].feed_forward,
            self._layers[layer].router,
            self.mailbox,
        )
        assert router and block.experts
        router = dataclasses.replace(router, usage=self._uncounted)
        likely = route(self._card, x, block.norm, router, self._real_position)
        operands = likely.experts, block.experts.addresses, box.orders, box.foreseen
        self._card.launch(mailbox.foretell, (1,), *operands, **_sizes(block, likely), num_warps=1)


def _sizes(block: FeedForward, routing: Routing) -> dict[str, Any]:
    assert block.experts
    tokens, top_k = routing.experts.shape
    return {
        "EXPERTS": len(block.experts.slots),
        "TOP_K": top_k,
        "GROUPS": block.experts.width // ROUNDING_GROUP,
        "USES_PCIE": fuses(block, tokens),
    }
