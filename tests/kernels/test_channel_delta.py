import pytest
import torch

from localmla.checkpoint.mixers.channel_delta import LOWEST_FLOOR, ChannelDelta
from localmla.engine.cache.layout import INITIAL_STATE
from localmla.engine.kernels.weights import DeltaHeads
from tests.kernels import parts, test_gated_delta


def spec_of(heads, width, floor=-5.0):
    return ChannelDelta(heads, heads, width, width, 4, sigmoid_gate=True, floor=floor)


class Rig(test_gated_delta.Rig):
    """Its inputs end in `a` and `z`."""

    def random_heads(self, spec, taps):
        rates, norm = (
            self.noise(spec.key_heads).div(3).exp(),
            parts.norm(spec.key_width, self.device),
        )
        return DeltaHeads(spec, taps, -rates, 2 * self.noise(spec.parts[0]) - 4, norm)

    def inputs(self, count):
        return self.noise(count, sum(self.spec.parts) + 2 * self.spec.parts[0])

    def call(self, kernels, x, cache, batch):
        projected, *apart = x.split([sum(self.spec.parts), *self.spec.parts[:2]], 1)
        a, z = (each.contiguous() for each in apart)
        return kernels.gated_delta(projected, self.heads, cache, batch, (a, z))


@pytest.mark.parametrize("width", [24, 16], ids=["ragged", "whole vectors"])
def test_a_prompt_beside_lone_tokens(backend, width):
    rig = Rig(backend, spec_of(2, width))
    rig.check((0, 1, INITIAL_STATE, 7), (1, 2, 5, 4))
    rig.check((1, 1, 4, 2), (0, 37, 7, 3))


@pytest.mark.parametrize("tokens", [2, 32])
def test_channels_that_forget_all_they_can_or_nothing(backend, tokens):
    rig = Rig(backend, spec_of(1, 16, LOWEST_FLOOR))
    rig.heads.step_bias.copy_(torch.tensor([200.0, -200.0] * 8))
    rig.check((0, tokens, 2, 3))


def test_draft_tokens_get_the_bits_that_they_would_get_alone(backend):
    test_gated_delta.check_drafts(Rig(backend, spec_of(1, 16)))


def test_the_published_shape(backend):
    heads = 64 if backend.device.type == "cuda" else 1
    test_gated_delta.check_published(backend, Rig, spec_of(heads, 128))
