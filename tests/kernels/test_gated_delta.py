import copy

import pytest
import torch

from localmla.checkpoint.mixers.delta import GatedDelta
from localmla.checkpoint.mixers.spec import MAX_STATE_WIDTH
from localmla.engine.cache.layout import INITIAL_STATE, PADDING_STATE
from localmla.engine.cache.state import StateCache
from localmla.engine.kernels.batch import PADDING
from localmla.engine.kernels.cpu.backend import CpuKernels
from localmla.engine.kernels.reference import ReferenceKernels
from localmla.engine.kernels.weights import DeltaHeads
from tests.kernels import parts
from tests.support.compare import error, worst_row_error

SLOTS = 10
RAGGED, WHOLE_VECTORS = GatedDelta(1, 2, 24, 40, 4), GatedDelta(1, 2, 16, 32, 4)
ODD = {
    "a sigmoid for a gate": GatedDelta(1, 2, 16, 24, 4, sigmoid_gate=True),
    "neighbours share keys": GatedDelta(2, 4, 16, 16, 3),
    "tiled": GatedDelta(2, 4, 7, 5, 2, tiled_values=True),
    "most taps": GatedDelta(1, 1, 33, 1, 8),
}
PUBLISHED = {
    "qwen3.6": GatedDelta(16, 32, 128, 128, 4),
    "qwen3.8-27b in GGUF": GatedDelta(16, 48, 128, 128, 4, tiled_values=True),
    "the widest": GatedDelta(1, 3, MAX_STATE_WIDTH, MAX_STATE_WIDTH, 4),
}


class Rig:
    """Spans are as in `parts.state_batch`."""

    operation = "gated_delta"

    def __init__(self, backend, spec):
        self.backend, self.spec, self.device = backend, spec, backend.device
        self.heads = self.random_heads(spec, self.noise(spec.taps, spec.channels) / 2)
        self.cache = StateCache.create(spec.caches[0], SLOTS, self.device)
        for tensor in self.cache.tensors:
            tensor[INITIAL_STATE + 1 :].normal_()

    def random_heads(self, spec, taps):
        count, norm = spec.value_heads, parts.norm(spec.value_width, self.device)
        return DeltaHeads(spec, taps, self.decays(count), self.noise(count), norm)

    def decays(self, count):
        """From a memory of hundreds of tokens to one of a few."""
        return -torch.logspace(-2.5, 0, count, device=self.device)

    def noise(self, *shape):
        return torch.randn(shape, device=self.device)

    def inputs(self, count):
        """Their rows lie further apart than they are wide."""
        return self.noise(count, sum(self.spec.parts) + 3)[:, :-3]

    def batch(self, *spans):
        return parts.state_batch(spans, self.device)

    def run(self, x, batch):
        return self.call(self.backend.kernels, x, self.cache, batch)

    def call(self, kernels, x, cache, batch):
        return getattr(kernels, self.operation)(x, self.heads, cache, batch)

    def check(self, *spans, x=None):
        """The outputs and the written slots are the reference's, and nothing else changes."""
        batch, written = self.batch(*spans), [span[3] for span in spans]
        x = self.inputs(len(batch.positions)) if x is None else x
        for tensor in self.cache.tensors:
            tensor[written] = torch.nan
        twin, given = copy.deepcopy(self.cache), x.clone()
        expected = self.call(ReferenceKernels(), x, twin, batch)
        on_tensor_cores = self.backend.triton and spans[-1][1] > 8
        tolerance = 0.01 if on_tensor_cores else 1e-4
        assert worst_row_error(self.run(x, batch), expected) < tolerance
        assert torch.equal(x, given)
        (histories, memories), (twin_histories, twin_memories) = self.cache.tensors, twin.tensors
        assert torch.equal(histories, twin_histories)
        assert worst_row_error(memories[written], twin_memories[written]) < tolerance
        others = [slot for slot in range(SLOTS) if slot not in written]
        assert torch.equal(memories[others], twin_memories[others])


@pytest.mark.parametrize("spec", [RAGGED, WHOLE_VECTORS], ids=["ragged", "whole vectors"])
def test_lone_tokens_and_spans_shorter_than_the_convolution(backend, spec):
    rig = Rig(backend, spec)
    rig.check((0, 1, INITIAL_STATE, 7), (1, 1, 3, 2), (2, 2, 5, 4))
    rig.check((0, 1, 7, 3))


