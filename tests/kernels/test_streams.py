import pytest
import torch

from localmla.engine.kernels.reference import ReferenceKernels
from localmla.engine.kernels.weights import NgramNorms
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
