"""Residuals of several streams (hyper-connections), which all start as the embedding."""

from dataclasses import dataclass
from typing import ClassVar

from localmla.checkpoint.settings import Settings

MAX_STREAMS, MAX_SINKHORN_STREAMS, MAX_ITERATIONS = 8, 4, 100


@dataclass(frozen=True)
class GatedStreams:
    """Qwen's. A sublayer reads the mean of the normed streams, through gates of low rank.

    Its result joins each stream with a weight. The streams' norms replace the layer's own.
    """

    count: int
    rank: int
    learned_end: ClassVar[bool] = True


@dataclass(frozen=True)
class SinkhornStreams:
    """DeepSeek's mHC. One small matrix gives three sets of weights, from the norm of all streams.

    A sublayer reads a sum of the streams by the first, and joins each by the second. The third is
    a table that mixes them meanwhile. Sinkhorn's iterations bring its rows' and columns' sums to 1.
    """

    count: int
    iterations: int
    eps: float
    learned_end: bool  # the head reads the streams as a sublayer does, and not their mean


StreamSpec = GatedStreams | SinkhornStreams


def parse_sinkhorn_streams(config: Settings, learned_end: bool = True) -> SinkhornStreams:
    count = config.whole("hc_mult", 4, least=2, most=MAX_SINKHORN_STREAMS)
    if (eps := config.number("hc_eps", 1e-6)) > 0.1:
        config.refuse("hc_eps", "a small number")
    iterations = config.whole("hc_sinkhorn_iters", 20, most=MAX_ITERATIONS)
    return SinkhornStreams(count, iterations, eps, learned_end)


def parse_gated_streams(config: Settings) -> GatedStreams:
    count = config.whole("hc_count", least=2, most=MAX_STREAMS)
    return GatedStreams(count, config.whole("hc_lowrank"))
