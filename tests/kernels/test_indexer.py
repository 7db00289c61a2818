import copy
import dataclasses

import pytest
import torch

from localmla.checkpoint.cache_specs import PAGE_TOKENS
from localmla.checkpoint.mixers.indexer import Compression, Indexer
from localmla.checkpoint.rope import NO_ROPE, Rope
from localmla.engine.cache.pages import PagedCache
from localmla.engine.kernels.batch import PADDING
from localmla.engine.kernels.reference import ReferenceKernels
from localmla.engine.kernels.reference.sparse import index_scores
from localmla.engine.kernels.weights import Compressor, IndexHeads
from localmla.engine.model.rope import rope_table
from localmla.engine.planning import footprint
from tests.kernels import parts
from tests.support.compare import error


def keys(width, pool, rope, interleaved=False, **fields):
    return Compression(width, pool, Rope(rope, 1e4, interleaved), **fields)


GATED = {"rope_last": True, "gated": True}
KEYS = {
    "each token": keys(40, 1, 8, True),
    "means": keys(24, 4, 6),
    "overlapping": keys(24, 4, 8, True, **GATED, overlaps=True),
    "normed before": Compression(24, 4, NO_ROPE, gated=True, norms_inputs=True),
    "of two pages": keys(32, 128, 8, True, **GATED),
}
SMALL = {"tokens": Indexer(5, KEYS["each token"], 7), "blocks": Indexer(3, KEYS["means"], 3)}
PUBLISHED = {
    "qwen3.8-flash-next": Indexer(4, keys(128, 4, 64), 512),
    "v4-flash": Indexer(64, keys(128, 4, 64, True, **GATED, overlaps=True), 512),
    "v3.2": Indexer(64, keys(128, 1, 64), 2048),
    "glm-5.2": Indexer(32, keys(128, 1, 64, True), 2048),
}


