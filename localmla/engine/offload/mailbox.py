"""Pinned memory through which C++ threads get a layer's picks, and the GPU gets their answer."""

import torch
from torch import Tensor

from localmla.checkpoint.architecture import Architecture
from localmla.engine.kernels.cpu import views
from localmla.engine.kernels.gpu import mailbox
from localmla.engine.kernels.gpu.backend import MOST_FOR_GEMV
from localmla.engine.kernels.gpu.device import Device
from localmla.engine.kernels.weights import Routing
from localmla.engine.offload.bus import Bus
from localmla.engine.offload.spill import HostSpill


class Mailbox:
    """Whoever posts fills `inputs` and `routing`, then writes the ticket for each token."""

    def __init__(
        self, architecture: Architecture, host: HostSpill, card: Device, bus: Bus, most_tokens: int
    ) -> None:
        assert architecture.mixture
        self._card, self._host = card, host  # the host owns what the server reads
        rows, picks = (most_tokens, architecture.hidden), (most_tokens, architecture.mixture.top_k)
        self.inputs, self._outputs = (bus.pinned(*rows, dtype=torch.float32) for _ in "io")
        self.routing = Routing(*(bus.pinned(*picks, dtype=t) for t in (torch.int32, torch.float32)))
        self.foreseen = bus.pinned(picks[1], dtype=torch.int32).fill_(-1)
        flags = (bus.pinned(size, dtype=torch.int32) for size in (most_tokens, 1, 1))
        self.posted, self._answered, self.gave_up = flags
        self.clock = torch.zeros(mailbox.CLOCK_SIZE, dtype=torch.int64, device=bus.device)
        # A kernel's ticket is the first of these plus its argument, so that a graph's can change.
        self.orders = torch.zeros(2, dtype=torch.int32, device=bus.device)
        self._next_ticket = 1
        box = views.native.Mailbox(
            views.address(self.posted),
            views.address(self._answered),
            views.rows(self.inputs),
            views.rows(self._outputs),
            views.routing(self.routing),
            views.address(self.foreseen),
        )
        blocks = [views.view(block) for block in host.blocks.values()]
        self._server = views.native.MailboxServer(host.kernels.machine, box, blocks)

    def expect(self, tokens: int, turns: range) -> int:
        """Wakes the server for these sparse layers, and returns the first one's ticket."""
        ticket = self._next_ticket
        self._server.expect(ticket, tokens, turns.start, len(turns))
        self._next_ticket = (ticket + len(turns) + 2**31) % 2**32 - 2**31
        return ticket

    def collect(self, residual: Tensor, ticket: int) -> None:
        """Queues a kernel that waits for the answer, and adds it."""
        box, (count, hidden) = (self._outputs, self._answered, self.gave_up), residual.shape
        timing = self.clock, self.orders, ticket
        if count > MOST_FOR_GEMV:  # many warps that poll across the bus would starve the uploads
            self._card.launch(mailbox.await_answer, (1,), *box[1:], *timing[1:], num_warps=1)
        self._card.launch(mailbox.collect, (count,), residual, *box, *timing, hidden, num_warps=8)

    @property
    def answered(self) -> int:
        """The last ticket."""
        return int(self._answered)

    def served(self) -> tuple[float, float, float]:
        """The server's seconds and picks so far, and those of them that it had begun to fetch."""
        nanoseconds, picks, foreseen = self._server.totals()
        return nanoseconds / 1e9, picks, foreseen

    def close(self) -> None:
        self._server.stop()
