"""Serves decode's misses from inside a graph: by the CPU through a mailbox, or across PCIe."""

from typing import NamedTuple

import torch
from torch import Tensor

from localmla.engine.decoder import Decoder
from localmla.engine.experts.balance import Balance
from localmla.engine.experts.bus import Bus
from localmla.engine.experts.spill import HostSpill
from localmla.engine.kernels.cpu import views
from localmla.engine.kernels.gpu import mailbox
from localmla.engine.kernels.gpu.backend import GpuKernels, fuses
from localmla.engine.weights import Routing
from localmla.errors import ResourceError


class Totals(NamedTuple):
    cpu_s: float = 0.0
    cpu_picks: int = 0
    pcie_s: float = 0.0
    pcie_picks: int = 0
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
        mixture, hidden = decoder.architecture.mixture, decoder.architecture.hidden
        assert mixture
        self.balance = balance
        self._layers, self._card, self._bus = decoder.layers, gpu.card, bus
        self._host = host  # owns what the server reads
        self._turns = {layer: turn for turn, layer in enumerate(host.blocks)}
        self._inputs, self._outputs = (
            bus.pinned(most_tokens, hidden, dtype=torch.float32) for _ in "io"
        )
        picks = (
            bus.pinned(most_tokens, mixture.top_k, dtype=t) for t in (torch.int32, torch.float32)
        )
        self._routing = Routing(*picks)
        flags = (bus.pinned(size, dtype=torch.int32) for size in (most_tokens, 1, 1))
        self._posted, self._answered, self._gave_up = flags
        self._clock = torch.zeros(mailbox.CLOCK_SIZE, dtype=torch.int64, device=gpu.device)
        self._seen_clock = bus.pinned(mailbox.CLOCK_SIZE, dtype=torch.int64)
        self._balanced = Totals()
        self._orders = torch.zeros(2, dtype=torch.int32, device=gpu.device)
        self._next_ticket = 1
        box = views.native.Mailbox(
            views.address(self._posted),
            views.address(self._answered),
            views.rows(self._inputs),
            views.rows(self._outputs),
            views.routing(self._routing),
        )
        blocks = [views.view(block) for block in host.blocks.values()]
        self._server = views.native.MailboxServer(host.kernels.machine, box, blocks)

    def announce(self, tokens: int) -> None:
        """Before each step: wakes the server, and queues the step's tickets for the GPU."""
        self._server.expect(self._next_ticket, tokens)
        share = round(self.balance.pcie_share * mailbox.WHOLE_SHARE)
        self._bus.write(self._orders, [self._next_ticket, share])
        self._next_ticket = (self._next_ticket + len(self._turns) + 2**31) % 2**32 - 2**31

    def start(self, layer: int, x: Tensor, routing: Routing) -> Routing:
        block = self._layers[layer].feed_forward
        assert block.experts
        own = Routing(torch.empty_like(routing.experts), routing.weights)
        self._card.launch(
            mailbox.post,
            (len(x),),
            x,
            *routing,
            block.experts.addresses,
            own.experts,
            self._inputs,
            *self._routing,
            self._posted,
            self._clock,
            self._orders,
            self._turns[layer],
            HIDDEN=x.shape[1],
            EXPERTS=len(block.experts.slots),
            TOP_K=routing.experts.shape[1],
            USES_PCIE=fuses(block, len(x)),
            num_warps=8,
        )
        return own

    def finish(self, layer: int, residual: Tensor) -> None:
        box = self._outputs, self._answered, self._gave_up, self._clock
        ticket, (count, hidden) = (self._orders, self._turns[layer]), residual.shape
        self._card.launch(mailbox.collect, (count,), residual, *box, *ticket, hidden, num_warps=8)

    def totals(self) -> Totals:
        """The GPU's part is as of the last `rebalance` but one."""
        cpu_ns, cpu_picks = self._server.totals()
        _, _, gpu_ns, pcie_ns, pcie_picks = self._seen_clock.tolist()
        return Totals(cpu_ns / 1e9, cpu_picks, pcie_ns / 1e9, pcie_picks, gpu_ns / 1e9)

    def rebalance(self) -> None:
        before, self._balanced = self._balanced, (now := self.totals())
        self.balance.saw_cpu(now.cpu_s - before.cpu_s, now.cpu_picks - before.cpu_picks)
        self.balance.saw_pcie(now.pcie_s - before.pcie_s, now.pcie_picks - before.pcie_picks)
        self._seen_clock.copy_(self._clock, non_blocking=True)

    def timed_out(self) -> bool:
        return bool(self._gave_up)

    def recover(self) -> ResourceError:
        """Once the GPU is idle again."""
        self._gave_up.zero_()
        return ResourceError(
            f"The CPU gave the GPU no answer for {mailbox.PATIENCE_S} seconds. The program was "
            "suspended, or the computer is swapping: close other programs, and ask again."
        )

    def close(self) -> None:
        self._server = None