def test_a_prompt_in_chunks_beside_a_lone_token(backend):
    rig = Rig(backend, RAGGED)
    rig.check((1, 1, 4, 2), (0, 75, INITIAL_STATE, 3))
    rig.check((0, 9, 3, 5))


@pytest.mark.parametrize("spec", ODD)
def test_other_shapes(backend, spec):
    Rig(backend, ODD[spec]).check((0, 1, 2, 3), (1, 11, 4, 5))


@pytest.mark.parametrize("tokens", [2, 20])
def test_gates_at_their_ends(backend, tokens):
    """A head forgets everything or nothing, and writes fully or not at all."""
    rig = Rig(backend, WHOLE_VECTORS)
    x = rig.inputs(tokens)
    x[:, -2 * rig.spec.value_heads :] *= 200
    x[0, -2 * rig.spec.value_heads :] = x.new_tensor([200, -200, 200, -200])
    rig.check((0, tokens, 2, 3), x=x)


@pytest.mark.parametrize("spec", [RAGGED, WHOLE_VECTORS], ids=["ragged", "whole vectors"])
def test_draft_tokens_get_the_bits_that_they_would_get_alone(backend, spec):
    check_drafts(Rig(backend, spec))


def check_drafts(rig):
    spans = [(0, 1, 2, 5), (0, 1, 5, 3), (0, 1, 3, 4)]
    x, before = rig.inputs(3), copy.deepcopy(rig.cache)
    together, states = rig.run(x, rig.batch(*spans)), rig.cache.tensors
    rig.cache = before
    alone = [rig.run(row[None], rig.batch(span)) for row, span in zip(x, spans, strict=True)]
    assert torch.equal(together, torch.cat(alone))
    assert all(map(torch.equal, states, rig.cache.tensors))


def test_padding_leaves_other_rows_and_slots_alone(backend):
    rig, padding = Rig(backend, WHOLE_VECTORS), (3, 1, INITIAL_STATE, PADDING_STATE)
    batch, x = rig.batch((0, 1, 2, 3), padding, padding), rig.inputs(3)
    batch.positions[1:] = PADDING
    twin = copy.deepcopy(rig.cache)
    expected = ReferenceKernels().gated_delta(x[:1], rig.heads, twin, rig.batch((0, 1, 2, 3)))
    out = rig.run(x, batch)
    assert error(out[:1], expected) < 1e-4 and out.isfinite().all()
    for actual, wanted in zip(rig.cache.tensors, twin.tensors, strict=True):
        assert not actual[INITIAL_STATE].any()
        assert worst_row_error(actual[PADDING_STATE + 1 :], wanted[PADDING_STATE + 1 :]) < 1e-4


def test_a_replay_takes_the_slots_that_the_batch_names_by_then(backend):
    if not isinstance(backend.kernels, CpuKernels):
        pytest.skip("graphs are tested on a GPU")
    rig = Rig(backend, WHOLE_VECTORS)
    x, recorded, later = rig.inputs(1), rig.batch((0, 1, 0, 1)), rig.batch((0, 1, 4, 2))
    with backend.kernels.record() as recording:
        out = rig.run(x, recorded)
    recorded.state_reads.copy_(later.state_reads)
    recorded.state_writes.copy_(later.state_writes)
    twin = copy.deepcopy(rig.cache)
    expected = ReferenceKernels().gated_delta(x.normal_(), rig.heads, twin, later)
    recording.replay()
    assert error(out, expected) < 1e-4
    assert max(map(error, rig.cache.tensors, twin.tensors)) < 1e-4


def check_published(backend, rig_type, spec):
    backend.skip_if_interpreted()
    rig = rig_type(backend, spec)
    rig.check((1, 1, 4, 2), (0, 700 if backend.triton else 19, INITIAL_STATE, 3))
    rig.check((0, 1, 3, 5), (0, 1, 5, 6), (1, 1, 2, 4))


@pytest.mark.parametrize("spec", PUBLISHED)
def test_published_shapes(backend, spec):
    check_published(backend, Rig, PUBLISHED[spec])
