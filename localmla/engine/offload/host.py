"""The experts in RAM, as the CPU's kernels take them."""

import dataclasses

from localmla.engine.kernels.cpu.backend import CpuKernels
from localmla.engine.kernels.weights import FeedForward, Norm
from localmla.engine.model.decoder import Decoder


class HostExperts:
    def __init__(self, decoder: Decoder, kernels: CpuKernels) -> None:
        self.kernels = kernels
        self.blocks: dict[int, FeedForward] = {}  # by layer, with only the experts in RAM
        for number, layer in enumerate(decoder.layers):
            if layer.router:
                block = layer.feed_forward
                norm = Norm(block.norm.weight.cpu(), block.norm.eps)
                self.blocks[number] = dataclasses.replace(
                    block, norm=norm, dense=None, experts=layer.offloaded
                )
        self.moe_index = {layer: index for index, layer in enumerate(self.blocks)}
