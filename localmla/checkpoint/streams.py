"""Residuals of several streams (hyper-connections), which all start as the embedding."""

from dataclasses import dataclass

from localmla.checkpoint.settings import Settings

MAX_STREAMS = 8


@dataclass(frozen=True)
class GatedStreams:
    """Qwen's. A sublayer reads the mean of the normed streams, through gates of low rank.

    Its result joins each stream with a weight. The streams' norms replace the layer's own.
    """

    count: int
    rank: int


def parse_gated_streams(config: Settings) -> GatedStreams:
    count = config.whole("hc_count", least=2, most=MAX_STREAMS)
    return GatedStreams(count, config.whole("hc_lowrank"))
