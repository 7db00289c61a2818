"""What a layer remembers of a sequence. A mixer declares it, and the engine allocates it."""

import math
from dataclasses import dataclass
from typing import Literal

CacheType = Literal["float32", "bfloat16", "fp8"]

PAGE_TOKENS = 64


@dataclass(frozen=True)
class PagedSpec:
    """A row for each token and head, such as a key and a value, kept in pages."""

    heads: int
    parts: tuple[int, ...]  # the widths of a row's parts; in fp8 each part has a float32 scale
    window: int | None = None  # how many tokens, its own included, a token attends to

    def token_bytes(self, cache_type: CacheType) -> int:
        width, scale_bytes = sum(self.parts), 4 * len(self.parts)
        row_bytes = {"float32": 4 * width, "bfloat16": 2 * width, "fp8": width + scale_bytes}
        return self.heads * row_bytes[cache_type]


@dataclass(frozen=True)
class StateSpec:
    """Recurrent state: float32 tensors of a fixed size, which are zero before the first token."""

    shapes: tuple[tuple[int, ...], ...]

    @property
    def nbytes(self) -> int:
        return 4 * sum(map(math.prod, self.shapes))


CacheSpec = PagedSpec | StateSpec
