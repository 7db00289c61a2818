import pytest
import torch

from localmla.checkpoint.streams import SinkhornStreams
from localmla.engine.kernels.reference import ReferenceKernels
from localmla.engine.kernels.weights import NgramNorms, Norm, SinkhornMix
from tests.kernels import parts
from tests.support.compare import error


def calls(tokens, streams, width, device):
    def noise(columns):
        return torch.randn(tokens, columns, device=device)

    wide = streams * width
    norms = [parts.norm(wide, device) for _ in range(3)]
    return [
        ("repeat", noise(width), streams),
        ("normalize_streams", noise(wide), norms[0], streams),
        ("activate_low_rank", noise(40 + streams), 40, streams),
        ("activate_low_rank", noise(width), width, streams),
        ("mean_of_gated", noise(wide), noise(wide), streams),
        ("join_streams", noise(wide), [noise(width)], noise(streams)),
        ("join_streams", noise(wide), [noise(width), noise(width)], noise(streams)),
        ("join_streams", noise(wide), [noise(width), noise(width)], noise(streams + streams**2)),
        ("gate_ngrams", noise(wide), noise(wide + width), NgramNorms(*norms)),
        ("add_silu", noise(wide), noise(wide)),
    ]


def results(kernels, name, x, *others):
    """What it returns, and its first argument, which it may change."""
    returned = getattr(kernels, name)(x := x.clone(), *others)
    every = (x, *returned) if isinstance(returned, tuple) else (x, returned)
    return [tensor for tensor in every if tensor is not None and tensor.numel()]


@pytest.mark.parametrize(("tokens", "streams", "width"), [(1, 4, 2560), (3, 3, 531)])
def test_each_kernel_of_the_streams(backend, tokens, streams, width):
    for call in calls(tokens, streams, width, backend.device):
        pairs = zip(
            results(backend.kernels, *call), results(ReferenceKernels(), *call), strict=True
        )
        assert max(error(*pair) for pair in pairs) < 1e-5, call[0]


@pytest.mark.parametrize(
    ("tokens", "streams", "width", "rows"), [(1, 4, 4096, 24), (17, 3, 200, 15), (2, 4, 531, 4)]
)
def test_sinkhorns_weights(backend, tokens, streams, width, rows):
    """On tensor cores, the product has 11 bits."""
    x, matrix = (torch.randn(n, streams * width, device=backend.device) for n in (tokens, rows))
    spec, norm = SinkhornStreams(streams, 5, 1e-3, True), Norm(torch.ones_like(x[0]), 0.1)
    call = "weigh_streams", 3 * x, SinkhornMix(spec, norm, matrix / width**0.5, matrix[:, 0] + 0)
    pairs = zip(results(backend.kernels, *call), results(ReferenceKernels(), *call), strict=True)
    assert max(error(*pair) for pair in pairs) < (3e-3 if backend.triton else 1e-5)
