"""The input of a forward pass: any mix of prompt chunks and single tokens."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

PADDING = -1  # the position of a row that only fills a fixed-size batch


class Span(NamedTuple):
    """Rows of a batch that hold consecutive tokens of one sequence."""

    row: int
    size: int
    lane: int
    start: int  # the position of the first

    @property
    def rows(self) -> slice:
        return slice(self.row, self.row + self.size)

    @property
    def end(self) -> int:
        return self.start + self.size


@dataclass(frozen=True)
class Batch:
    spans: tuple[Span, ...]  # shortest first
    positions: Tensor  # int32 [tokens]
    lanes: Tensor  # int32 [tokens]
    page_table: Tensor  # int32 [lanes, pages]
    rotations: Tensor  # float32 [positions, cos and sin, rope width / 2]
