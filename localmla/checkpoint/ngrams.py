"""Qwen's embedding of n-grams: rows of a very large table, found by hashing the last tokens.

Every number of the hash is a Python integer. The multipliers have 45 bits, which no float32 holds.
"""

import functools
import itertools
import math
from dataclasses import dataclass

from localmla.checkpoint.cache_specs import StateSpec
from localmla.checkpoint.settings import Settings
from localmla.sizes import ceil_div, round_up

MAX_HEADS_EACH, MAX_HEAD_ROWS, MAX_SHARDS = 16, 2**28, 4096
MAX_PAST = 9  # inputs that its convolution keeps: a GPU's shortest prompt has as many tokens


@dataclass(frozen=True)
class Ngrams:
    """Each n from 2 on has an equal share of the heads, and each head gives one row.

    The hash of an n-gram is the XOR of its tokens, each times its multiplier. Each stream gates a
    projection of the rows, and gets that and a dilated convolution of it.
    """

    multipliers: tuple[int, ...]  # for a token, the one before it, and so on
    head_rows: tuple[int, ...]  # each head's share of the table, which its hash is taken modulo
    rows: int  # of the table, with its padding
    row_width: int
    shards: int  # the tensors that it is stored as
    end_token: int  # it stands for tokens before the start, and for those before one of its kind
    taps: int

    @property
    def size(self) -> int:
        """Of the longest n-gram, and the dilation of the convolution."""
        return len(self.multipliers)

    @property
    def width(self) -> int:
        """Of a token's rows, side by side."""
        return len(self.head_rows) * self.row_width

    @property
    def head_offsets(self) -> tuple[int, ...]:
        return tuple(itertools.accumulate(self.head_rows[:-1], initial=0))

    @property
    def shard_rows(self) -> list[int]:
        step = ceil_div(self.rows, self.shards)
        return [min(step, self.rows - first) for first in range(0, self.rows, step)]

    def state(self, channels: int) -> StateSpec:
        return StateSpec((((self.taps - 1) * self.size, channels),))


def parse_ngrams(config: Settings, layers: int) -> dict[int, Ngrams]:
    """By the layer before which they are added."""
    if not (numbers := config.items("ple_layer_ids")):
        return {}
    if len(numbers) > 1 or type(numbers[0]) is not int or not 1 <= numbers[0] <= layers:
        config.refuse("ple_layer_ids", f"at most one layer, from 1 to {layers}")
    size = config.whole("ngram_size", least=2, most=4)
    heads = (size - 1) * config.whole("heads_per_ngram", most=MAX_HEADS_EACH)
    if (width := config.whole("ple_embed_dim", config.whole("hidden_size"))) % heads:
        config.refuse("ple_embed_dim", f"a multiple of the {heads} heads")
    vocabulary, [end_token, *_] = config.whole("vocab_size"), config.items("eos_token_id") or [None]
    if type(end_token) is not int or not 0 <= end_token < vocabulary:
        config.refuse("eos_token_id", "a token, at which n-grams end")
    head_rows = primes_from(config.whole("ngram_vocab_size_base", most=MAX_HEAD_ROWS), heads)
    ngrams = Ngrams(
        multipliers=_multipliers(config.whole("seed", least=0, most=2**63), size, vocabulary),
        head_rows=head_rows,
        rows=round_up(
            sum(head_rows), config.whole("make_ngram_vocab_size_divisible_by", most=2**34)
        ),
        row_width=width // heads,
        shards=config.whole("split_ngram_parts", most=MAX_SHARDS),
        end_token=end_token,
        taps=config.whole("ple_conv_kernel_size", least=2, most=1 + MAX_PAST // size),
    )
    return {numbers[0] - 1: ngrams}


@functools.lru_cache(8)
def primes_from(least: int, count: int) -> tuple[int, ...]:
    candidates = itertools.count(max(least, 2))
    primes = (n for n in candidates if all(n % d for d in range(2, math.isqrt(n) + 1)))
    return tuple(itertools.islice(primes, count))


def _multipliers(seed: int, count: int, vocabulary: int) -> tuple[int, ...]:
    """Odd numbers from SplitMix64, so small that a product with any token fits an int64."""
    choices, odd = (2**63 - 1) // vocabulary // 2, []
    for draw in range(2, 2 + count):  # the makers' sequence leaves out the first
        bits = (seed + draw * 0x9E3779B97F4A7C15) % 2**64
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            bits = (bits ^ bits >> shift) * factor % 2**64
        odd.append(bits % choices * 2 + 1)
    return tuple(odd)
