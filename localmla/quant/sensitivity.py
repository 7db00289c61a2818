"""What rounding costs in KL divergence, as measured on Granite 3.1 1B-A400M."""

import itertools
import math
from typing import NamedTuple

BANDS = 4  # into which the layers are divided


class Sensitivities(NamedTuple):
    # For each band: what all MLP weights would add in int2, were they as sensitive as these.
    gate_up: tuple[float, ...]
    down: tuple[float, ...]
    attention: float  # what int4 adds there, with any shared experts and dense layers
    head: float


# Granite's, from `benchmarks.quality_sensitivity`. Heads differ most, so that figure is the
# geometric mean of Granite's 0.045 and SmolLM2's 0.126.
USUAL = Sensitivities((0.79, 0.32, 0.39, 0.67), (1.05, 0.30, 0.42, 0.79), 0.032, 0.075)
# The squared error of an expert's output on other text than the calibration's, over int2's.
ERRORS = {"int2": 1.0, "int3": 0.25, "int4": 0.095, "int8": 0.001}
# From `benchmarks.quality`: the experts' bits a weight, the KL, and how often the top token stays.
CURVE = ((2.51, 0.345, 0.754), (3.125, 0.107, 0.864), (3.7, 0.0738, 0.885), (4.5, 0.0501, 0.908))


def band_of(layer: int, layers: int) -> int:
    return int((layer + 0.5) / layers * BANDS)


def outlook(bits: float, is_smaller: bool) -> str:
    """`is_smaller` is whether the model is smaller than the default, whatever its MLPs get."""
    *_, (most_bits, usual_kl, usual_same) = CURVE
    if bits >= most_bits:
        if is_smaller:
            return "The model is still smaller than the default, and may be less exact."
        return "That is at least as close to the original as the default."
    low, high = next(pair for pair in itertools.pairwise(CURVE) if bits < pair[1][0])
    share = (bits - low[0]) / (high[0] - low[0])
    kl = math.pow(low[1], 1 - share) * math.pow(high[1], share)
    same = low[2] + share * (high[2] - low[2])
    return (
        f"On Granite 1B, that gives about {kl / usual_kl:.1f} times the default's KL divergence, "
        f"and the original's top token {same:.0%} of the time in place of {usual_same:.0%}."
    )
