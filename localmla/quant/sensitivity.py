"""What rounding costs in KL divergence, as measured on Granite 3.1 1B-A400M."""

import itertools
import math

# From `benchmarks.quality_sensitivity`. For each quarter of the layers: what all MLP weights would
# add in int2, were they as sensitive as these.
_OF_MLPS = {
    "gate_up": (0.79, 0.32, 0.39, 0.67),
    "down": (1.05, 0.30, 0.42, 0.79),
}
OF_ATTENTION, OF_HEAD = 0.025, 0.024  # what int4 adds there
# The squared error of an expert's output on other text than the calibration's, over int2's.
ERRORS = {"int2": 1.0, "int3": 0.25, "int4": 0.095, "int8": 0.001}
# From `benchmarks.quality`: the experts' bits a weight, the KL, and how often the top token stays.
CURVE = ((2.21, 0.513, 0.706), (3.125, 0.129, 0.851), (3.7, 0.0835, 0.876), (4.5, 0.0501, 0.908))


def of_mlps(side: str, depth: float) -> float:
    """`depth` is from 0 to 1."""
    return _OF_MLPS[side][int(depth * len(_OF_MLPS[side]))]


def outlook(bits: float) -> str:
    *_, (most_bits, usual_kl, usual_same) = CURVE
    if bits >= most_bits:
        return "That is at least as close to the original as the default."
    low, high = next(pair for pair in itertools.pairwise(CURVE) if bits < pair[1][0])
    share = (bits - low[0]) / (high[0] - low[0])
    kl = math.pow(low[1], 1 - share) * math.pow(high[1], share)
    same = low[2] + share * (high[2] - low[2])
    return (
        f"On Granite 1B, that gives about {kl / usual_kl:.1f} times the default's KL divergence, "
        f"and the original's top token {same:.0%} of the time in place of {usual_same:.0%}."
    )
