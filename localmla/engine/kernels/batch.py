"""The input of a forward pass: any mix of prefill chunks and single tokens, row after row."""

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

PADDING = -1  # the position of a row that only fills a fixed-size batch


class Span(NamedTuple):
    """Rows of a batch that hold consecutive tokens of one sequence."""

    row: int
    size: int
    slot: int  # the sequence's row in the block tables
    start: int  # the position of the first token

    @property
    def rows(self) -> slice:
        return slice(self.row, self.row + self.size)

    @property
    def end(self) -> int:
        return self.start + self.size


@dataclass(frozen=True)
class Batch:
    """A graph keeps the spans that it was captured with, so decode reads only the tensors.

    A recurrent layer starts a span from the state slot that its rows read, and leaves the state
    after the span's last token in the slot that they write. It takes the spans in order, because a
    draft token reads what the span before it wrote: so do all but the first span of a sequence.
    What padding rows give, and leave in their slot, may be any finite numbers.
    """

    spans: tuple[Span, ...]  # shortest first, but those of over 8 tokens in any order
    positions: Tensor  # int32 [tokens]
    slots: Tensor  # int32 [tokens]
    state_reads: Tensor  # int32 [tokens]
    state_writes: Tensor  # int32 [tokens]
    block_tables: tuple[Tensor, ...]  # int32 [slots, pages], for each group of paged caches
    ngrams: Tensor | None = None  # float32 [tokens, width]: each token's rows of the n-gram table
    # The choice of the last indexer that has run, for the layers after it that have none.
    selections: list["Selection"] = field(default_factory=list)


class Selection(NamedTuple):
    """The keys that each token has chosen. It has as many as it could choose from, at most."""

    keys: Tensor  # int32 [tokens, budget], ascending. The rest of a row may hold anything
    pool: int  # the tokens that a key stands for
