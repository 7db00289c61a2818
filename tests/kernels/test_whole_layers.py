import os
from pathlib import Path

import pytest

from localmla.checkpoint.reader import Checkpoint
from localmla.doctor.lockstep import operation_errors
from tests.support.backends import triton_backend
from tests.support.granite import write_layer
from tests.support.lifelike import LifelikeWeights
from tests.support.published import SHAPES
from tests.support.shapes import GGUF_MIXES, SCHEMES, random_model


@pytest.fixture(scope="module")
def granite_layer(request, tmp_path_factory):
    if carried := os.environ.get("LOCALMLA_TEST_LAYER"):
        return Path(carried)
    folder = tmp_path_factory.mktemp("layer") / "model"
    write_layer(request.getfixturevalue("granite"), folder)
    return folder


@pytest.mark.granite
def test_a_real_granite_layer_on_real_activations(backend, granite_layer):
    backend.skip_if_interpreted()
    source = Checkpoint(granite_layer)
    tokens = list(range(source.architecture.vocabulary))
    errors = operation_errors(source, backend.kernels, tokens, len(tokens) - 12)
    assert len(errors) == 8 and max(errors.values()) < 0.02, errors


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "scheme"),
    [
        *((shape, "int4") for shape in SHAPES),
        *(("v2-lite", scheme) for scheme in [*SCHEMES, *GGUF_MIXES]),
        *((shape, "q4_k_m") for shape in ("qwen3.6-35b-a3b", "gemma-4-26b-a4b")),
        ("gpt-oss-20b", "fp4"),
    ],
)
def test_published_shapes_at_full_width(shape, scheme):
    sizes = {key: 5003 for key in ("vocab_size", "unpadded_vocab_size") if key in SHAPES[shape]}
    if scheme in GGUF_MIXES:  # the reference decodes these on the CPU, and slowly
        counts = "num_experts", "num_local_experts", "n_routed_experts"
        sizes |= {key: 8 for key in counts if key in SHAPES[shape]}
    source = LifelikeWeights.like(random_model(shape, scheme=scheme, **sizes))
    errors = operation_errors(source, triton_backend().kernels, list(range(258)), 255)
    assert len(errors) >= 7 and max(errors.values()) < (0.04 if scheme == "fp8" else 0.02), errors