class Rig:
    """Two slots on shuffled pages, which hold a random past."""

    def __init__(self, backend, spec, context, cache_type="bfloat16"):
        self.kernels, self.spec, self.device = backend.kernels, spec, backend.device
        pages = -(-context // PAGE_TOKENS)
        self.tables = [
            torch.randperm(2 * pages, device=self.device).int().view(2, pages) for _ in range(2)
        ]
        self.caches = [
            PagedCache.create(cache, 2 * pages, cache_type, self.device, group)
            for group, cache in enumerate(spec.caches())
        ]
        for cache in self.caches:
            cache.rows.normal_()
        self.angles = rope_table(spec.rope, context, self.device)

    def noise(self, *shape):
        return torch.randn(shape, device=self.device)

    def batch(self, runs):
        batch = parts.batch(runs, self.tables[0])
        return dataclasses.replace(batch, block_tables=tuple(self.tables))

    def compress(self, *runs):
        """The error of what has changed in the caches."""
        spec, batch = self.spec, self.batch(runs)
        compressor = Compressor(
            spec,
            self.angles,
            parts.norm(spec.width, self.device),
            self.noise(spec.width) if spec.pool == 1 or spec.norms_inputs else None,
            self.noise(spec.pool, spec.input_width // 2) if spec.gated else None,
        )
        x = self.noise(len(batch.positions), spec.input_width + 3)[:, 3:] + 0.5
        before, twins = copy.deepcopy(self.caches), copy.deepcopy(self.caches)
        ReferenceKernels().compress(x, compressor, twins, batch)
        self.kernels.compress(x, compressor, self.caches, batch)
        return max(
            error(own.rows.float() - old.rows.float(), twin.rows.float() - old.rows.float())
            for own, twin, old in zip(self.caches, twins, before, strict=True)
        )

    def choose(self, indexer, *runs):
        """The most by which a key that was left out beats a chosen one, in standard deviations."""
        batch, weighs = self.batch(runs), self.spec.pool == 1 or self.spec.gated
        norm = None if weighs else parts.norm(self.spec.width, self.device)
        x = self.noise(len(batch.positions), indexer.query_width + indexer.heads)
        queries, weights = x.tensor_split([indexer.query_width], 1)
        heads = IndexHeads(indexer, self.angles, norm)
        operands = queries, weights if weighs else None, heads, self.caches[0], batch
        selection, regret = self.kernels.select_keys(*operands), 0.0
        assert selection.pool == self.spec.pool
        rows = (row.cpu() for scores in index_scores(*operands) for row in scores)
        for chosen, scores in zip(selection.keys.cpu().long(), rows, strict=True):
            scores = scores[scores.isfinite()]
            chosen = chosen[: len(scores)]
            assert (chosen.diff() > 0).all() and (chosen >= 0).all()
            if len(scores) > indexer.budget:
                beaten_by = scores.index_fill(0, chosen, -torch.inf).max() - scores[chosen].min()
                regret = max(regret, float(beaten_by / scores.std()))
            else:
                assert chosen.tolist() == list(range(len(scores)))
        return regret


@pytest.mark.parametrize("spec", KEYS)
def test_groups_are_compressed_across_steps_and_pages(backend, spec):
    rig, pool = Rig(backend, KEYS[spec], 320), KEYS[spec].pool
    assert rig.compress((0, 0, 5), (1, 122, 7)) < 0.004
    assert rig.compress((0, 5, 1), (1, 255 - (pool == 4) * 124, 1)) < 0.004


@pytest.mark.parametrize("spec", SMALL)
def test_each_token_chooses_the_best_keys_that_it_can_see(backend, spec):
    indexer = SMALL[spec]
    rig = Rig(backend, indexer.keys, 320)
    assert rig.choose(indexer, (0, 2, 17), (1, 290, 1)) < 0.03
    assert rig.choose(indexer, (0, 0, 1), (1, 127, 2)) < 0.03


def test_a_prompt_is_scored_in_blocks_of_rows(backend, monkeypatch):
    monkeypatch.setattr(footprint, "SCORE_BYTES", 4 * 40 * 5)
    assert Rig(backend, KEYS["means"], 192).choose(SMALL["blocks"], (1, 148, 12)) < 0.03


def test_of_equal_scores_the_earlier_keys_win(backend):
    rig, indexer = Rig(backend, KEYS["each token"], 320), SMALL["tokens"]
    queries = torch.zeros(2, indexer.query_width, device=rig.device)
    queries[:, 8 :: indexer.keys.width] = 1  # a channel that is not rotated
    rig.caches[0].rows[..., 8] = -1
    for key in (3, 200, 299):
        rig.caches[0].rows[rig.tables[0][:, key // PAGE_TOKENS], 0, key % PAGE_TOKENS, 8] = 1
    weights = torch.tensor([[1.0], [-1.0]], device=rig.device).repeat(1, indexer.heads)
    operands = IndexHeads(indexer, rig.angles), rig.caches[0], rig.batch([(0, 299, 1), (1, 299, 1)])
    chosen = backend.kernels.select_keys(queries, weights, *operands).keys
    assert chosen.tolist() == [[0, 1, 2, 3, 4, 200, 299], [0, 1, 2, 4, 5, 6, 7]]


def test_float32_is_exact_on_the_cpu(backend):
    if backend.triton:
        pytest.skip("float32 runs on torch")
    for spec in KEYS.values():
        assert Rig(backend, spec, 320, "float32").compress((0, 0, 300), (1, 255, 1)) < 1e-5
    for indexer in SMALL.values():
        assert Rig(backend, indexer.keys, 320, "float32").choose(indexer, (0, 200, 40)) < 1e-5


def test_padding_is_not_cached_and_disturbs_no_other_row(backend):
    if not backend.triton:
        pytest.skip("only graphs have padding")
    rig, indexer = Rig(backend, KEYS["means"], 128), SMALL["blocks"]
    batch, before = rig.batch([(0, 99, 1), (1, 3, 1)]), copy.deepcopy(rig.caches)
    heads, queries = IndexHeads(indexer, rig.angles), rig.noise(2, indexer.query_width)
    expected = backend.kernels.select_keys(queries, None, heads, rig.caches[0], batch).keys[0]
    batch.positions[1] = PADDING
    chosen = backend.kernels.select_keys(queries, None, heads, rig.caches[0], batch).keys[0]
    batch.positions[0] = PADDING
    compressor = Compressor(rig.spec, rig.angles, parts.norm(24, rig.device))
    backend.kernels.compress(rig.noise(2, 24), compressor, rig.caches, batch)
    assert torch.equal(chosen, expected)
    assert all(torch.equal(a.rows, b.rows) for a, b in zip(before, rig.caches, strict=True))


@pytest.mark.parametrize("spec", PUBLISHED)
def test_published_shapes_with_their_budgets(backend, spec):
    """On a GPU there are so many keys that the choice takes three rounds."""
    backend.skip_if_interpreted()
    indexer, on_gpu = PUBLISHED[spec], backend.device.type == "cuda"
    depth = 140_000 if on_gpu else 2500
    rig = Rig(backend, indexer.keys, depth + 200)
    assert rig.compress((0, 2047, 1), (1, depth, 9)) < 0.004
    assert rig.choose(indexer, (0, 2051, 1), (1, depth, 1)) < 0.03
    assert rig.choose(indexer, (0, 5, 1), (1, depth, 150 if on_gpu else 9)) < 0.03
