"""Runs the experts in RAM on the CPU, with the host in step. For prompts."""

import dataclasses

import torch
from torch import Tensor

from localmla.engine.decoder import Decoder
from localmla.engine.kernels.cpu.backend import CpuKernels
from localmla.engine.weights import FeedForward, Norm, Routing


class HostSpill:
    def __init__(self, decoder: Decoder, kernels: CpuKernels) -> None:
        self.kernels = kernels
        self.blocks: dict[int, FeedForward] = {}  # by layer
        for number, layer in enumerate(decoder.layers):
            if layer.spilled:
                block = layer.feed_forward
                norm = Norm(block.norm.weight.cpu(), block.norm.eps)
                self.blocks[number] = dataclasses.replace(
                    block, norm=norm, dense=None, experts=layer.spilled
                )

    def start(self, layer: int, x: Tensor, routing: Routing) -> None:
        self._x = x.to("cpu", copy=True)
        self._routing = Routing(routing.experts.cpu(), routing.weights.cpu())

    def finish(self, layer: int, residual: Tensor) -> None:
        """The GPU's own experts are queued by now, and run meanwhile."""
        out = torch.zeros_like(self._x)
        self.kernels.add_feed_forward_of(out, self._x, self.blocks[layer], self._routing)
        residual += out.to(residual.device)
