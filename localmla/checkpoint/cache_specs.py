"""What a layer remembers of a sequence. A mixer declares it, and the engine allocates it."""

import math
from dataclasses import dataclass
from typing import Literal

from localmla.sizes import ceil_div

CacheType = Literal["float32", "bfloat16", "fp8"]

PAGE_TOKENS = 64


@dataclass(frozen=True)
class PagedSpec:
    """A row for each token and head, such as a key and a value, kept in pages."""

    heads: int
    parts: tuple[int, ...]  # the widths of a row's parts; in fp8 each part has a float32 scale
    window: int | None = None  # how many tokens, its own included, a token attends to
    pool: int = 1  # so many tokens share a row, which lies in the page of the last of them
    most_read: int | None = None  # of tokens, whose rows a token reads, if it chooses among them
    takes_fp8: bool = True  # otherwise it stays in bfloat16 when the others are in fp8

    @property
    def page_rows(self) -> int:
        return ceil_div(PAGE_TOKENS, self.pool)

    def stored_type(self, cache_type: CacheType) -> CacheType:
        return "bfloat16" if cache_type == "fp8" and not self.takes_fp8 else cache_type

    def token_bytes(self, cache_type: CacheType) -> int:
        width, scale_bytes = sum(self.parts), 4 * len(self.parts)
        row_bytes = {"float32": 4 * width, "bfloat16": 2 * width, "fp8": width + scale_bytes}
        page_bytes = self.heads * self.page_rows * row_bytes[self.stored_type(cache_type)]
        return ceil_div(page_bytes, PAGE_TOKENS)


@dataclass(frozen=True)
class StateSpec:
    """Recurrent state: float32 tensors of a fixed size, which are zero before the first token."""

    shapes: tuple[tuple[int, ...], ...]

    @property
    def nbytes(self) -> int:
        return 4 * sum(map(math.prod, self.shapes))


CacheSpec = PagedSpec | StateSpec
