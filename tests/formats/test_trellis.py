"""int3 and int2: the layout, and the search."""

import itertools

import pytest
import torch

from localmla.checkpoint.packings.trellis import as_plain
from localmla.formats.format import INT2, INT3
from localmla.formats.trellis import LEVELS
from localmla.quant.gptq import round_with_feedback
from localmla.quant.rounding import quantize
from tests.kernels import parts
from tests.quant.test_calibration import correlated, evidence_of
from tests.support.compare import error

pytestmark = pytest.mark.parametrize("format", [INT3, INT2], ids=lambda format: format.element)


def test_the_layout_is_the_documented_one(format):
    matrix, runs = parts.matrix(2, 160, format, "cpu"), 5
    expanded, scales = matrix.expand(), matrix.scales.view(torch.int16)
    for row, run, k, m in itertools.product(range(2), range(runs), range(4), range(8)):
        path, *quarters = (word % 2**32 for word in matrix.codes[row, run::runs].tolist())
        three = path << 1 >> 4 * m + k
        if format == INT2:
            quarter = quarters[0] >> 4 * m + (k ^ 2) & 1
        else:
            quarter = quarters[k % 2] >> 4 * m + (2 if k < 2 else 0) & 3
        level = LEVELS[format.element][
            4 * quarter + 2 * ((three ^ three >> 2) & 1) + (three >> 1 & 1)
        ]
        bits = scales[row, run // 4]
        scale = (
            float((bits & ~255).view(torch.float16)) * (4 + (int(bits) >> run % 4 * 2 & 3)) / 256
        )
        assert expanded[row, 32 * run + 8 * k + m] == level * scale


def test_plain_integers_hold_the_same_values(format):
    matrix = parts.matrix(5, 160, format, "cpu")
    assert as_plain(matrix).expand().equal(matrix.expand())


@pytest.mark.parametrize("size", [1e-4, 1, 1000])
def test_it_beats_the_best_rounding_of_single_weights(format, size):
    """Max (1960) gives the least mean squared errors for a normal distribution."""
    weights = torch.randn(64, 416) * size
    least = {3: 0.03454, 2: 0.1175}[format.bits]
    assert error(quantize(weights, format).expand(), weights) ** 2 < 0.75 * least


def test_zeros_stay_and_a_huge_weight_is_not_clipped(format):
    weights = torch.randn(32, 256)
    weights[3], weights[5, 70] = 0, 50
    rounded = quantize(weights, format).expand()
    assert not rounded[3].any() and rounded[5, 70] == pytest.approx(50, rel=0.15)
    assert error(rounded[5, 128:], weights[5, 128:]) < 0.35


def test_feedback_lowers_the_error_on_unseen_inputs(format):
    weights, unseen = torch.randn(1, 48, 416), correlated(500, 416)
    [fitted] = round_with_feedback(weights, evidence_of(correlated(3000, 416))[None], format)
    errors = [
        error(unseen @ matrix.expand().T, unseen @ weights[0].T)
        for matrix in (fitted, quantize(weights[0], format))
    ]
    assert errors[0] < 0.7 * errors[1]
