"""The experts in RAM, as the CPU's kernels take them."""

from localmla.engine.kernels.cpu.backend import CpuKernels
from localmla.engine.kernels.weights import ExpertBiases, FeedForward, Norm
from localmla.engine.model.decoder import Decoder


class HostExperts:
    def __init__(self, decoder: Decoder, kernels: CpuKernels) -> None:
        self.kernels = kernels
        self.blocks: dict[int, FeedForward] = {}  # by layer, with only the experts in RAM
        for number, layer in enumerate(decoder.layers):
            if layer.router:
                block = layer.feed_forward
                norm = Norm(block.norm.weight.cpu(), block.norm.eps)
                biases = ExpertBiases(*(b.cpu() for b in block.biases)) if block.biases else None
                self.blocks[number] = FeedForward(
                    norm, block.activation, block.scale, None, layer.offloaded, biases=biases
                )
        self.moe_index = {layer: index for index, layer in enumerate(self.blocks)}
