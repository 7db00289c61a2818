"""Matrices that are multiplied as one, in formats that differ."""

import pytest
import torch

from localmla.formats.format import FP8, NF4, W8A8
from localmla.formats.matrix import Joined
from tests.kernels import parts
from tests.kernels.parts import AWQ, BF16, GPTQ, INT4, INT8
from tests.kernels.test_experts import check_feed_forward
from tests.support.compare import worst_row_error

REORDERED = GPTQ._replace(order_differs=True)


@pytest.mark.parametrize("tokens", [1, 2, 9])
def test_joined_projection(backend, tokens):
    heights = {INT4: 35, W8A8: 18, BF16: 7, GPTQ: 17}
    matrices = [parts.matrix(rows, 128, f, backend.device) for f, rows in heights.items()]
    x, norm = torch.randn(tokens, 128, device=backend.device), parts.norm(128, backend.device)
    expected = torch.cat([backend.reference(tokens).project(x, m, norm) for m in matrices], 1)
    for kernels in backend.kernels, backend.reference(tokens):
        actual = kernels.project(x, Joined(tuple(matrices)), norm)
        assert worst_row_error(actual, expected) < backend.tolerance(tokens)


@pytest.mark.parametrize("tokens", [1, 9])
@pytest.mark.parametrize(
    ("dense", "experts"),
    [
        ([(INT8, INT4, INT4)], [(AWQ, W8A8, INT8)]),
        ([(REORDERED, REORDERED, INT8)], [(FP8, GPTQ, NF4)]),
        ([(INT8, INT8, INT8)], [(INT4, INT4, INT4), (INT8, INT4, FP8)]),
        ([(BF16, INT4, INT8)], [(INT4, INT4, INT4), (GPTQ, BF16, INT4)]),
    ],
    ids=["gate and up", "orders", "experts", "floats"],
)
def test_feed_forward(backend, tokens, dense, experts):
    check_feed_forward(backend, tokens, 128, (64, dense), ([True, True, False, True], 64, experts))
