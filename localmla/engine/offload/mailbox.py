"""Pinned memory through which C++ threads get a layer's picks, and the GPU gets their answer."""

import torch
from torch import Tensor

from localmla.checkpoint.architecture import Architecture
from localmla.engine.kernels.cpu import views
from localmla.engine.kernels.gpu import mailbox
from localmla.engine.kernels.gpu.device import Device
from localmla.engine.kernels.weights import Routing
from localmla.engine.offload.host import HostExperts
from localmla.platform.cuda import Cuda

_INTERRUPTIBLE_S = 0.05  # Ctrl-C waits for a native call to return


class Mailbox:
    """The sender fills `inputs` and `routing`, then writes a ticket to `posted` for each token.

    A ticket is a number that no earlier message had. The server answers with the same one.
    """

    def __init__(
        self,
        architecture: Architecture,
        host: HostExperts,
        device: Device,
        cuda: Cuda,
        max_tokens: int,
    ) -> None:
        assert architecture.mixture
        self.max_tokens, self._device = max_tokens, device
        self.has_forecasts = not architecture.mixture.latent  # a router cannot read a latent input
        self._host = host  # it owns the memory that the server reads
        pinned, top_k = cuda.pinned_zeros, architecture.mixture.top_k
        self.inputs = pinned(max_tokens, architecture.expert_input, dtype=torch.float32)
        self.outputs = pinned(max_tokens, architecture.expert_input, dtype=torch.float32)
        self.routing = Routing(
            pinned(max_tokens, top_k, dtype=torch.int32),
            pinned(max_tokens, top_k, dtype=torch.float32),
        )
        self.forecast = pinned(top_k, dtype=torch.int32).fill_(-1)  # of the next layer's picks
        self.forecast_ticket = pinned(1, dtype=torch.int32)
        self.posted = pinned(max_tokens, dtype=torch.int32)
        self._answered, self.timed_out = (pinned(1, dtype=torch.int32) for _ in range(2))
        self.clock = torch.zeros(mailbox.CLOCK_SIZE, dtype=torch.int64, device=cuda.device)
        self.clock_on_host = pinned(mailbox.CLOCK_SIZE, dtype=torch.int64)
        # A step's first ticket, and PCIe's share. In a tensor, a graph's can change.
        self.orders = torch.zeros(2, dtype=torch.int32, device=cuda.device)
        self._next_ticket = 1
        box = views.native.Mailbox(
            views.address(self.posted),
            views.address(self._answered),
            views.rows(self.inputs),
            views.rows(self.outputs),
            views.routing(self.routing),
            views.address(self.forecast),
            views.address(self.forecast_ticket if host.cache and self.has_forecasts else None),
        )
        blocks = [views.view(host.blocks[visit.number]) for visit in host.visits]
        self._server = views.native.MailboxServer(host.kernels.machine, box, blocks)

    def expect(self, tokens: int, turns: range) -> int:
        """Wakes the server for a message in each of these turns. Returns the first ticket."""
        ticket = self._next_ticket
        self._server.expect(ticket, tokens, turns.start, len(turns))
        self._next_ticket = (ticket + len(turns) + 2**31) % 2**32 - 2**31
        return ticket

    def collect(self, residual: Tensor, ticket: int, rows: Tensor | None = None) -> None:
        """Queues a kernel that waits for the answer to `orders[0] + ticket`, and adds it.

        `rows` are the residual's, if the message had only some of them.
        """
        flags, count = (self._answered, self.timed_out), len(residual if rows is None else rows)
        launch = self._device.launch
        if count > mailbox.MOST_POLLING:
            launch(mailbox.await_answer, (1,), *flags, self.orders, ticket, num_warps=1)
        operands = residual, rows, self.outputs, *flags, self.clock, self.orders, ticket
        launch(mailbox.collect, (count,), *operands, residual.shape[1], num_warps=8)

    def await_idle(self) -> None:
        """Waits for all that was announced, on the host, where no watchdog minds how long."""
        while not self._server.await_idle(_INTERRUPTIBLE_S):
            pass

    def abandon(self) -> None:
        """Once the GPU is idle: forgets the messages that it never sent, and its time-outs."""
        self._server.abandon()
        self.timed_out.zero_()

    def take_failure(self) -> str:
        """Why an answer since the last call lacked some experts. Empty if none did."""
        return str(self._server.take_failure())

    @property
    def last_answered(self) -> int:
        return int(self._answered)

    def served(self) -> tuple[float, float, float]:
        """The server's seconds and picks so far, and how many of the picks were forecast."""
        nanoseconds, picks, forecast = self._server.totals()
        return nanoseconds / 1e9, picks, forecast

    def close(self) -> None:
        self._server.stop()
