"""Random packed weights whose vectors show in the logits. Those made for timing are all 0 or 1."""

import zlib

import torch

from localmla.checkpoint.inventory import HASH_TABLE
from localmla.quant.random_weights import RandomWeights


class LifelikeWeights(RandomWeights):
    @classmethod
    def like(cls, source, with_mtp=False):
        return cls(source.architecture, source.format, with_mtp)

    def vector(self, entry):
        generator = torch.Generator().manual_seed(zlib.crc32(entry.name.encode()))
        noise = torch.randn(entry.shape, generator=generator)
        if entry.name.endswith(HASH_TABLE):
            return super().vector(entry)
        if entry.name.endswith(("_base", "ape")):
            return noise
        if entry.name.endswith(
            ("self_attn.A_log", "self_attn.dt_bias")
        ):  # a decay for each channel
            return noise * 0.3 if entry.name.endswith("A_log") else noise * 2 - 4
        if entry.name.endswith("A_log"):  # from a memory of hundreds of tokens to one of a few
            return torch.linspace(-5, 0, len(noise))
        if entry.name.endswith(("conv1d.weight", "sconv.weight", "static_w", "logits_proj.proj")):
            return noise / 2
        if entry.name.endswith(("forget_weight", "gain_weight")):  # larger ones magnify rounding
            return noise * entry.shape[1] ** -0.5 / 4
        if entry.name.endswith(("_weight", "weight_proj", "_fn")):  # matrices kept in float32
            return noise * entry.shape[1] ** -0.5
        if "quer" in entry.name:
            return noise
        if entry.name.endswith("sinks"):
            return noise + 4
        values = super().vector(entry)
        if entry.name.endswith("q_norm.weight") and self.architecture.layers[0].post_norms:
            # Gemma's scores have no divisor. With gains of 1, any rounding would swing its softmax.
            return (values + noise / 5) * len(values) ** -0.5
        return values + noise / 5 * (values.abs() + (values == 0))
