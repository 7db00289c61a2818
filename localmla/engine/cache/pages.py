"""The tensors of one layer's paged KV cache."""

from dataclasses import dataclass

import torch
from torch import Tensor

from localmla.checkpoint.cache_specs import CacheType, PagedSpec
from localmla.platform.allocation import allocate, threadless

FP8_MAX = 448.0


@dataclass(frozen=True, eq=False)
class PagedCache:
    """A kernel must not read a page that lies wholly behind its window: it may hold anything."""

    rows: Tensor  # [pages, heads, rows of a page, all parts]; fp8 (e4m3) is held as uint8
    scales: Tensor | None  # float32 [pages, heads, PAGE_TOKENS, parts], for fp8
    type: CacheType
    parts: tuple[int, ...]
    group: int  # which of a batch's block tables lists this cache's pages
    pool: int = 1  # as in `PagedSpec`

    @classmethod
    def create(
        cls,
        spec: PagedSpec,
        pages: int,
        cache_type: CacheType,
        device: torch.device,
        group: int = 0,
    ) -> "PagedCache":
        def table(width: int, dtype: torch.dtype) -> Tensor:
            nbytes = pages * spec.heads * spec.page_rows * width * dtype.itemsize
            return allocate(nbytes, device).view(dtype).view(pages, -1, spec.page_rows, width)

        cache_type = spec.stored_type(cache_type)
        is_fp8 = cache_type == "fp8"
        rows = table(sum(spec.parts), torch.uint8 if is_fp8 else getattr(torch, cache_type))
        scales = table(len(spec.parts), torch.float32) if is_fp8 else None
        return cls(rows, scales, cache_type, spec.parts, group, spec.pool)

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """Each is indexed by page."""
        return (self.rows,) if self.scales is None else (self.rows, self.scales)

    def copy_page(self, source: int, target: int) -> None:
        for tensor in self.tensors:
            octets = threadless(tensor.view(torch.uint8))
            octets[target] = octets[source]
