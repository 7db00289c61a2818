"""One layer's paged KV cache."""

from dataclasses import dataclass

import torch
from torch import Tensor

from localmla.checkpoint.architecture import GroupedAttention, LatentAttention
from localmla.engine.footprint import CacheType
from localmla.engine.memory import allocate, threadless
from localmla.engine.plan import PAGE_TOKENS

FP8_MAX = 448.0


@dataclass(frozen=True, eq=False)
class Cache:
    """A row has the two parts that the attention names. In fp8 (e4m3), each part has a scale."""

    rows: Tensor  # [pages, cache heads, PAGE_TOKENS, both parts]; fp8 is held as uint8
    scales: Tensor | None  # float32 [pages, cache heads, PAGE_TOKENS, 2]
    type: CacheType
    parts: tuple[int, int]

    def copy_page(self, source: int, target: int) -> None:
        for table in (self.rows, self.scales):
            if table is not None:
                octets = threadless(table.view(torch.uint8))
                octets[target] = octets[source]

    @classmethod
    def create(
        cls,
        spec: LatentAttention | GroupedAttention,
        pages: int,
        cache_type: CacheType,
        device: torch.device,
    ) -> "Cache":
        def table(width: int, dtype: torch.dtype) -> Tensor:
            nbytes = pages * spec.cache_heads * PAGE_TOKENS * width * dtype.itemsize
            return allocate(nbytes, device).view(dtype).view(pages, -1, PAGE_TOKENS, width)

        width, parts = sum(spec.cache_parts), spec.cache_parts
        if cache_type == "fp8":
            return cls(table(width, torch.uint8), table(2, torch.float32), cache_type, parts)
        return cls(table(width, getattr(torch, cache_type)), None, cache_type, parts)
