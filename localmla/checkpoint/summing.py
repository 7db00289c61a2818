"""Inkling's residual, a list of sums over blocks of layers, and the loop over its middle blocks."""

from dataclasses import dataclass
from typing import NamedTuple

from localmla.checkpoint.mixers.relative import taps_of
from localmla.checkpoint.settings import Settings

MAX_SUMS = MAX_PASSES = 8
MAX_GATE_RANK = 256


@dataclass(frozen=True)
class Summing:
    """A sublayer reads a mix of the sums so far. Its output, convolved, joins the last of them.

    From the second pass on, gates blend a message from the pass before into what it reads.
    """

    block: int  # counted from 1, since the embedding is sum 0
    opens: bool  # whether the layer is its block's first
    taps: int
    gate_rank: int = 0  # 0 outside the loop

    @property
    def reads_embedding(self) -> bool:
        """The very first mixer takes it as it is."""
        return self.block == 1 and self.opens


class _Loop(NamedTuple):
    core: range
    passes: int
    gate_rank: int


def parse_summing(config: Settings, layers: int) -> list[Summing]:
    if not config.flag("attn_res_normalize_values", True):
        config.refuse("attn_res_normalize_values", "true")
    size, loop, taps = _block_size(config, layers), _loop(config, layers), taps_of(config)
    return [
        Summing(
            1 + number // size, number % size == 0, taps, loop.gate_rank * (number in loop.core)
        )
        for number in range(layers)
    ]


def looped_visits(config: Settings, layers: int) -> list[int]:
    core, passes, _ = _loop(config, layers)
    return [*range(core.start), *[*core] * passes, *range(core.stop, layers)]


def _block_size(config: Settings, layers: int) -> int:
    size = config.whole("n_layers_per_attn_res_block", 6)
    if layers > size * (MAX_SUMS - 1):
        config.refuse("n_layers_per_attn_res_block", f"at most {MAX_SUMS - 1} blocks")
    return size


def _loop(config: Settings, layers: int) -> _Loop:
    """The makers' `loop_config` outranks the keys that transformers saves."""
    own, size = config.section("loop_config"), _block_size(config, layers)

    def whole(key: str, saved: str, default: int, most: int, step: int = 1) -> int:
        place, name = (own, key) if key in own else (config, saved)
        if (value := place.whole(name, default, most=most)) % step:
            place.refuse(name, f"a multiple of a block's {step} layers")
        return value

    end = whole("core_end", "loop_layer_index_end", 18, layers, size)
    return _Loop(
        core=range(whole("core_start", "loop_layer_index_start", 6, end - 1, size), end),
        passes=whole("num_passes", "loop_num_passes", 3, MAX_PASSES),
        gate_rank=whole("gate_rank", "loop_gate_rank", 64, MAX_GATE_RANK),
    )
