import copy
import dataclasses

import pytest
import torch

from localmla.checkpoint.cache_specs import PAGE_TOKENS
from localmla.checkpoint.mixers.gqa import GroupedAttention
from localmla.checkpoint.mixers.mla import LatentAttention
from localmla.checkpoint.rope import Rope
from localmla.engine.cache.pages import PagedCache
from localmla.engine.kernels.batch import PADDING
from localmla.engine.kernels.reference import ReferenceKernels
from localmla.engine.kernels.weights import GroupedHeads, LatentHeads
from localmla.engine.model.rope import rope_table
from localmla.engine.planning import footprint
from localmla.formats.format import Format
from tests.kernels import parts
from tests.support.compare import error, worst_row_error


def latent(heads, rank, nope, rope, value, interleaved=True):
    scale = (nope + rope) ** -0.5
    return LatentAttention(
        heads, None, rank, nope, value, Rope(rope, 1e4, interleaved), scale, 1e-6
    )


def grouped(heads, kv_heads, width, qk_norm=None, rope=None, interleaved=False, **fields):
    rope = Rope(rope or width, 1e4, interleaved)
    return GroupedAttention(heads, kv_heads, width, rope, width**-0.5, qk_norm, **fields)


SMALL = {
    "latent": latent(3, 96, 48, 8, 24),
    "latent, halves": latent(2, 32, 16, 16, 32, interleaved=False),
    "grouped": grouped(6, 2, 24, "each head"),
    "windowed": grouped(2, 1, 32, window=40),
}
# They differ only in what comes before and after the products of attention.
VARIANTS = {
    "bias, partial rope": grouped(6, 2, 24, rope=10, qkv_bias=True),
    "bias, norm of each head": grouped(3, 1, 24, "each head", rope=16, qkv_bias=True),
    "norm across heads": grouped(9, 3, 40, "all heads", rope=20),
    "all at once": grouped(6, 2, 24, "all heads", rope=12, interleaved=True, qkv_bias=True),
    "gate": grouped(4, 2, 24, "each head", rope=6, output_gate=True),
    "sinks": grouped(4, 2, 16, window=40, qkv_bias=True, sinks=True),
    "norm of values": grouped(2, 1, 24, "each head", value_norm=True),
    "keys as values": grouped(4, 2, 24, "each head", value_norm=True, keys_as_values=True),
}
GATE_AND_SINKS = grouped(4, 2, 16, qkv_bias=True, output_gate=True, sinks=True)
PUBLISHED = {
    "v2-lite": latent(16, 512, 128, 64, 128),
    "glm": latent(20, 512, 192, 64, 256),
    "minicpm3": latent(40, 256, 64, 32, 64, interleaved=False),
    "v3": latent(128, 512, 128, 64, 128),
    "qwen3": grouped(32, 4, 128, "each head"),
    "mixtral": grouped(32, 8, 128, window=1000),
    "granite": grouped(16, 8, 64),
    "glm-4.5-air": grouped(96, 8, 128, rope=64, qkv_bias=True),
    "minimax-m2": grouped(48, 8, 128, "all heads", rope=64),
    "smollm2": grouped(9, 3, 64),
    "qwen3.6": grouped(16, 2, 256, "each head", rope=64, output_gate=True),
    "qwen3.8-27b": grouped(24, 4, 256, "each head", rope=64, output_gate=True),
    "gpt-oss": grouped(64, 8, 64, window=128, qkv_bias=True, sinks=True),
    "gemma 4, window": grouped(16, 8, 256, "each head", window=1024, value_norm=True),
    "gemma 4, full": grouped(16, 2, 512, "each head", value_norm=True, keys_as_values=True),
}


