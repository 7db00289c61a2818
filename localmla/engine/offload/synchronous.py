"""Offloading with no graph: in each layer the host waits for the router, then runs its experts."""

import dataclasses

import torch
from torch import Tensor

from localmla.engine.kernels.weights import Routing
from localmla.engine.offload.disk import DiskExperts
from localmla.engine.offload.host import HostExperts


class SynchronousOffloader:
    """For experts on disk, layers on two devices, and the MTP layer's experts."""

    def __init__(self, host: HostExperts, disk: DiskExperts | None = None) -> None:
        self._host, self._disk = host, disk

    def start(self, visit: int, x: Tensor, routing: Routing) -> Routing:
        self._layer = self._host.visits[self._host.turns[visit]].number
        self._routing = Routing(routing.experts.cpu(), routing.weights.cpu())
        if self._disk:
            self._disk.start(self._layer, self._routing.experts)
        self._x = x.to("cpu", copy=True)
        return routing

    def finish(self, visit: int, residual: Tensor) -> None:
        """A GPU's experts are queued by now, and run meanwhile."""
        out, block, kernels = (
            torch.zeros_like(self._x),
            self._host.blocks[self._layer],
            self._host.kernels,
        )
        kernels.add_feed_forward_of(out, self._x, block, self._routing)
        for experts in self._disk.waves() if self._disk else ():
            from_disk = dataclasses.replace(block, experts=experts)
            kernels.add_feed_forward_of(out, self._x, from_disk, self._routing)
        residual += out.to(residual.device)
