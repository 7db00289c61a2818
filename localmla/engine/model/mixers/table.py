"""Joins each mixer's spec to the code that runs it."""

from collections.abc import Callable
from typing import Any

from localmla.checkpoint.mixers.channel_delta import ChannelDelta
from localmla.checkpoint.mixers.compressed import CompressedAttention
from localmla.checkpoint.mixers.delta import GatedDelta
from localmla.checkpoint.mixers.gqa import GroupedAttention
from localmla.checkpoint.mixers.indexed_gqa import IndexedGroupedAttention
from localmla.checkpoint.mixers.indexed_mla import IndexedLatentAttention
from localmla.checkpoint.mixers.mamba import Mamba
from localmla.checkpoint.mixers.mla import LatentAttention
from localmla.checkpoint.mixers.relative import RelativeAttention
from localmla.checkpoint.mixers.spec import MixerSpec
from localmla.engine.model.mixers.channel_delta import ChannelDeltaMixer
from localmla.engine.model.mixers.compressed import CompressedMixer
from localmla.engine.model.mixers.delta import DeltaMixer
from localmla.engine.model.mixers.gqa import GroupedMixer
from localmla.engine.model.mixers.indexed_gqa import IndexedGroupedMixer
from localmla.engine.model.mixers.indexed_mla import IndexedLatentMixer
from localmla.engine.model.mixers.mamba import MambaMixer
from localmla.engine.model.mixers.mixer import Mixer, MixerWeights
from localmla.engine.model.mixers.mla import LatentMixer
from localmla.engine.model.mixers.relative import RelativeMixer

MIXERS: dict[type[MixerSpec], Callable[[Any, MixerWeights], Mixer]] = {
    ChannelDelta: ChannelDeltaMixer,
    CompressedAttention: CompressedMixer,
    GatedDelta: DeltaMixer,
    GroupedAttention: GroupedMixer,
    IndexedGroupedAttention: IndexedGroupedMixer,
    IndexedLatentAttention: IndexedLatentMixer,
    LatentAttention: LatentMixer,
    Mamba: MambaMixer,
    RelativeAttention: RelativeMixer,
}