class Rig:
    """Three slots on shuffled pages, in a cache whose unused rows hold NaN."""

    def __init__(self, backend, spec, cache_type, context, format=None):
        self.backend, self.spec, device = backend, spec, backend.device
        pages = -(-context // PAGE_TOKENS)
        self.block_table = torch.randperm(3 * pages, device=device).int().view(3, pages)
        table = rope_table(spec.rope, context, device)
        self.caches = [
            PagedCache.create(spec.caches[0], 3 * pages, cache_type, device) for _ in range(2)
        ]
        for cache in self.caches:
            cache.rows.view(torch.uint8).fill_(255)
            if cache.scales is not None:
                cache.scales.fill_(torch.nan)
        if isinstance(spec, LatentAttention):
            rows = spec.heads * (spec.nope_width + spec.value_width)
            kv_up = parts.matrix(rows, spec.rank, format or Format("int8", 32), device)
            self.heads = LatentHeads(spec, table, parts.norm(spec.rank, device), kv_up)
        else:
            shapes = spec.tensors(hidden=1)
            names = "q_norm.weight", "k_norm.weight"
            norms = (parts.norm(*shapes[name], device) if spec.qk_norm else None for name in names)
            self.heads = GroupedHeads(
                spec,
                table,
                *norms,
                bias=self.inputs(1)[0] if spec.qkv_bias else None,
                # From sinks that take a little of the softmax to ones that take most of it.
                sinks=torch.linspace(2, 7, spec.heads, device=device) if spec.sinks else None,
                value_norm=parts.norm(spec.head_width, device) if spec.value_norm else None,
            )

    def fill(self, slot, count):
        """Give a slot a past without attending to it."""
        first, second = self.caches
        pages = self.block_table[slot, : -(-count // PAGE_TOKENS)]
        rows = torch.randn(len(pages), *first.rows.shape[1:], device=pages.device)
        if first.scales is None:
            first.rows[pages] = second.rows[pages] = rows.to(first.rows.dtype)
        else:
            first.rows[pages] = second.rows[pages] = rows.to(torch.float8_e4m3fn).view(torch.uint8)
            scales = torch.rand_like(first.scales[pages]) + 0.5
            first.scales[pages] = second.scales[pages] = scales

    def inputs(self, count):
        shapes = self.spec.tensors(hidden=1)
        width = sum(shapes[name][0] for name in self.spec.inputs)
        return torch.randn(count, width, device=self.block_table.device)

    def attend(self, kernels, x, cache, batch, *selection):
        if isinstance(self.spec, GroupedAttention):
            return kernels.grouped_attention(x, self.heads, cache, batch, *selection)
        split = self.spec.heads * self.spec.query_width
        queries, latents = x[:, :split], x[:, split:]
        return kernels.latent_attention(queries, latents, self.heads, cache, batch, *selection)

    def step(self, *runs):
        """The worst token's error."""
        batch = parts.batch(runs, self.block_table)
        x = self.inputs(len(batch.positions))
        actual = self.attend(self.backend.kernels, x, self.caches[0], batch)
        return worst_row_error(actual, self.attend(ReferenceKernels(), x, self.caches[1], batch))


@pytest.mark.parametrize("cache_type", ["bfloat16", "fp8"])
@pytest.mark.parametrize("spec", SMALL)
def test_ragged_batches_across_page_boundaries(backend, spec, cache_type):
    rig = Rig(backend, SMALL[spec], cache_type, 320)
    assert rig.step((0, 0, 63), (1, 0, 1)) < 0.02
    assert rig.step((0, 63, 1), (1, 1, 130), (2, 0, 3)) < 0.02
    assert rig.step((0, 64, 1), (1, 131, 1)) < 0.02
    assert rig.step((1, 132, 140), (0, 65, 9)) < 0.02
    assert rig.step((1, 272, 1)) < 0.02
    actual, expected = (cache.rows.view(torch.uint8) for cache in rig.caches)
    assert (actual != expected).float().mean() < 0.002  # a tie may round the other way


@pytest.mark.parametrize(
    ("spec", "cache_type"), list(zip(VARIANTS, ["bfloat16", "fp8"] * 4, strict=True))
)
def test_biases_partial_rope_and_norms(backend, spec, cache_type):
    rig = Rig(backend, VARIANTS[spec], cache_type, 128)
    rig.fill(0, 59)
    assert rig.step((0, 59, 9), (1, 0, 2)) < 0.02
    assert rig.step((0, 68, 1)) < 0.02


@pytest.mark.parametrize("spec", ["latent", "windowed"])
def test_keys_in_several_blocks(backend, spec, monkeypatch):
    monkeypatch.setattr(footprint, "KEY_BLOCK_BYTES", 1)
    rig = Rig(backend, SMALL[spec], "bfloat16", 256, parts.BF16)
    rig.fill(2, 70)
    assert rig.step((2, 70, 135)) < 0.02
    assert rig.step((2, 205, 1)) < 0.02


def test_a_sink_and_a_gate_count_once_however_the_keys_are_split(backend, monkeypatch):
    monkeypatch.setattr(footprint, "KEY_BLOCK_BYTES", 1)
    rig = Rig(backend, GATE_AND_SINKS, "bfloat16", 320)
    rig.fill(2, 270)
    assert rig.step((2, 270, 11)) < 0.02
    assert rig.step((2, 281, 1), (0, 0, 1)) < 0.02


@pytest.mark.parametrize(
    ("start", "count", "cache_type"),
    [
        (167, 1, "fp8"),
        (167, 5, "bfloat16"),
        (167, 30, "fp8"),
        (230, 1, "bfloat16"),
        (231, 9, "bfloat16"),
    ],
)
def test_pages_behind_the_window_are_never_read(backend, cache_type, start, count):
    """From position 167 on, a window of 40 has left two pages behind, and from 231 on three."""
    rig = Rig(backend, SMALL["windowed"], cache_type, 320)
    rig.fill(0, start)
    x, runs = rig.inputs(count), [(0, start, count)]
    whole = parts.batch(runs, rig.block_table)
    expected = rig.attend(ReferenceKernels(), x, copy.deepcopy(rig.caches[0]), whole)
    behind = (start + 1 - 40) // PAGE_TOKENS
    for cache in rig.caches:
        cache.rows.view(torch.uint8)[rig.block_table[0, :behind]] = 255
    table = rig.block_table.clone()
    table[0, :behind] = torch.tensor([2**30, table[1, 0], -(2**30)])[-behind:]
    for kernels, cache in zip((backend.kernels, ReferenceKernels()), rig.caches, strict=True):
        assert (
            worst_row_error(rig.attend(kernels, x, cache, parts.batch(runs, table)), expected)
            < 0.02
        )


@pytest.mark.parametrize(("tokens", "width"), [(1, 96), (7, 1100)])
def test_the_bias_of_an_output_projection(backend, tokens, width):
    residual, bias = torch.randn(tokens + 1, width, device=backend.device).split([tokens, 1])
    expected = residual + 0.3 * bias
    backend.kernels.add_bias(residual, bias[0], 0.3)
    assert error(residual, expected) < 1e-6


@pytest.mark.parametrize("spec", SMALL | VARIANTS)
def test_float32_is_exact_on_the_cpu(backend, spec):
    if backend.triton:
        pytest.skip("float32 runs on torch")
    rig = Rig(backend, (SMALL | VARIANTS)[spec], "float32", 400, Format("float32"))
    assert rig.step((0, 0, 300), (1, 0, 20)) < 1e-5
    assert rig.step((0, 300, 1), (1, 20, 2)) < 1e-5


@pytest.mark.parametrize("spec", ["latent", "grouped"])
def test_padding_leaves_the_cache_and_other_rows_alone(backend, spec):
    if not backend.triton:
        pytest.skip("only graphs are padded")
    rig = Rig(backend, SMALL[spec], "bfloat16", 64)
    batch = parts.batch([(0, 0, 1), (1, 0, 1)], rig.block_table)
    batch.positions[1] = PADDING
    x = rig.inputs(2)
    out = rig.attend(backend.kernels, x, rig.caches[0], batch)
    alone = dataclasses.replace(
        batch, spans=batch.spans[:1], positions=batch.positions[:1], slots=batch.slots[:1]
    )
    assert error(out[:1], rig.attend(ReferenceKernels(), x[:1], rig.caches[1], alone)) < 0.02
    assert out.isfinite().all()
    assert torch.equal(rig.caches[0].rows.isnan(), rig.caches[1].rows.isnan())


@pytest.mark.parametrize("spec", PUBLISHED)
def test_published_shapes(backend, spec):
    backend.skip_if_interpreted()
    rig = Rig(backend, PUBLISHED[spec], "bfloat16", 448, parts.INT8)
    rig.fill(0, 319)
    assert rig.step((0, 319, 1), (1, 0, 100)) < 0.02
    assert rig.step((0, 320, 1)) < 0.02


@pytest.mark.parametrize("cache_type", ["bfloat16", "fp8"])
@pytest.mark.parametrize("spec", ["v2-lite", "qwen3"])
def test_at_depth(backend, spec, cache_type):
    backend.skip_if_interpreted()
    depth = 65535 if backend.triton else 2047
    rig = Rig(backend, PUBLISHED[spec], cache_type, depth + 200, parts.INT8)
    rig.fill(1, depth)
    assert rig.step((1, depth, 1)) < 0.02
    assert rig.step((1, depth + 1, 1), (0, 0, 2)) < 0.02
    assert rig.step((1, depth + 2, 130 if backend.triton else 9)) < 0.02
