"""Runs the experts that are not on the main device on the CPU, with the host in step."""

import dataclasses

import torch
from torch import Tensor

from localmla.engine.kernels.cpu.backend import CpuKernels
from localmla.engine.kernels.weights import FeedForward, Norm, Routing
from localmla.engine.model.decoder import Decoder
from localmla.engine.offload.disk import DiskExperts


class HostSpill:
    def __init__(
        self, decoder: Decoder, kernels: CpuKernels, disk: DiskExperts | None = None
    ) -> None:
        self.kernels = kernels
        self._disk = disk
        self.blocks: dict[int, FeedForward] = {}  # by layer, with only the experts in RAM
        for number, layer in enumerate(decoder.layers):
            if layer.router:
                block = layer.feed_forward
                norm = Norm(block.norm.weight.cpu(), block.norm.eps)
                self.blocks[number] = dataclasses.replace(
                    block, norm=norm, dense=None, experts=layer.spilled
                )
        self.turns = {layer: turn for turn, layer in enumerate(self.blocks)}

    def start(self, layer: int, x: Tensor, routing: Routing) -> Routing:
        self._routing = Routing(routing.experts.cpu(), routing.weights.cpu())
        if self._disk:
            self._disk.start(layer, self._routing.experts)
        self._x = x.to("cpu", copy=True)
        return routing

    def finish(self, layer: int, residual: Tensor) -> None:
        """A GPU's own experts are queued by now, and run meanwhile."""
        out, block = torch.zeros_like(self._x), self.blocks[layer]
        self.kernels.add_feed_forward_of(out, self._x, block, self._routing)
        for mlps in self._disk.waves() if self._disk else ():
            read = dataclasses.replace(block, experts=mlps)
            self.kernels.add_feed_forward_of(out, self._x, read, self._routing)
        residual += out.to(residual.device)
