"""Serves decode's misses from inside a graph: by the CPU through a mailbox, or across PCIe."""

from typing import NamedTuple

import torch
from torch import Tensor

from localmla.engine.decoder import Decoder
from localmla.engine.experts.balance import Balance
from localmla.engine.experts.bus import Bus
from localmla.engine.experts.mailbox import Mailbox
from localmla.engine.experts.spill import HostSpill
from localmla.engine.kernels.gpu import mailbox
from localmla.engine.kernels.gpu.backend import GpuKernels, fuses
from localmla.engine.kernels.interface import ROUNDING_GROUP
from localmla.engine.weights import Routing


class Totals(NamedTuple):
    cpu_s: float = 0.0
    cpu_picks: float = 0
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
        self.mailbox = Mailbox(decoder.architecture, host, gpu.card, bus, most_tokens)
        self._layers, self._turns, self._card, self._bus = decoder.layers, host.turns, gpu.card, bus
        self._seen_clock = bus.pinned(mailbox.CLOCK_SIZE, dtype=torch.int64)
        self._balanced = Totals()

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
            EXPERTS=len(block.experts.slots),
            TOP_K=routing.experts.shape[1],
            GROUPS=block.experts.width // ROUNDING_GROUP,
            USES_PCIE=fuses(block, len(x)),
            num_warps=8,
        )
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
