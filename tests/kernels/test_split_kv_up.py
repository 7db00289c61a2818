"""MLA with an up-projection in ggml's types: in two halves, or whole as in older GGUF files."""

import dataclasses

import pytest

from localmla.engine.kernels.weights import SplitKvUp
from localmla.formats.blocks import BLOCKS
from localmla.formats.format import Format
from tests.kernels import parts
from tests.kernels.test_attention import PUBLISHED, SMALL, Rig, latent


def format_of(element):
    return Format.of_blocks(element) if element in BLOCKS else Format(element)


def split_rig(backend, spec, keys, values, cache_type="bfloat16"):
    # Random weights suit an input as wide as their rows, and the keys' input is the latent.
    spec = dataclasses.replace(spec, scale=spec.scale * (spec.nope_width / spec.rank) ** 0.5)
    rig = Rig(backend, spec, cache_type, 256, parts.BF16)
    kv_up = SplitKvUp(
        parts.matrix(spec.heads * spec.rank, spec.nope_width, format_of(keys), backend.device),
        parts.matrix(spec.heads * spec.value_width, spec.rank, format_of(values), backend.device),
    )
    rig.heads = dataclasses.replace(rig.heads, kv_up=kv_up)
    return rig


def check_both_forms(rig, tolerance=0.02):
    """Few queries absorb the up-projection, and many expand the keys."""
    rig.fill(0, 61)
    assert rig.step((0, 61, 5), (1, 0, 1)) < tolerance
    assert rig.step((0, 66, 100), (1, 1, 1)) < tolerance
    assert rig.step((0, 166, 1)) < tolerance


@pytest.mark.parametrize(
    ("spec", "keys", "values"),
    [
        (SMALL["latent"], "bfloat16", "float16"),
        (latent(3, 96, 32, 8, 24), "q5_0", "bfloat16"),
        (latent(2, 256, 96, 16, 40), "q8_0", "q4_k"),
        (latent(2, 256, 48, 16, 24), "float16", "iq3_xxs"),
        (latent(2, 64, 256, 16, 32), "q6_k", "iq4_nl"),
        (latent(2, 128, 64, 16, 32), "nvfp4", "nvfp4"),
    ],
)
def test_split_halves(backend, spec, keys, values):
    if keys != "q8_0":
        backend.skip_if_interpreted()
    check_both_forms(split_rig(backend, spec, keys, values))


def test_float32_halves_are_exact_on_the_cpu(backend):
    if backend.triton:
        pytest.skip("float32 runs on torch")
    check_both_forms(split_rig(backend, SMALL["latent"], "float32", "float32", "float32"), 1e-5)


@pytest.mark.parametrize("spec", ["v2-lite", "glm"])
def test_published_shapes(backend, spec):
    backend.skip_if_interpreted()
    check_both_forms(split_rig(backend, PUBLISHED[spec], "q5_0", "q4_k", "fp8"), 0.03)


@pytest.mark.parametrize(("element", "rank"), [("q4_k", 256), ("q5_1", 96), ("iq2_xs", 256)])
def test_a_whole_kv_up(backend, element, rank):
    if element != "q5_1":
        backend.skip_if_interpreted()
    spec = latent(2, rank, 24, 8, 40)
    check_both_forms(Rig(backend, spec, "bfloat16", 256, format_of(element)))
