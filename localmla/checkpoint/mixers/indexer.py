"""What sparse attention is made of: keys that stand for groups of tokens, and a choice of them."""

from dataclasses import dataclass, replace

from localmla.checkpoint.cache_specs import PagedSpec
from localmla.checkpoint.rope import Rope
from localmla.checkpoint.settings import Settings

MAX_BUDGET = 2048  # of keys that a token chooses: a GPU ranks eight times as many in registers
MAX_INDEX_HEADS, MAX_INDEX_WIDTH = 64, 256
POOLS = (1, 2, 4, 8, 16, 32, 64, 128)  # each divides a page, or is whole pages


@dataclass(frozen=True)
class Compression:
    """A key for each complete group of `pool` tokens: their mean, normed and then rotated.

    It is rotated by the position of the group's first token.
    """

    width: int
    pool: int
    rope: Rope
    rope_last: bool = False  # the last channels are rotated, and not the first
    # A token's input is `[values | gates]`, and a softmax of each channel's gates weighs the mean.
    gated: bool = False
    # Values and gates are twice as wide. Their first halves count in the next group's mean.
    overlaps: bool = False
    window: int = 0  # of inputs that are kept, if that is to be more than a mean reads
    norms_inputs: bool = False  # each token's values pass a LayerNorm, and their mean no norm

    @property
    def span(self) -> int:
        """The tokens that a mean reads."""
        return self.pool * (1 + self.overlaps)

    @property
    def input_width(self) -> int:
        return self.width * (1 + self.overlaps) * (1 + self.gated)

    @property
    def first_rotated(self) -> int:
        return (self.width - self.rope.width) * self.rope_last

    def caches(self, most_read: int | None = None) -> tuple[PagedSpec, ...]:
        """The keys, and for groups of several tokens the latest inputs.

        Those lie in a window, so a group that is not yet complete needs no state of its own.
        """
        keys = PagedSpec(1, (self.width,), pool=self.pool, most_read=most_read, takes_fp8=False)
        inputs = PagedSpec(1, (self.input_width,), max(self.span, self.window), takes_fp8=False)
        return (keys, inputs) if self.pool > 1 else (keys,)


@dataclass(frozen=True)
class Indexer:
    """A key's score is the sum over heads of `weight * relu(query . key)`.

    A token chooses the best `budget` keys. Of equals, the earlier wins.
    """

    heads: int
    keys: Compression  # queries are rotated as these are
    budget: int

    @property
    def query_width(self) -> int:
        return self.heads * self.keys.width

    @property
    def most_tokens(self) -> int:
        """In the chosen groups and the incomplete one."""
        return (self.budget + 1) * self.keys.pool - 1

    @property
    def workspace_bytes_per_token(self) -> int:
        """Besides the scores, which are computed for a few tokens at a time."""
        return 6 * self.query_width + 4 * (self.keys.input_width + self.heads) + 8 * self.budget


def parse_indexer(config: Settings, keys: Compression, budget_unit: int = 1) -> Indexer:
    """From DeepSeek's keys. The config gives the width of `keys`, and counts in `budget_unit`s."""
    width = config.whole("index_head_dim", least=keys.rope.width, most=MAX_INDEX_WIDTH)
    if 2 * width % keys.pool:  # so that each token has whole bytes of its group's key, on disk
        config.refuse("index_head_dim", f"a multiple of {keys.pool // 2}")
    if (budget := config.whole("index_topk", most=MAX_BUDGET * budget_unit)) % budget_unit:
        config.refuse("index_topk", f"whole groups of {budget_unit} tokens")
    heads = config.whole("index_n_heads", most=MAX_INDEX_HEADS)
    return Indexer(heads, replace(keys, width=width), budget // budget_unit)
