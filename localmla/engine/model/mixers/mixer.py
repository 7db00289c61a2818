"""What a layer asks of its token mixer, and what the loader offers to one."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from localmla.checkpoint.rope import Rope
from localmla.engine.cache.pages import PagedCache
from localmla.engine.cache.state import StateCache
from localmla.engine.kernels.batch import Batch
from localmla.engine.kernels.interface import Kernels
from localmla.engine.kernels.weights import Norm
from localmla.formats.matrix import Matrix, Projection

Cache = PagedCache | StateCache


def paged(caches: Sequence[Cache]) -> list[PagedCache]:
    """For a mixer that has no other kind."""
    pages = [cache for cache in caches if isinstance(cache, PagedCache)]
    assert len(pages) == len(caches)
    return pages


class Mixer(Protocol):
    """Computes only through `kernels`: a replayed step repeats those calls and nothing else."""

    output: Matrix
    output_bias: Tensor | None

    def __call__(
        self, kernels: Kernels, x: Tensor, caches: Sequence[Cache], batch: Batch
    ) -> Tensor:
        """Norms and mixes `x`, and returns the input of `output`. `caches` follow the spec's."""

    def matrix_inputs(self, kernels: Kernels, x: Tensor) -> dict[str, Tensor]:
        """For calibration: what each matrix but `output` multiplies, by its name in the spec."""


class MixerWeights(Protocol):
    """Loads one layer's tensors onto its device, by the names that the mixer's spec declares."""

    def input_norm(self, part: int = 0) -> Norm:
        """`part` counts the spec's `input_norms`."""

    def weightless_norm(self, width: int) -> Norm: ...

    def matrix(self, name: str) -> Matrix: ...

    def joined(self, *names: str) -> Projection:
        """Matrices that read one input, with their rows one below the other."""

    def presorted_matrix(self, name: str) -> tuple[Matrix, Tensor | None]:
        """For a kernel that cannot reorder columns: the input must come in the order returned."""

    def vector(self, *names: str) -> Tensor:
        """float32, one after the other."""

    def norm(self, name: str, eps: float | None = None) -> Norm: ...

    def rope_table(self, rope: Rope) -> Tensor: ...
