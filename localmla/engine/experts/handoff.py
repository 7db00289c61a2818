"""Runs the experts in RAM on the CPU from inside a graph, through a mailbox. For decode."""

import torch
from torch import Tensor

from localmla.engine.experts.spill import HostSpill
from localmla.engine.kernels.cpu import views
from localmla.engine.kernels.gpu import mailbox
from localmla.engine.kernels.gpu.backend import GpuKernels
from localmla.engine.weights import Routing
from localmla.errors import ResourceError


class HandOff:
    def __init__(self, spill: HostSpill, gpu: GpuKernels, most_tokens: int, top_k: int) -> None:
        def pinned(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
            return torch.zeros(shape, dtype=dtype, pin_memory=gpu.device.type == "cuda")

        self._spill = spill  # owns what the server reads
        self._card = gpu.card
        self._turns = {layer: turn for turn, layer in enumerate(spill.blocks)}
        hidden = len(next(iter(spill.blocks.values())).norm.weight)
        self._inputs = pinned(most_tokens, hidden, dtype=torch.float32)
        self._outputs = pinned(most_tokens, hidden, dtype=torch.float32)
        self._routing = Routing(
            pinned(most_tokens, top_k), pinned(most_tokens, top_k, dtype=torch.float32)
        )
        self._posted, self._answered, self._gave_up = pinned(most_tokens), pinned(1), pinned(1)
        self._first_ticket = torch.zeros(1, dtype=torch.int32, device=gpu.device)
        self._next_ticket = 1
        box = views.native.Mailbox(
            views.address(self._posted),
            views.address(self._answered),
            views.rows(self._inputs),
            views.rows(self._outputs),
            views.routing(self._routing),
        )
        blocks = [views.view(block) for block in spill.blocks.values()]
        self._server = views.native.MailboxServer(spill.kernels.machine, box, blocks)

    def announce(self, tokens: int) -> None:
        """Before each step: wakes the server, and queues the step's tickets for the GPU."""
        self._server.expect(self._next_ticket, tokens)
        self._first_ticket.fill_(self._next_ticket)
        self._next_ticket = (self._next_ticket + len(self._turns) + 2**31) % 2**32 - 2**31

    def start(self, layer: int, x: Tensor, routing: Routing) -> None:
        box = self._inputs, *self._routing, self._posted
        sizes = x.shape[1], routing.experts.shape[1]
        ticket = self._first_ticket, self._turns[layer]
        self._card.launch(mailbox.post, (len(x),), x, *routing, *box, *ticket, *sizes, num_warps=8)

    def finish(self, layer: int, residual: Tensor) -> None:
        box = self._outputs, self._answered, self._gave_up
        ticket, (count, hidden) = (self._first_ticket, self._turns[layer]), residual.shape
        self._card.launch(mailbox.collect, (count,), residual, *box, *ticket, hidden, num_warps=8)

    def timed_out(self) -> bool:
        return bool(self._gave_up)

    def recover(self) -> ResourceError:
        """Once the GPU is idle again."""
        self._gave_up.zero_()
        return ResourceError(
            f"The CPU gave the GPU no answer for {mailbox.PATIENCE_S} seconds. The computer may be "
            "swapping: close other programs, and ask again."
        )

    def close(self) -> None:
        self._server = None
