import dataclasses

import pytest
import torch

from localmla.checkpoint.mixers.compressed import CompressedAttention
from localmla.engine.cache.pages import PagedCache
from localmla.engine.kernels.batch import PADDING, Selection
from localmla.engine.kernels.reference import ReferenceKernels
from localmla.engine.kernels.weights import CompressedHeads
from localmla.formats.format import FP8, Format
from tests.kernels import parts, test_indexer
from tests.kernels.test_attention import PUBLISHED, SMALL, VARIANTS, Rig, grouped, latent
from tests.support.compare import worst_row_error

# An attention, the tokens that a key stands for, and the budget of keys.
CASES = {"tokens": (SMALL["latent"], 1, 37), "blocks": (VARIANTS["gate"], 4, 19)}
CASES["no rope"] = latent(2, 32, 32, 0, 16), 4, 19
REAL = {
    "qwen3.8-flash-next": (grouped(24, 2, 256, "each head", rope=64, output_gate=True), 4, 512),
    "glm-5.3-flash": (latent(64, 512, 256, 0, 256), 4, 512),
    "v3.2": (PUBLISHED["v3"], 1, 2048),
    "glm-5.2": (latent(64, 512, 192, 64, 256), 1, 2048),
}


def random_selection(batch, pool, budget):
    """Where a token has too few keys to fill its row, the rest is out of bounds."""
    keys = torch.full((len(batch.positions), budget), 2**30, dtype=torch.int32)
    for row, position in zip(keys, batch.positions.tolist(), strict=True):
        chosen = torch.randperm((position + 1) // pool)[:budget].sort().values
        row[: len(chosen)] = chosen
    return Selection(keys.to(batch.positions.device), pool)


def step(rig, pool, budget, *runs):
    """The worst token's error."""
    batch = parts.batch(runs, rig.block_table)
    x, selection = rig.inputs(len(batch.positions)), random_selection(batch, pool, budget)
    actual = rig.attend(rig.backend.kernels, x, rig.caches[0], batch, selection)
    return worst_row_error(
        actual, rig.attend(ReferenceKernels(), x, rig.caches[1], batch, selection)
    )


@pytest.mark.parametrize("cache_type", ["bfloat16", "fp8"])
@pytest.mark.parametrize("case", CASES)
def test_a_token_sees_its_chosen_keys_and_the_incomplete_group(backend, case, cache_type):
    spec, *choice = CASES[case]
    rig = Rig(backend, spec, cache_type, 256)
    rig.fill(1, 192)
    assert step(rig, *choice, (0, 0, 2), (1, 187, 11)) < 0.02
    assert step(rig, *choice, (0, 2, 1), (1, 198, 1)) < 0.02


@pytest.mark.parametrize("case", CASES)
def test_float32_is_exact_on_the_cpu(backend, case):
    if backend.triton:
        pytest.skip("float32 runs on torch")
    spec, *choice = CASES[case]
    rig = Rig(backend, spec, "float32", 192, Format("float32"))
    assert step(rig, *choice, (0, 0, 150), (1, 0, 1)) < 1e-5


@pytest.mark.parametrize("case", CASES)
def test_a_prompt_attends_in_blocks_of_rows_and_padding_gets_zeros(backend, case, monkeypatch):
    if not backend.triton:
        pytest.skip("only Triton has these")
    monkeypatch.setattr("localmla.engine.kernels.gpu.sparse_attention._PARTIAL_BYTES", 1)
    spec, *choice = CASES[case]
    rig = Rig(backend, spec, "bfloat16", 64)
    assert step(rig, *choice, (0, 0, 18)) < 0.02
    batch = parts.batch([(0, 18, 1), (1, 0, 1)], rig.block_table)
    batch.positions[1] = PADDING
    selection = random_selection(batch, *choice)
    out = rig.attend(backend.kernels, rig.inputs(2), rig.caches[0], batch, selection)
    assert out[0].isfinite().all() and not out[1].any()


@pytest.mark.parametrize(
    ("case", "cache_type"), [*((c, "bfloat16") for c in REAL), ("v3.2", "fp8")]
)
def test_published_shapes_with_their_budgets(backend, case, cache_type):
    backend.skip_if_interpreted()
    (spec, *choice), on_gpu = REAL[case], backend.device.type == "cuda"
    if not on_gpu and (backend.triton or case != "qwen3.8-flash-next"):
        pytest.skip("the reference takes too long without a GPU")
    depth = 8192 if on_gpu else 2304
    rig = Rig(backend, spec, cache_type, depth + 320)
    rig.fill(1, depth)
    assert step(rig, *choice, (1, depth, 1)) < 0.02
    assert step(rig, *choice, (0, 0, 1), (1, depth + 1, 300 if on_gpu else 5)) < 0.02


def compressed_error(backend, heads, width, window, pool, budget, *runs, cache_type="bfloat16"):
    """With a `pool` of 0 there are no entries, and with a `budget` of 0 all are seen."""
    keys = test_indexer.keys(width, 1, width // 4, True, rope_last=True)
    entries = dataclasses.replace(keys, pool=pool) if pool else None
    spec = CompressedAttention(heads, 1, keys, window, 1, 1, entries)
    rig = test_indexer.Rig(backend, keys, max(sum(run[1:]) for run in runs), cache_type)
    pages, batch = len(rig.caches[0].rows), rig.batch(runs)
    for cache in spec.caches[1:2]:
        rig.caches.append(PagedCache.create(cache, pages, cache_type, rig.device, group=1))
        rig.caches[1].rows.normal_()
    sinks = torch.linspace(2, 7, heads, device=rig.device)
    weights = CompressedHeads(spec, rig.angles, parts.norm(width, rig.device), sinks)
    selection = random_selection(batch, pool, budget) if budget else None
    operands = rig.noise(len(batch.positions), heads * width), weights, rig.caches, batch, selection
    results = (each.compressed_attention(*operands) for each in (rig.kernels, ReferenceKernels()))
    return worst_row_error(*results)


@pytest.mark.parametrize(("pool", "budget"), [(0, 0), (4, 19), (128, 0)])
def test_one_softmax_spans_a_window_entries_and_a_sink(backend, pool, budget):
    shape, runs = (3, 32, 70, pool, budget), ((0, 0, 1), (1, 253, 5))
    assert compressed_error(backend, *shape, *runs) < 0.02
    if not backend.triton:
        assert compressed_error(backend, *shape, *runs, cache_type="float32") < 1e-5


@pytest.mark.parametrize(("pool", "budget"), [(4, 512), (128, 0)])
def test_deepseek_v4s_shape_with_its_budget(backend, pool, budget):
    backend.skip_if_interpreted()
    depth, tokens = (140_000, 100) if backend.device.type == "cuda" else (2304, 2)
    assert compressed_error(backend, 64, 512, 128, pool, budget, (1, depth, 1)) < 0.02
    runs = (0, 3, 1), (1, depth // (1 + tokens // 10), tokens)
    assert compressed_error(backend, 64, 512, 128, pool, budget, *runs) < 0.02


@pytest.mark.parametrize(
    ("tokens", "format"),
    [(1, FP8), (1, parts.GPTQ), (2, parts.INT8), (9, FP8), (9, Format.of_blocks("q8_0"))],
    ids=str,
)
def test_each_group_of_rows_has_its_own_input(backend, tokens, format):
    matrix = parts.matrix(3 * 128, 128, format, backend.device)
    x = torch.randn(tokens, 3 * 128, device=backend.device)
    expected = backend.reference(tokens).project_groups(x, matrix)
    found = backend.kernels.project_groups(x, matrix)
    assert worst_row_error(found, expected) < backend.tolerance(tokens)
